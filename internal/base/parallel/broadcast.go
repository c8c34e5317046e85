package parallel

import "sync/atomic"

// Broadcast wakes any number of goroutines at once. The zero Broadcast is ready to use.
type Broadcast struct{ next atomic.Pointer[chan struct{}] }

// Next returns a channel that the next [Broadcast.Notify] closes. Take it before looking at the state that it
// announces, so that no change falls between the look and the wait.
func (b *Broadcast) Next() <-chan struct{} {
	for {
		if next := b.next.Load(); next != nil {
			return *next
		}
		b.next.CompareAndSwap(nil, new(make(chan struct{})))
	}
}

// Notify wakes all who wait.
func (b *Broadcast) Notify() {
	if next := b.next.Swap(nil); next != nil {
		close(*next)
	}
}
