package node

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/kvstore"
)

// handler runs one session's requests, whatever their path. One goroutine gives it frames, and never
// waits for the disk or for another node: a frame that has to goes on in a goroutine of its own.
type handler struct {
	node *Node
	*session
	parking parking
	// slow counts the frames that may still use the holds.
	slow sync.WaitGroup

	// mu is held while a frame runs, except while it waits.
	mu sync.Mutex
	holdings
	quick frame
	ahead lookahead
}

func newHandler(n *Node, s *session) *handler {
	return &handler{node: n, session: s, quick: frame{current: new(write)}, holdings: holdings{holds: map[uint64]*hold{}, forsaken: map[uint64]bool{}, committing: map[uint64]*hold{}}}
}

func (h *handler) refuse(r reason, err error) error { return h.node.refuse(r, h.peer, err) }

// frame is one that is being answered.
type frame struct {
	*handler
	// wait is zero until the frame has a goroutine of its own.
	wait store.Wait
	// peerUntil ends the waits of another node's requests.
	peerUntil time.Time
	// replies may grow to limit. Those of the writes that are waiting come last.
	replies []byte
	limit   int
	waiting []*write
	// reserved is whether it has made a reservation, and mustSecure whether it has followed updates that the disk must learn of first.
	reserved, mustSecure bool
	// dock is nil unless the frame can have cargo now.
	dock transport.BulkTransfer
	// ahead is nil for a frame that may wait.
	ahead *lookahead
	// entries is space to build a listing in.
	entries []byte
	// current is space for the write that is being tried at once, so that a put allocates nothing.
	current *write
}

// errNextFrame leaves a request, which has had no effect, for the client's next frame. Either its reply would not fit
// in this frame, or it must come after the writes that are waiting.
var errNextFrame = errors.New("the request is left for the next frame")

// errReplyTooLong ends a session that asks for more than any frame can answer.
var errReplyTooLong = fmt.Errorf("%w: a reply would not fit in a frame", wire.ErrMalformed)

// handle is a [transport.Handler].
func (h *handler) handle(requests, replies []byte, dock transport.BulkTransfer) ([]byte, transport.DeferredReply, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f := &h.quick
	*f = frame{handler: h, replies: replies, limit: cap(replies), entries: f.entries, current: f.current, dock: dock, ahead: &h.ahead}
	h.ahead.reset()
	rest, err := f.runAll(requests)
	if err != nil {
		return nil, nil, err
	} else if len(rest)+len(f.waiting) == 0 && !f.mustSecure {
		return f.replies, nil, nil
	}
	own := *f
	own.current = new(write)
	own.replies, own.entries, own.dock, own.ahead = bytes.Clone(f.replies), nil, nil, nil
	return nil, own.later(bytes.Clone(rest)), nil
}

// runAll runs as many requests as there is room to answer. It returns those from the first that would have to wait.
func (f *frame) runAll(requests []byte) (unrun []byte, err error) {
	for len(requests) > 0 && f.limit-len(f.replies)-len(f.waiting)*bareReply >= request.Overhead {
		req, rest, err := f.ahead.next(requests, f.node)
		if collect, ok := req.(*request.Collect); ok && err == nil && len(f.replies)+len(f.waiting) == 0 {
			if answer := f.parking.collect(collect.ReplyID); answer != nil {
				f.replies = append(f.replies, answer...)
				return nil, nil
			}
			err = errHandle
		} else if err == nil {
			err = f.run(req)
		}
		switch {
		case err == nil:
			requests = rest
		case errors.Is(err, store.ErrWouldWait) && (f.slowBytes < maxSlowBytes || !mayRefuse(req)):
			return requests, nil
		case errors.Is(err, store.ErrWouldWait) && len(f.waiting) > 0:
			return nil, nil
		case errors.Is(err, store.ErrWouldWait):
			f.reply(request.Reply{Err: f.refuse(refusedWaiting, errTooManyWaiting)})
			requests = rest
		case errors.Is(err, errNextFrame) && len(f.replies)+len(f.waiting) > 0:
			return nil, nil
		case errors.Is(err, errNextFrame):
			return nil, errReplyTooLong
		default:
			for _, w := range f.waiting {
				w.abandon()
			}
			return nil, err
		}
	}
	return nil, nil
}

// maxSlowBytes bounds one session's slow frames, so that they can all be parked, and leave it its slots.
const maxSlowBytes = 16 << 20

var errTooManyWaiting = request.RetryError("too many of this client's requests are waiting for the node's disk")

// mayRefuse reports whether a request's sender repeats it by itself, and has nothing to give back.
func mayRefuse(r request.Request) bool {
	switch r := r.(type) {
	case *request.Get, *request.Put, *request.List:
		return true
	case *request.Reserve:
		return !r.AllowNonPrimary
	default:
		return false
	}
}

