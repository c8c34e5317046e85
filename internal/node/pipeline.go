package node

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/replication"
)

// Pipelined replication
//
// A round trip to a backup costs far more than a small write, so writes share them. All small writes that wait for the same
// nodes join one queue, whatever their session and partition. A pipeline turns that queue into rounds, and keeps several in
// flight. It never delays a write in order to batch it: a batch is what has gathered while earlier rounds were under way.
//
// No write and no round has a goroutine. The link that has queued a write begins a round itself, if the pipeline has room, and
// sends it on each backup's [stream]. That stream's one goroutine reads the acknowledgements. It commits the round, answers
// the clients, and begins the next round.
//
// A partition still has one round at a time, which is what lets a takeover repair it. So a write whose partition is in a
// round is parked until that round has ended, and the writes of a busy partition then share the next.
//
// Whatever has to wait leaves the pipeline for a goroutine, so that it holds up no other write: a large value, a key on the
// disk, an eviction, a backup that fails, and a round's wait for the disk. A follower that has to wait says so within 15 ms. Until
// then, the stream reads none of its later answers.

const (
	// maxPipelined is the longest value that goes through a pipeline. Every path takes so much in a frame.
	maxPipelined = nodeconn.OneSidedInline
	// roundBytes is about the most that a round carries, so that it fits in one frame on every path.
	roundBytes = 32 << 10
	// mutationBytes is about what a mutation takes in a frame, beside its key, meta and value.
	mutationBytes = 64
	// roundsInFlight is how many rounds a pipeline sends before it lets writes gather. A full round never waits.
	roundsInFlight = 4
)

// pipelines has a node's pipelines, by [replication.Primary.ReplicaSetID].
type pipelines struct {
	// bySet is a map from uint64 to *pipeline. It is emptied at each new cluster map. A pipeline that is no longer in it
	// finishes the writes that it has.
	bySet sync.Map
}

// of returns the pipeline for a key's writes.
func (p *pipelines) of(n *Node, key string) (l *pipeline, partition int) {
	set, partition := n.replicator.Primary.ReplicaSetID(key)
	found, known := p.bySet.Load(set)
	if !known {
		found, _ = p.bySet.LoadOrStore(set, &pipeline{node: n, busy: map[int]*busyPartition{}})
	}
	return found.(*pipeline), partition
}

// pipeline runs the small writes that wait for one set of nodes.
type pipeline struct {
	node *Node

	// mu guards the fields below.
	mu sync.Mutex
	// queue has the writes that are in no round and are not parked, oldest first. queuedBytes is the sum of their sizes.
	queue       []*write
	queuedBytes int
	// inFlight counts the rounds that wait for their first answers.
	inFlight int
	// busy has the partitions of all rounds that have not ended.
	busy map[int]*busyPartition
}

// busyPartition is a partition that is in a round.
type busyPartition struct {
	number int
	round  *round
	// last is the latest of its writes in that round, which are chained by their earlier fields.
	last *write
	// parked are the writes that wait for the round's end.
	parked []*write
}

// round is one round of a pipeline.
type round struct {
	*replication.Round
	pipeline *pipeline
	writes   []*write
	// partitions are those that the round has marked as busy.
	partitions []*busyPartition
	// unanswered counts the batches that have no results yet.
	unanswered atomic.Int32
	// inFlight is whether the pipeline's inFlight counts the round. pipeline.mu guards it.
	inFlight bool
}

// size returns about how many bytes a write adds to a round.
func (w *write) size() int {
	return mutationBytes + len(w.op.Key) + len(w.op.Info.Meta) + len(w.op.Value)
}

// add queues a write. The caller must see to it that the pipeline is pumped.
func (l *pipeline) add(w *write) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queue = append(l.queue, w)
	l.queuedBytes += w.size()
}

// pump begins rounds for as long as the pipeline has writes and room. It never waits.
func (l *pipeline) pump() {
	for r := l.nextRound(); r != nil; r = l.nextRound() {
		r.begin()
	}
}

// nextRound takes the writes of a new round from the queue, or returns nil if there should be none yet.
func (l *pipeline) nextRound() *round {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue) == 0 || l.inFlight >= roundsInFlight && l.queuedBytes < roundBytes {
		return nil
	}
	r := &round{pipeline: l}
	var taken, bytes int
	for _, w := range l.queue {
		if len(r.writes) > 0 && bytes+w.size() > roundBytes {
			break
		}
		taken++
		l.queuedBytes -= w.size()
		if joined := l.joinOrPark(r, w); joined {
			bytes += w.size()
		}
	}
	l.queue = slices.Delete(l.queue, 0, taken)
	if len(r.writes) == 0 {
		return nil
	}
	l.inFlight++
	r.inFlight = true
	return r
}

