package shm

import (
	"context"

	"github.com/remotedram/remotedram/internal/transport"
)

// ringServer handles the requests in a ring's queue, in order.
type ringServer struct {
	ring     ring
	replies  doorbell
	handler  transport.Handler
	deferred transport.DeferredSender
	stint    transport.Stint
	// next is the number of the request that comes next, and entry is its word in the queue once arrived has found it.
	next  uint64
	entry uint32
	// clientSleeps is whether the client was asleep at its latest reply. It is then crowded or slow, and its next frame is not
	// worth spinning for. A client that spins needs the node awake, however many others there are.
	clientSleeps bool
	// unannounced is whether a reply has been published since the callers were last woken. One ring serves a run of frames.
	unannounced bool
}

// serveRing serves a ring until ctx ends or something fails. Once it returns, no deferred reply touches the ring.
func serveRing(ctx context.Context, r ring, requests, replies doorbell, handler transport.Handler) error {
	s := &ringServer{ring: r, replies: replies, handler: handler}
	s.deferred.Init(transport.Slots, func(slot int, answer []byte) { s.publish(slot, append(r.reply(slot), answer...)) }, s.wakeCallers)
	defer s.deferred.Close()
	defer handler.Flush()
	return requests.listen(func() error {
		for ctx.Err() == nil {
			if !s.awaitRequest() {
				s.stint.End()
				return nil
			}
			s.stint.Continue()
			if err := s.answerNext(); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}

// arrived reports whether the next request is in the queue. Until the client stores its entry, that still has the previous lap.
func (s *ringServer) arrived() bool {
	s.entry = s.ring.entry(s.next).Load()
	return uint8(s.entry>>lapShift) != lapOf(s.next)-1
}

// requestIsDue reports whether the client has announced a request, and the node still has a processor to wait for it on.
func (s *ringServer) requestIsDue() bool {
	due := s.ring.requestDue().Load() != 0 && !transport.Copying()
	if due {
		s.stint.Continue()
	}
	return due
}

// awaitRequest spins for the next request while that pays. If it returns false, the client will ring for that request.
func (s *ringServer) awaitRequest() bool {
	// While the client waits for a deferred reply, others need the processor more.
	maySpin := !s.clientSleeps && !transport.Copying() && !s.deferred.Pending()
	if s.arrived() || maySpin && transport.NodeSpinner.SpinLonger(s.arrived, s.requestIsDue) {
		return true
	}
	// Announce the sleep before checking again, so that the client cannot miss it.
	s.ring.nodeAsleep().Store(1)
	if !s.arrived() {
		return false
	}
	s.ring.nodeAsleep().Store(0)
	return true
}

// answerNext handles the request that has arrived.
func (s *ringServer) answerNext() error {
	lap, slot, length := unpackEntry(s.entry)
	if lap != lapOf(s.next) || length > frameSize {
		return errGarbage
	}
	reply, deferred, err := s.handler.Handle(s.ring.request(slot)[:length], s.ring.reply(slot), nil)
	if deferred != nil {
		err = s.deferred.Start(slot, deferred)
	} else if err == nil {
		s.publish(slot, reply)
		s.unannounced = true
	}
	s.next++
	if !s.arrived() || s.next%transport.Slots == 0 {
		s.endRun()
	}
	return err
}

// endRun starts the work that a run of frames has left queued, and announces their replies.
func (s *ringServer) endRun() {
	s.handler.Flush()
	if s.unannounced {
		s.clientSleeps = s.ring.callersAsleep().Load() != 0
		s.wakeCallers()
	}
	s.unannounced = false
}

func (s *ringServer) publish(slot int, reply []byte) {
	s.ring.replyWord(slot).Store(uint32(len(reply)) + 1)
}

func (s *ringServer) wakeCallers() {
	if s.ring.callersAsleep().Load() != 0 {
		s.replies.ring()
	}
}
