package node

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
)

const (
	// parkAfter is how long a frame may keep one of its session's few slots while it waits for a backup or the disk.
	parkAfter = 10 * time.Millisecond
	// These bound one session's parked frames, and the bytes of their answers. Past them they keep their slots.
	maxParked, maxParkedBytes = 4096, 16 << 20
)

// parking has the answers of one session's slow frames. Their client gets a ticket instead, and
// asks again with that, so writes that wait for a frozen node hold up no others.
type parking struct {
	mu   sync.Mutex
	last uint64
	// bytes is that of the answers.
	bytes int
	// answers has nil for a frame that is still waiting.
	answers map[uint64][]byte
}

func ticketReply(ticket uint64) []byte { return (&request.Reply{ReplyID: ticket}).Append(nil) }

// run sends work's answer, or a ticket for it. An answer that is not collected is kept for so long.
func (p *parking) run(work func() []byte, send func([]byte), keep time.Duration) {
	var ticket atomic.Uint64
	parked := make(chan struct{})
	timer := time.AfterFunc(parkAfter, func() {
		defer close(parked)
		if ticket.Store(p.issue()); ticket.Load() != 0 {
			send(ticketReply(ticket.Load()))
		}
	})
	answer := work()
	if !timer.Stop() {
		<-parked
	}
	if ticket.Load() == 0 {
		send(answer)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.answers[ticket.Load()], p.bytes = answer, p.bytes+len(answer)
	time.AfterFunc(keep, func() { p.collect(ticket.Load()) })
}

// issue returns 0 if there is no room.
func (p *parking) issue() uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.answers) >= maxParked || p.bytes > maxParkedBytes {
		return 0
	} else if p.answers == nil {
		p.answers = map[uint64][]byte{}
	}
	p.last++
	p.answers[p.last] = nil
	return p.last
}

// collect returns a ticket's answer, or the ticket again, or nil if it is unknown.
func (p *parking) collect(ticket uint64) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	answer, known := p.answers[ticket]
	if known && answer == nil {
		return ticketReply(ticket)
	}
	delete(p.answers, ticket)
	p.bytes -= len(answer)
	return answer
}
