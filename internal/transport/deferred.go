package transport

import (
	"errors"
	"sync"
	"sync/atomic"
)

// DeferredReply finishes a frame that has to wait, for example for a backup or the disk. It blocks until the answer is
// ready and passes it to send, once. It uses neither of the frame's buffers. A link must call every DeferredReply that
// it is given, even if the session is ending, because the call also releases the frame's resources.
type DeferredReply func(send func(answer []byte))

// DeferredSender runs the deferred replies of one link in the background, so that they hold up no other frame. The zero
// value is ready to use.
type DeferredSender struct {
	// pending counts the replies whose answers are not ready yet.
	pending atomic.Int32

	// mu is held for reading during each send, so that Close waits for the sends under way.
	mu     sync.RWMutex
	closed bool
}

// Go runs reply in a new goroutine and passes its answer to send, unless the sender has been closed by then. It returns
// an error if the client has more frames in flight than it has slots. The reply runs even then.
func (s *DeferredSender) Go(reply DeferredReply, send func(answer []byte)) error {
	tooMany := s.pending.Add(1) > Slots
	go reply(func(answer []byte) {
		s.pending.Add(-1)
		s.mu.RLock()
		defer s.mu.RUnlock()
		if !s.closed {
			send(answer)
		}
	})
	if tooMany {
		return errors.New("more frames are in flight than there are slots")
	}
	return nil
}

// Close waits for the sends under way and drops all later answers. The link may then free its buffers.
func (s *DeferredSender) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
}
