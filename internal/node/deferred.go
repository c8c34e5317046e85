package node

import (
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
)

const (
	// replyIDAfter is how long a frame may keep its slot while it waits.
	replyIDAfter = 10 * time.Millisecond
	// These bound one session's reply IDs, and the answers that it has not collected. Past them, frames keep their slots.
	maxReplyIDs, maxDeferredBytes = 4096, 16 << 20
)

// deferredReplies has the answers of one session's frames that have waited for long.
//
// A session has only a few slots, and a frame keeps one until it is answered. Writes that wait for a frozen backup could take
// them all, and hold up requests for other partitions. So such a frame is soon answered with just a reply ID, which frees its
// slot. The client polls with [request.Collect] until it gets the real answer.
type deferredReplies struct {
	// mu guards the fields below.
	mu     sync.Mutex
	lastID uint64
	// answers is by reply ID. It has nil for a frame that is still waiting.
	answers map[uint64][]byte
	// bytes is the size of the answers.
	bytes int
}

// notReady returns the answer that tells a client to ask again with a reply ID.
func notReady(id uint64) []byte { return (&request.Reply{ReplyID: id}).Append(nil) }

// run calls work, and calls send once: with work's answer if that comes soon, and otherwise with a reply ID. An answer that the
// client has not collected is dropped after keep.
func (d *deferredReplies) run(work func() []byte, send func([]byte), keep time.Duration) {
	var id uint64
	fired := make(chan struct{})
	timer := time.AfterFunc(replyIDAfter, func() {
		defer close(fired)
		id = d.newID()
		if id != 0 {
			send(notReady(id))
		}
	})
	answer := work()
	if stopped := timer.Stop(); !stopped {
		<-fired
	}
	if id == 0 {
		send(answer)
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.answers[id] = answer
	d.bytes += len(answer)
	time.AfterFunc(keep, func() { d.collect(id) })
}

// newID returns a new reply ID, or 0 if the session has reached a limit.
func (d *deferredReplies) newID() uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.answers) >= maxReplyIDs || d.bytes > maxDeferredBytes {
		return 0
	}
	d.lastID++
	d.answers[d.lastID] = nil
	return d.lastID
}

// collect removes and returns the answer with a reply ID. It returns [notReady] if the frame is still waiting, and nil if the
// ID is unknown.
func (d *deferredReplies) collect(id uint64) []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	answer, known := d.answers[id]
	if known && answer == nil {
		return notReady(id)
	}
	delete(d.answers, id)
	d.bytes -= len(answer)
	return answer
}
