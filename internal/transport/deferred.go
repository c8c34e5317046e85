package transport

import (
	"errors"
	"sync"
	"sync/atomic"
)

// DeferredReply finishes a frame that has to wait, for example for a backup or the disk. It returns at once, and sees to
// it that the responder is sent one answer later. It uses neither of the frame's buffers. A link must call every
// DeferredReply that it is given, even if the session is ending, because that also releases the frame's resources.
type DeferredReply func(Responder)

// Responder takes the answer to one deferred frame, from any goroutine. Neither method waits for the client.
type Responder interface {
	// Send takes the answer, which the caller must not change afterwards. It may only queue it.
	Send(answer []byte)
	// Flush sends what is queued. A caller with answers for several frames sends them all first, so that those of one
	// session share a system call.
	Flush()
}

// DeferredSender gives the deferred replies of one link their responders.
type DeferredSender struct {
	responders []slotResponder
	send       func(slot int, answer []byte)
	flush      func()
	// pending counts the replies whose answers are not ready yet.
	pending atomic.Int32

	// mu is held for reading during each call of send or flush, so that Close waits for those under way.
	mu     sync.RWMutex
	closed bool
}

// Init prepares the sender of a link with so many slots. send and flush do what the methods of a [Responder] do.
func (s *DeferredSender) Init(slots int, send func(slot int, answer []byte), flush func()) {
	s.send, s.flush = send, flush
	for slot := range slots {
		s.responders = append(s.responders, slotResponder{s, slot})
	}
}

// Start starts the reply to a slot's frame. It returns an error if the client has more frames in flight than it has
// slots. The reply runs even then.
func (s *DeferredSender) Start(slot int, reply DeferredReply) error {
	tooMany := int(s.pending.Add(1)) > len(s.responders)
	reply(&s.responders[slot])
	if tooMany {
		return errors.New("more frames are in flight than there are slots")
	}
	return nil
}

// Pending reports whether any frame is waiting for its answer.
func (s *DeferredSender) Pending() bool { return s.pending.Load() > 0 }

// Close waits for the sends under way and drops all later answers. The link may then free its buffers.
func (s *DeferredSender) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
}

// slotResponder is the [Responder] of one slot.
type slotResponder struct {
	*DeferredSender
	slot int
}

func (r *slotResponder) Send(answer []byte) {
	r.pending.Add(-1)
	r.mu.RLock()
	defer r.mu.RUnlock()
	if !r.closed {
		r.send(r.slot, answer)
	}
}

func (r *slotResponder) Flush() {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if !r.closed {
		r.flush()
	}
}
