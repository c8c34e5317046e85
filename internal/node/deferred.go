package node

import (
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport"
)

const (
	// A frame keeps its slot for more than ticksBeforeReplyID whole ticks: from 10 to 15 ms.
	waitingTick, ticksBeforeReplyID = 5 * time.Millisecond, 2
	// These bound one session's reply IDs, and the answers that it has not collected. Past them, frames keep their slots.
	maxReplyIDs, maxDeferredBytes = 4096, 16 << 20
)

// deferredReplies has one session's frames that wait, and the answers of those that have waited for long.
//
// A session has only so many slots, and a frame keeps one until it is answered. Writes that wait for a frozen backup could take
// them all, and hold up requests for other partitions. So such a frame is soon answered with just a reply ID, which frees its
// slot. The client polls with [request.Collect] until it gets the real answer. One timer serves all frames of the session.
type deferredReplies struct {
	// keep is how long an answer waits to be collected.
	keep time.Duration
	// protocol is the session's.
	protocol compat.Version

	// mu guards the fields below, and those of each waitingFrame.
	mu sync.Mutex
	// waiting has the frames that still have their slots, in no order.
	waiting []*waitingFrame
	// ticks counts the calls of tick. ticking is whether another is due.
	ticks   uint64
	ticking bool
	lastID  uint64
	// answers is by reply ID. It has nil for a frame that is still waiting.
	answers map[uint64][]byte
	// bytes is the size of the answers.
	bytes int
}

// waitingFrame is a frame whose reply is deferred.
type waitingFrame struct {
	to transport.Responder
	// began is the count of ticks when it began to wait.
	began uint64
	// place is its index in waiting, until it has a reply ID.
	place int
	id    uint64
}

// notReady returns the answer that tells a client to ask again with a reply ID.
func (d *deferredReplies) notReady(id uint64) []byte {
	return (&request.Reply{ReplyID: id}).Append(nil, d.protocol)
}

// begin adds a frame. The responder is sent its answer if that comes soon, and otherwise a reply ID.
func (d *deferredReplies) begin(w *waitingFrame, to transport.Responder) {
	d.mu.Lock()
	defer d.mu.Unlock()
	*w = waitingFrame{to: to, began: d.ticks, place: len(d.waiting)}
	d.waiting = append(d.waiting, w)
	if !d.ticking {
		d.ticking = true
		time.AfterFunc(waitingTick, d.tick)
	}
}

// end gives a frame its answer. The caller must flush the frame's responder afterwards.
func (d *deferredReplies) end(w *waitingFrame, answer []byte) {
	d.mu.Lock()
	id := w.id
	if id == 0 {
		d.remove(w)
	} else {
		d.answers[id] = answer
		d.bytes += len(answer)
	}
	d.mu.Unlock()
	if id == 0 {
		w.to.Send(answer)
	} else {
		time.AfterFunc(d.keep, func() { d.collect(id) })
	}
}

// remove takes a frame out of waiting. It needs mu.
func (d *deferredReplies) remove(w *waitingFrame) {
	last := len(d.waiting) - 1
	d.waiting[last].place = w.place
	d.waiting[w.place], d.waiting[last] = d.waiting[last], nil
	d.waiting = d.waiting[:last]
}

// tick answers the frames that have waited for long with reply IDs.
func (d *deferredReplies) tick() {
	for _, w := range d.assignIDs() {
		w.to.Send(d.notReady(w.id))
		w.to.Flush()
	}
}

// assignIDs counts a tick, and returns copies of the frames that it has given reply IDs.
func (d *deferredReplies) assignIDs() (late []waitingFrame) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ticks++
	for i := len(d.waiting) - 1; i >= 0 && len(d.answers) < maxReplyIDs && d.bytes <= maxDeferredBytes; i-- {
		if w := d.waiting[i]; d.ticks-w.began > ticksBeforeReplyID {
			d.lastID++
			w.id, d.answers[d.lastID] = d.lastID, nil
			d.remove(w)
			late = append(late, *w)
		}
	}
	d.ticking = len(d.waiting) > 0
	if d.ticking {
		time.AfterFunc(waitingTick, d.tick)
	}
	return late
}

// collect removes and returns the answer with a reply ID. It returns [notReady] if the frame is still waiting, and nil if the
// ID is unknown.
func (d *deferredReplies) collect(id uint64) []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	answer, known := d.answers[id]
	if known && answer == nil {
		return d.notReady(id)
	}
	delete(d.answers, id)
	d.bytes -= len(answer)
	return answer
}