// joinOrPark adds a write to a round, unless its partition is in another round or its key is in this one. It needs mu.
func (l *pipeline) joinOrPark(r *round, w *write) (joined bool) {
	p := l.busy[w.partition]
	if p == nil {
		p = &busyPartition{number: w.partition, round: r}
		l.busy[w.partition], r.partitions = p, append(r.partitions, p)
	}
	mustPark := p.round != r
	for other := p.last; other != nil && !mustPark; other = other.earlier {
		mustPark = other.op.Key == w.op.Key
	}
	if mustPark {
		p.parked = append(p.parked, w)
		return false
	}
	w.earlier, p.last = p.last, w
	r.writes = append(r.writes, w)
	return true
}

// leaveFlight counts a round as no longer waiting for its first answers. It may be repeated.
func (l *pipeline) leaveFlight(r *round) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if r.inFlight {
		l.inFlight--
		r.inFlight = false
	}
}

// retire frees the partitions of a round that has ended. Their parked writes go to the front of the queue.
func (l *pipeline) retire(r *round) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var parked []*write
	for _, p := range r.partitions {
		delete(l.busy, p.number)
		parked = append(parked, p.parked...)
	}
	for _, w := range parked {
		l.queuedBytes += w.size()
	}
	l.queue = slices.Insert(l.queue, 0, parked...)
}

// begin prepares the round's writes and sends them. The caller must pump the pipeline afterwards.
func (r *round) begin() {
	n := r.pipeline.node
	r.Round = n.replicator.Primary.BeginRound(opsOf(r.writes))
	r.dismissOthers()
	if len(r.Batches) == 0 {
		r.finish()
		return
	}
	r.unanswered.Store(int32(len(r.Batches)))
	for _, batch := range r.Batches {
		n.peers.startBatch(batch, r)
	}
}

// dismissOthers deals with the writes that have not become part of the round.
func (r *round) dismissOthers() {
	var answered, waiting []*write
	r.writes = slices.DeleteFunc(r.writes, func(w *write) bool {
		switch w.op.Stage {
		case replication.Answered:
			answered = append(answered, w)
		case replication.MustWait:
			waiting = append(waiting, w)
		}
		return w.op.Stage != replication.InRound
	})
	finishAll(answered)
	// Each frame's writes wait by themselves, so that no client waits for another's key.
	for len(waiting) > 0 {
		f := waiting[0].frame
		same := slices.DeleteFunc(slices.Clone(waiting), func(w *write) bool { return w.frame != f })
		waiting = slices.DeleteFunc(waiting, func(w *write) bool { return w.frame == f })
		go f.node.writeWaiting(same)
	}
}

// stepAside lets other rounds go ahead of one that a follower cannot answer yet, as when it must first evict.
func (r *round) stepAside() {
	r.pipeline.leaveFlight(r)
	r.pipeline.pump()
}

// batchAnswered is called once for each of the round's batches, when it has its results.
func (r *round) batchAnswered() {
	if r.unanswered.Add(-1) == 0 {
		r.finish()
		r.pipeline.pump()
	}
}

// finish ends the round and answers its writes, in the background if that has to wait.
func (r *round) finish() {
	r.pipeline.leaveFlight(r)
	if finished := r.TryFinish(); !finished {
		go r.finishWaiting()
		return
	}
	r.pipeline.retire(r)
	finishAll(r.writes)
}

// finishWaiting is the rest of finish. No write that has succeeded waits for the eviction that another needs.
func (r *round) finishWaiting() {
	n := r.pipeline.node
	r.Finish(n.alive)
	r.pipeline.retire(r)
	failed := slices.DeleteFunc(slices.Clone(r.writes), func(w *write) bool { return w.op.Err == nil })
	finishAll(slices.DeleteFunc(r.writes, func(w *write) bool { return w.op.Err != nil }))
	r.pipeline.pump()
	if len(failed) > 0 {
		n.replicator.Primary.Retry(n.alive, opsOf(failed))
		finishAll(failed)
	}
}

func opsOf(writes []*write) []*replication.Write {
	ops := make([]*replication.Write, len(writes))
	for i, w := range writes {
		ops[i] = &w.op
	}
	return ops
}

// writeWaiting runs writes of distinct keys outside the pipelines, and may wait.
func (n *Node) writeWaiting(writes []*write) {
	n.replicator.Primary.Write(n.alive, opsOf(writes))
	finishAll(writes)
}

// finishAll takes writes that have their results, and answers each frame that has no other write left. It never waits.
func finishAll(writes []*write) {
	answered := make([]*frame, 0, 32)
	for _, w := range writes {
		f := w.frame
		if sent := f.writeFinished(); sent {
			answered = append(answered, f)
		}
	}
	for _, f := range answered {
		f.waiting.to.Flush()
	}
}
