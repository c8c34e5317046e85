package transport

import (
	"errors"
	"sync"
	"sync/atomic"
)

// DeferredReply passes an answer to send, once, when it has one. It uses neither of its frame's buffers, and must be called.
type DeferredReply func(send func(answer []byte))

// DeferredSender sends the answers of one link that had to wait, so that they hold up no other frame.
type DeferredSender struct {
	waiting atomic.Int32
	mu      sync.RWMutex
	closed  bool
}

// Go passes the answer to send in the background, unless the link has closed by then.
func (l *DeferredSender) Go(later DeferredReply, send func(answer []byte)) error {
	tooMany := l.waiting.Add(1) > Slots
	go later(func(answer []byte) {
		l.waiting.Add(-1)
		l.mu.RLock()
		defer l.mu.RUnlock()
		if !l.closed {
			send(answer)
		}
	})
	if tooMany {
		return errors.New("more frames are in flight than there are slots")
	}
	return nil
}

// Close returns once no send runs, or ever will.
func (l *DeferredSender) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
}
