package node

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/kvstore"
)

// handler runs one session's frames, whatever their path.
//
// The link's goroutine calls Handle for one frame at a time. It must never wait for the disk, for free memory or for another
// node, because all the session's other frames would wait too. So a frame runs in up to three stages:
//
//  1. In the link's goroutine, its requests run in order with a zero [store.Wait]. A call that would have to wait then has no
//     effect and returns [store.ErrWouldWait]. Most frames are answered here, with no goroutine or buffer of their own.
//  2. If a request would have to wait, or is a listing, the frame becomes slow. It is copied to a goroutine, which runs that request
//     again, and those after it, and may wait. It drops mu while it waits, so other frames overtake it.
//  3. A write that needs a backup or a sync does not stop its frame in either stage. It is left pending, and the writes that
//     follow it join it. At the end they all go to their [pipeline], without mu, and the frame is answered by whichever
//     goroutine finishes the last. Their replies come last in the frame, so any other request after them is left for the
//     client's next frame.
//
// If stages 2 and 3 take long, the client gets a reply ID in place of the replies: see [deferredReplies]. Bulk calls have
// rules of their own, which are in bulk.go.
type handler struct {
	node     *Node
	session  *session
	deferred deferredReplies
	// slow counts the frames in stage 2, which may still use the handles.
	slow sync.WaitGroup

	// pumpMu guards toPump, which has the pipelines to which frames have added writes since the last Flush.
	pumpMu sync.Mutex
	toPump []*pipeline

	// mu guards the fields below. A frame holds it while it runs requests, except while it waits.
	mu      sync.Mutex
	handles handles
	// slowBytes is about how much memory the slow frames take.
	slowBytes int
	// fast and ahead are reused by every frame in stage 1.
	fast  frame
	ahead lookahead
}

func newHandler(n *Node, s *session) *handler {
	return &handler{
		node: n, session: s, fast: frame{current: new(write)},
		deferred: deferredReplies{keep: n.config.SessionTimeout, protocol: s.protocol, answers: map[uint64][]byte{}},
		handles: handles{
			node: n, session: s, shortLived: usage{refs: map[uint64]int{}}, longLived: usage{refs: map[uint64]int{}},
			entries: map[uint64]*entry{}, committing: map[uint64]*entry{}, cancelled: map[uint64]bool{},
		},
	}
}

// frame is the state of one frame while it is answered. Its methods run the operations, and need handler.mu unless they say
// otherwise. Any that calls [frame.callUnlocking] may find the handles changed afterwards.
type frame struct {
	*handler
	// wait is zero until the frame is slow.
	wait store.Wait
	// peerDeadline ends the waits of another node's requests.
	peerDeadline time.Time
	// replies may grow to limit bytes. The replies of the pending writes will come after them.
	replies []byte
	limit   int
	pending []*write
	// reserved is whether the frame has made a reservation. It must then not wait for others to free theirs.
	reserved bool
	// mustPrepareAck is whether it has applied a primary's mutations that the disk must learn of before they are acknowledged.
	mustPrepareAck bool
	// listed is whether it has made a listing in stage 2. That is work, so its time does not count as a wait.
	listed bool
	// firstPin is when a get first pinned a value for the client, or zero.
	firstPin time.Time
	// later has the requests after the one that is running.
	later []byte
	// ahead is nil after stage 1.
	ahead *lookahead
	// entries is a buffer in which to build the answers to a GetMany or a PutMany.
	entries []byte
	// current is where each write is built, so that one that is not left pending allocates nothing.
	current *write

	// These are for a frame whose reply is deferred. unfinished counts its pending writes that have no result yet.
	deferredAt time.Time
	waiting    waitingFrame
	unfinished atomic.Int32
}

var (
	// errNextFrame leaves a request, which has had no effect, for the client's next frame. Either its reply would not fit in
	// this frame, or it must come after the pending writes.
	errNextFrame = errors.New("the request is left for the next frame")
	// errReplyTooLong ends a session that asks for more than any frame can answer.
	errReplyTooLong   = fmt.Errorf("%w: a reply would not fit in a frame", wire.ErrMalformed)
	errTooManyWaiting = request.RetryError("too many of this client's requests are waiting for the node's disk")
	// cancelledReply answers a request that its sender has given up on.
	cancelledReply = request.Reply{Err: kvstore.ErrUnavailable}
)

// maxSlowBytes bounds one session's slow frames, so that all of them can get reply IDs and leave the session its slots.
const maxSlowBytes = 16 << 20

