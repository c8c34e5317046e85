package node

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/replication"
)

// stream is the way to one other node. The batches of all pipelined rounds for that node are in flight together on its session,
// and one goroutine reads their answers, in the order in which they were sent.
type stream struct {
	conn *nodeconn.Conn
	// used is whether a batch has been sent since the last [peers.closeStreams].
	used bool

	// mu guards closed, and orders the sends on sent before its closing.
	mu     sync.Mutex
	closed bool
	// sent has the batches whose answers the stream's goroutine has yet to read.
	sent chan *sentBatch
}

// sentBatch is one batch of a pipelined round, on its way to a follower.
type sentBatch struct {
	call    nodeconn.StartedCall
	session *nodeconn.Session
	batch   *replication.Batch
	round   *round
	// deadline is when the follower counts as not answering.
	deadline time.Time
}

// maxSentBatches is as many as any path has slots.
const maxSentBatches = 256

var errPeerSilent = errors.New("the node has not answered a round in time")

// newStream starts a stream's goroutine in a group. It ends when the stream has been closed and has read all answers.
func newStream(alive context.Context, conn *nodeconn.Conn, group *sync.WaitGroup) *stream {
	s := &stream{conn: conn, sent: make(chan *sentBatch, maxSentBatches)}
	group.Go(func() {
		for b := range s.sent {
			b.await(alive)
		}
	})
	return s
}

// close ends the stream's session, so that the batches in flight end too.
func (s *stream) close() {
	s.conn.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	close(s.sent)
}

// tryQueue gives a batch to the stream's goroutine, unless that has ended or has too many.
func (s *stream) tryQueue(b *sentBatch) (queued bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || len(s.sent) == cap(s.sent) {
		return false
	}
	s.sent <- b
	return true
}

// startBatch sends one batch of a pipelined round, as [peers.Send] would, but waits for nothing. The round is told once the
// batch has its results.
func (p *peers) startBatch(batch *replication.Batch, r *round) {
	timeout := r.Timeout
	b := &sentBatch{batch: batch, round: r, deadline: time.Now().Add(timeout)}
	to := p.streamTo(batch.To)
	if to != nil {
		b.session = to.conn.LiveSession()
	}
	if b.session != nil {
		if started := b.session.Start(&b.call, batch.Requests); started {
			if queued := to.tryQueue(b); !queued {
				go b.await(p.alive)
			}
			return
		}
		b.session.Release()
	}
	// The batch must wait for a session or for a slot.
	go func() {
		p.sendBatch(p.alive, batch, timeout)
		r.batchAnswered()
	}()
}

// await reads the follower's answer. If that is not the whole of it, as when the follower has to evict, the rest is left to
// another goroutine, so that the stream's later answers are read meanwhile.
func (b *sentBatch) await(alive context.Context) {
	watchdog := time.AfterFunc(time.Until(b.deadline), func() { b.session.Control.End(errPeerSilent) })
	end := func() {
		watchdog.Stop()
		b.session.Release()
		b.round.batchAnswered()
	}
	// Both calls return when the session ends. A request that gets no answer keeps the result that says so.
	if ended, _ := b.call.Await(context.Background(), b.setResult); ended {
		end()
		return
	}
	go func() {
		b.round.stepAside()
		_ = b.call.Complete(alive, b.setResult)
		end()
	}()
}

func (b *sentBatch) setResult(i int, reply request.Reply) error {
	b.batch.Results[i] = reply.Err
	return nil
}
