package transport

import (
	"runtime"
	"sync/atomic"
	"time"
)

// spinTime outlasts a peer's wake-up. With less, one sleep makes the peer sleep in turn, and so on.
const spinTime = 150 * time.Microsecond

// After freeMisses spins in a row were in vain, ever more waits go without, up to 1<<maxBackoff.
const freeMisses, maxBackoff = 2, 6

// A Spinner lets waiters poll briefly before they sleep. At most half the processors do so at once, which leaves
// the rest for work and for wake-ups. It backs off while polling does not pay, as when the peer is waiting for the
// same processor. To yield instead would cost a time slice on a busy machine.
type Spinner struct {
	// Alone is for one that has a single waiter, which spins even if it has just one processor.
	Alone bool

	spinning atomic.Int32
	// These two are only advice, so updates may get lost.
	misses, skips atomic.Int32
}

// The two sides count apart, since in one process each waits for the other.
var (
	NodeSpinner   Spinner
	ClientSpinner Spinner

	maxSpinning = int32(runtime.GOMAXPROCS(0) / 2)
)

// Spin calls ready, at least once, until it is true or it is time to sleep.
func (s *Spinner) Spin(ready func() bool) bool {
	if ready() {
		return true
	} else if skips := s.skips.Load(); skips > 0 {
		s.skips.Store(skips - 1)
		return false
	}
	defer s.spinning.Add(-1)
	if s.spinning.Add(1) > maxSpinning && !s.Alone {
		return false
	}
	for start := time.Now(); time.Since(start) < spinTime; {
		if ready() {
			s.misses.Store(0)
			return true
		}
	}
	misses := min(s.misses.Load()+1, freeMisses+maxBackoff)
	if s.misses.Store(misses); misses > freeMisses {
		s.skips.Store(1 << (misses - freeMisses))
	}
	return false
}