// Handle implements [transport.Handler]. It runs stage 1 of a frame.
func (h *handler) Handle(requests, replies []byte, bulk transport.BulkTransfer) ([]byte, transport.DeferredReply, error) {
	if bulk != nil {
		return h.handleBulk(requests, replies, bulk)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	f := &h.fast
	*f = frame{handler: h, replies: replies, limit: cap(replies), entries: f.entries, current: f.current, ahead: &h.ahead}
	h.ahead.reset()
	rest, err := f.runAll(requests)
	if err != nil {
		return nil, nil, err
	}
	replies, deferred := f.outcome(rest)
	return replies, deferred, nil
}

// Flush implements [transport.Handler].
func (h *handler) Flush() {
	for l := h.nextToPump(); l != nil; l = h.nextToPump() {
		l.pump()
	}
}

func (h *handler) nextToPump() (l *pipeline) {
	h.pumpMu.Lock()
	defer h.pumpMu.Unlock()
	if last := len(h.toPump) - 1; last >= 0 {
		l, h.toPump = h.toPump[last], h.toPump[:last]
	}
	return l
}

// outcome returns the replies or the deferred reply at the end of stage 1. rest is the requests that have not run.
func (f *frame) outcome(rest []byte) ([]byte, transport.DeferredReply) {
	if len(rest)+len(f.pending) == 0 && !f.mustPrepareAck {
		return f.replies, nil
	}
	// The next frame reuses f and the link's buffers, so the copy shares nothing with them.
	own := &frame{
		handler: f.handler, replies: bytes.Clone(f.replies), limit: f.limit, pending: f.pending,
		reserved: f.reserved, firstPin: f.firstPin, mustPrepareAck: f.mustPrepareAck, deferredAt: time.Now(),
	}
	return nil, own.deferReply(bytes.Clone(rest))
}

// detachHandles gives the handles to the caller, who may use them without mu. It waits for the slow frames, but not for
// pending writes, which outlast the session. Call it once the link has stopped calling Handle.
func (h *handler) detachHandles() *handles {
	h.slow.Wait()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.handles.committing = nil // No pending write will give its reservation back to the session.
	// The reservations must wait for the fence, which may take long. Their copies on the backups need not.
	for _, e := range h.handles.entries {
		e.relay.stop()
	}
	return &h.handles
}

// runAll runs as many requests as the frame can answer. If one would have to wait, it returns that one and those after it. An
// error ends the session.
func (f *frame) runAll(requests []byte) (unrun []byte, err error) {
	for len(requests) > 0 && f.limit-len(f.replies)-len(f.pending)*maxBareReply >= request.Overhead {
		req, rest, err := f.ahead.next(requests, f.session.protocol, f.node)
		first := len(f.replies)+len(f.pending) == 0
		if collect, ok := req.(*request.Collect); ok && err == nil && first {
			return nil, f.collect(collect) // Its answer is a whole frame of replies, so nothing may follow.
		}
		if err == nil {
			f.later = rest
			err = f.run(req)
		}
		switch {
		case err == nil:
			requests = rest
		case errors.Is(err, store.ErrWouldWait) && (f.slowBytes < maxSlowBytes || !mayRefuse(req)):
			return requests, nil // Stage 2 starts with this request.
		case errors.Is(err, store.ErrWouldWait) && len(f.pending) == 0:
			// Too many frames are slow. Behind pending writes the request could not even be refused, as their replies come first.
			f.reply(request.Reply{Err: f.session.refuse(monitor.RefusedWaiting, errTooManyWaiting)})
			requests = rest
		case errors.Is(err, errNextFrame) && first:
			return nil, errReplyTooLong // The next frame would start with this request too, and fare no better.
		case errors.Is(err, errNextFrame) || errors.Is(err, store.ErrWouldWait):
			return nil, nil // The client sends the unanswered requests again.
		default:
			// The session ends, so no reservation goes back to it.
			for _, w := range f.pending {
				w.relay.stop()
				w.op.Reservation.Abort()
			}
			return nil, err
		}
	}
	return nil, nil
}

// mayRefuse reports whether a request may be refused because too many frames are slow. That is so if its sender repeats it
// unasked, and refusing it leaves no memory tied up.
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

// run runs one request. An operation's own failure goes in its reply. run returns [store.ErrWouldWait] or errNextFrame if the
// request has not run. Any other error means that the caller has broken the protocol or is gone.
func (f *frame) run(r request.Request) error {
	if denial := authorize(f.session.grant, r); denial != nil {
		if len(f.pending) > 0 {
			return errNextFrame
		}
		return f.conclude(request.Reply{Err: f.session.refuse(monitor.RefusedAccess, denial)})
	}
	// Writes may join the pending ones. Any other request must come after them.
	switch r := r.(type) {
	case *request.Put:
		return f.put(r)
	case *request.Delete:
		return f.delete(r)
	case *request.Commit:
		if !f.handles.cancelled[r.Handle] {
			return f.commit(r)
		}
	}
	if len(f.pending) > 0 {
		return errNextFrame
	}
	switch r := r.(type) {
	case *request.Get:
		return f.get(r)
	case *request.GetMany:
		return f.getMany(r)
	case *request.PutMany:
		return f.putMany(r)
	case *request.List:
		return f.listUnlocking(r)
	case *request.Touch:
		return f.touch(r)
	case *request.UseBlocks:
		return f.useBlocks(r)
	case *request.Reserve:
		return f.reserveUnlocking(r)
	case *request.Grow:
		return f.growUnlocking(r)
	case *request.ReadAt:
		return f.readAt(r)
	case *request.WriteAt:
		return f.writeAt(r)
	case *request.Filled:
		return f.filled(r)
	case *request.Commit:
		return f.conclude(cancelledReply)
	case *request.Attach:
		return f.attachUnlocking(r)
	case *request.Release:
		f.handles.release(r.Handle)
		return f.conclude(request.Reply{})
	case *request.Flush:
		return f.flushUnlocking()
	case *request.WriteBack:
		return f.writeBackUnlocking(r)
	case *request.Refresh:
		return f.refresh(r)
	case *request.Resolve:
		return f.resolveUnlocking(r)
	case *request.Replicate:
		return f.replicateUnlocking(r)
	case *request.Evict:
		return f.evictUnlocking(r)
	case *request.FollowEviction:
		return f.followEviction(r)
	default:
		return errHandle // It is a Collect that is not the first in its frame.
	}
}

// collect answers with the replies of an earlier frame, or with its reply ID again if they are not ready.
func (f *frame) collect(r *request.Collect) error {
	answer := f.deferred.collect(r.ReplyID)
	if answer == nil {
		return errHandle
	}
	f.replies = append(f.replies, answer...)
	return nil
}

// deferReply returns the function that starts stages 2 and 3 of the frame. rest is the requests that have not run.
func (f *frame) deferReply(rest []byte) transport.DeferredReply {
	f.node.background.Add(1)
	if len(rest) == 0 {
		return f.startStage3
	}
	f.current = new(write)
	f.slow.Add(1)
	f.handles.slowFrames++
	f.slowBytes += f.slowCost(rest)
	return func(to transport.Responder) {
		f.deferred.begin(&f.waiting, to)
		go f.runStages2And3(rest)
	}
}

// startStage3 is the deferred reply of a frame that has no stage 2. Its writes wait for the link's call of Flush, so that they
// share a round with those of the frames that have arrived with it.
func (f *frame) startStage3(to transport.Responder) {
	f.deferred.begin(&f.waiting, to)
	added := f.startWrites(make([]*pipeline, 0, 8))
	f.pumpMu.Lock()
	defer f.pumpMu.Unlock()
	for _, l := range added {
		if !slices.Contains(f.toPump, l) {
			f.toPump = append(f.toPump, l)
		}
	}
}

// runStages2And3 is the goroutine of a slow frame. It is called without mu.
func (f *frame) runStages2And3(rest []byte) {
	if err := f.runSlow(rest); err != nil {
		f.session.end(err)
		f.send(nil)
		return
	}
	for _, l := range f.startWrites(nil) {
		l.pump()
	}
}

// send ends a deferred frame with its answer. The caller must flush the frame's responder. It is called without mu.
func (f *frame) send(answer []byte) {
	if !f.listed {
		f.node.counters.Waits.Observe(time.Since(f.deferredAt).Seconds())
	}
	f.deferred.end(&f.waiting, answer)
	f.node.background.Done()
}

// slowCost is what a slow frame counts toward maxSlowBytes: its requests, and a guess at its replies.
func (f *frame) slowCost(rest []byte) int { return len(rest) + f.limit/16 }

// runSlow runs stage 2. It takes mu.
func (f *frame) runSlow(requests []byte) error {
	defer f.slow.Done()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.wait = store.NewWait(f.node.alive)
	_, err := f.runAll(requests)
	f.slowBytes -= f.slowCost(requests)
	f.handles.slowFrames--
	if f.handles.slowFrames == 0 {
		clear(f.handles.cancelled)
	}
	return err
}

// callUnlocking makes a call that may have to wait. A slow frame drops mu meanwhile. Only a call that succeeds renews the
// frame's deadline, so once one has waited in vain the others do not wait as long again.
func (f *frame) callUnlocking(call func(store.Wait) error) error {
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

// callForPeerUnlocking is like callUnlocking, for a request of another node. All such calls of a frame share one short
// deadline, because that node must have its answer before it reports this one as failed.
func (f *frame) callForPeerUnlocking(call func(store.Wait) error) error {
	if f.wait.Allowed() && !f.wait.Strict {
		f.wait.Strict, f.peerDeadline = true, time.Now().Add(f.node.member.Lease()/2)
	}
	return f.callUnlocking(func(w store.Wait) error {
		w.Until = f.peerDeadline
		return call(w)
	})
}

// maxData returns the most Data that the next reply can have.
func (f *frame) maxData() uint64 { return uint64(f.limit - len(f.replies) - request.Overhead) }

// reply adds a reply. The frame always has space for one without Data, since runAll checks that before each request.
func (f *frame) reply(r request.Reply) {
	if r.Err != nil && errors.Is(r.Err, kvstore.ErrFull) {
		f.node.counters.FullReplies.Add(1)
	}
	f.replies = r.Append(f.replies, f.session.protocol)
}

// conclude adds a request's reply and returns nil. But if the reply says that the request would have to wait, conclude returns
// that error instead, so that the request is run again in stage 2.
func (f *frame) conclude(r request.Reply) error {
	if r.Err != nil && errors.Is(r.Err, store.ErrWouldWait) {
		return store.ErrWouldWait
	}
	f.reply(r)
	return nil
}