func (f *frame) weight(rest []byte) int { return len(rest) + f.limit/16 }

// later hands the frame over. Its writes go on even if the session ends.
func (f *frame) later(rest []byte) transport.DeferredReply {
	n := f.node
	if n.background.Add(1); len(rest) > 0 {
		f.slow.Add(1)
		f.slowFrames, f.slowBytes = f.slowFrames+1, f.slowBytes+f.weight(rest)
	}
	work := func() []byte {
		defer prometheus.NewTimer(n.waits).ObserveDuration()
		var err error
		if len(rest) > 0 {
			err = f.runSlowly(rest)
		}
		if err == nil {
			f.finishWrites()
		}
		if err == nil && f.mustSecure {
			err = n.replicator.PrepareAck(f.alive)
		}
		if err != nil {
			f.end(err)
			return nil
		}
		return f.replies
	}
	return func(send func([]byte)) {
		defer n.background.Done()
		f.parking.run(work, send, n.config.SessionTimeout)
	}
}

func (f *frame) runSlowly(requests []byte) error {
	defer f.slow.Done()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.wait = store.NewWait(f.node.alive)
	_, err := f.runAll(requests)
	if f.slowFrames, f.slowBytes = f.slowFrames-1, f.slowBytes-f.weight(requests); f.slowFrames == 0 {
		clear(f.forsaken)
	}
	return err
}

// attempt makes a call that may have to wait. Once one has waited in vain, the frame's others do not wait as long again.
func (f *frame) attempt(call func(store.Wait) error) error {
	if !f.wait.Allowed() {
		return call(f.wait)
	}
	f.mu.Unlock()
	defer f.mu.Lock()
	err := call(f.wait)
	if err == nil {
		f.wait.Until = time.Now().Add(store.MaxWait)
	}
	return err
}

// forPeer is attempt for another node, which must have its answer before it gives up.
func (f *frame) forPeer(call func(store.Wait) error) error {
	if f.wait.Allowed() && !f.wait.Strict {
		f.wait.Strict, f.peerUntil = true, time.Now().Add(f.node.member.Lease()/2)
	}
	return f.attempt(func(w store.Wait) error {
		w.Until = f.peerUntil
		return call(w)
	})
}

// room returns the most Data that the next reply can have.
func (f *frame) room() uint64 { return uint64(f.limit - len(f.replies) - request.Overhead) }

func (f *frame) reply(r request.Reply) { f.replies = r.Append(f.replies) }

// conclude replies, unless the request is to be run again by a frame that may wait.
func (f *frame) conclude(r request.Reply) error {
	if r.Err != nil && errors.Is(r.Err, store.ErrWouldWait) {
		return store.ErrWouldWait
	}
	f.reply(r)
	return nil
}

// run answers one request. Its error is the client's fault, or says that the request has not run.
func (f *frame) run(r request.Request) error {
	if denial := authorize(f.grant, r); denial != nil {
		if len(f.waiting) > 0 {
			return errNextFrame
		}
		return f.conclude(request.Reply{Err: f.refuse(refusedAccess, denial)})
	}
	// Writes may join those that are waiting. Any other request must come after them.
	switch r := r.(type) {
	case *request.Put:
		return f.put(r)
	case *request.Delete:
		return f.delete(r)
	case *request.Commit:
		if !f.forsaken[r.Handle] {
			return f.commit(r)
		}
	}
	if len(f.waiting) > 0 {
		return errNextFrame
	}
	switch r := r.(type) {
	case *request.Get:
		return f.get(r)
	case *request.List:
		return f.list(kvstore.Query(*r))
	case *request.Touch:
		return f.touch(r.Hashes)
	case *request.Reserve:
		return f.reserve(r)
	case *request.Grow:
		return f.grow(r)
	case *request.ReadAt:
		return f.readAt(r)
	case *request.WriteAt:
		return f.writeAt(r)
	case *request.Commit:
		return f.conclude(cancelled)
	case *request.Attach:
		return f.attach(r)
	case *request.Release:
		f.release(r.Handle)
		return f.conclude(request.Reply{})
	case *request.Flush:
		return f.flush()
	case *request.Resolve:
		return f.resolve(r)
	case *request.Replicate:
		return f.follow(r)
	case *request.Evict:
		return f.evict(r)
	default:
		return errHandle // a Collect that is not alone in its frame
	}
}

// cancelled answers a request whose handle was released while the request waited. Its sender has given up on it.
var cancelled = request.Reply{Err: kvstore.ErrUnavailable}
