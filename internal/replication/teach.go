package replication

import (
	"context"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/proto/peer"
)

// lesson says that a learner has been sent every write since its claim. It is
// replaced only under its share's lock.
type lesson struct {
	learner      clustermap.NodeID
	epoch, since uint64
	// taught means that it has the older keys too. The leader may then make it a
	// replica at any moment, so writes wait for it as for one.
	taught bool
}

func (s *share) lessonFor(p *clustermap.Partition) *lesson {
	if l := s.lesson.Load(); l != nil && l.epoch == p.Epoch && l.since == p.LearnerSince {
		return l
	}
	return nil
}

const (
	// A batch of lessons costs one pass over the keys of both nodes, and shows as done all at once.
	lessonBatch = 256
	// rememberBatch bounds the results in one request.
	rememberBatch = 8192
)

// course is a batch of lessons for one learner.
type course struct {
	*Replicator
	m       *clustermap.Map
	learner clustermap.NodeID
	// claimed is the sequence number of the claims.
	claimed uint64
	lessons map[int]*lesson
	// differing has the partitions whose digests were not the same on both nodes.
	differing clustermap.Set
	pace      func(keys int, bytes int64)

	// queue has the keys that wait for a round of copies, which come to queuedBytes.
	queue       []ticketed
	queuedBytes int64
	// retries counts the copies in a row that have found no memory.
	retries int
}

// Backfill brings a batch of one learner's partitions up to date, and calls pace with what it has sent or received.
// It reports whether it found any to do, and how many it finished. It is for one goroutine.
func (n *Replicator) Backfill(ctx context.Context, pace func(keys int, bytes int64)) (found bool, taught int) {
	m := n.Map()
	if m == nil {
		return false, 0
	}
	wanted := map[clustermap.NodeID][]int{}
	for number := range m.Partitions {
		p := &m.Partitions[number]
		if p.Learner != 0 && p.Successor == 0 && n.servedEpoch(m, number) != 0 && n.shares[number].lessonFor(p) == nil {
			wanted[p.Learner] = append(wanted[p.Learner], number)
		}
	}
	maps.DeleteFunc(n.untaught, func(id clustermap.NodeID, _ time.Duration) bool { return wanted[id] == nil })
	if len(wanted) == 0 {
		return false, 0
	}
	// Learners take turns, so that one that cannot learn starves no other.
	learners := slices.Sorted(maps.Keys(wanted))
	i, _ := slices.BinarySearch(learners, n.lastLearner+1)
	learner := learners[i%len(learners)]
	n.lastLearner = learner

	c := &course{Replicator: n, m: m, learner: learner, lessons: map[int]*lesson{}, pace: pace}
	c.begin(ctx, wanted[learner])
	// If the last course failed, the learner may need the room of the keys that have been deleted.
	_, failedBefore := n.untaught[learner]
	if c.catchUp(ctx, failedBefore) && c.complete(ctx) && n.flushOn(ctx, m.Member(learner)) {
		taught = c.finish()
	} else {
		c.abandon()
	}
	if taught == 0 {
		n.untaught[learner] = n.noteFailure(n.stalled, learner, n.untaught[learner])
	} else {
		delete(n.untaught, learner)
		n.env.RenewLeaseSoon()
	}
	return true, taught
}

// begin claims the first of the partitions, and queues the keys that no comparison would show to differ.
func (c *course) begin(ctx context.Context, numbers []int) {
	claims := c.claimsFor(numbers)
	c.claimed = c.sequence.Add(1)
	answers, _ := c.claim(ctx, c.learner, c.claimed, claims)
	for i, answer := range answers {
		if !answer.GetAccepted() {
			continue
		}
		mark := claims[i].GetTarget()
		number := int(mark.GetPartition())
		s := &c.shares[number]
		c.lessons[number] = &lesson{learner: c.learner, epoch: mark.GetEpoch(), since: mark.GetLearnerSince()}
		s.lock.Lock()
		s.lesson.Store(c.lessons[number])
		count, counted := c.store.Counts().Partition(number)
		lost := s.lostInOrder()
		s.lock.Unlock()

		if !counted || answer.Digest == nil || answer.GetDigest() != count.Digest {
			if c.differing == nil {
				c.differing = clustermap.NewSet(len(c.m.Partitions))
			}
			c.differing.Add(number)
		}
		for _, u := range answer.GetUnsettled() {
			if key := string(u.GetKey()); c.m.PartitionOf(key) == number {
				lost = append(lost, key)
			}
		}
		slices.Sort(lost)
		for _, key := range slices.Compact(lost) {
			c.queue = append(c.queue, c.ticketFor(key))
		}
	}
}

func (c *course) claimsFor(numbers []int) (claims []*peer.Claim) {
	// A small learner gets small batches, so that each is soon done and counts.
	var bytes, limit uint64
	if member := c.m.Member(c.learner); member != nil {
		limit = member.Capacity / 16
	}
	for _, number := range numbers {
		if len(claims) == lessonBatch || bytes > limit {
			break
		}
		p, s := &c.m.Partitions[number], &c.shares[number]
		s.lock.Lock()
		c.countLoneWrites(c.m, number)
		applied := s.copy.Applied
		s.lock.Unlock()
		count, _ := c.store.Counts().Partition(number)
		claims = append(claims, &peer.Claim{Target: markOf(number, p.Epoch, p.LearnerSince), Applied: applied.message(), Bytes: uint64(roomOf(count))})
		bytes += uint64(count.Bytes)
	}
	return claims
}

// running returns the partitions whose lessons nothing has ended.
func (c *course) running() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c.lessons)), func(number int) bool { return !c.isRunning(number) })
}

// isRunning is false for good once the map has named another learner, since nothing is sent to this one from then on.
func (c *course) isRunning(number int) bool {
	return c.lessons[number] != nil && c.lessons[number] == c.shares[number].lessonFor(&c.Map().Partitions[number])
}

// complete sends the results of recent writes, and tells the learner that its copies are whole.
func (c *course) complete(ctx context.Context) bool {
	set := clustermap.NewSet(len(c.m.Partitions))
	var marks []*peer.PartitionEpoch
	for _, number := range c.running() {
		set.Add(number)
		marks = append(marks, markOf(number, c.lessons[number].epoch, c.lessons[number].since))
	}
	if len(marks) == 0 {
		return false
	}
	for results := c.results.export(set); ; {
		req := &peer.FinishBackfillRequest{To: uint64(c.learner), Sequence: c.claimed, Results: results[:min(len(results), rememberBatch)]}
		results = results[len(req.GetResults()):]
		if len(results) == 0 {
			req.Complete = marks
		}
		if _, err := c.env.FinishBackfill(ctx, req); err != nil {
			return false
		}
		c.pace(0, int64(proto.Size(req)))
		if len(results) == 0 {
			return true
		}
	}
}

// flushTries bounds those at having a learner sync. Each allows twice as long as the last, from a lease.
const flushTries = 7

// flushOn has a learner sync, or a crash could leave it as the only replica, without keys that were flushed long ago.
func (n *Replicator) flushOn(ctx context.Context, learner *clustermap.Member) bool {
	for try := 0; learner.Durable && try < flushTries && ctx.Err() == nil; try++ {
		m := n.Map()
		if !slices.ContainsFunc(m.Partitions, func(p clustermap.Partition) bool { return p.Learner == learner.ID }) {
			break
		} else if n.ask(ctx, learner.ID, new(request.Flush), m.Lease<<try) == nil {
			return true
		}
	}
	return !learner.Durable
}

// ask sends another node one request.
func (n *Replicator) ask(ctx context.Context, to clustermap.NodeID, req request.Request, patience time.Duration) error {
	batch := &Batch{To: to, Requests: []request.Request{req}, Results: []error{ErrNoAnswer}}
	n.env.Send(ctx, []*Batch{batch}, patience)
	return batch.Results[0]
}

// abandon has the lessons start over.
func (c *course) abandon() {
	for _, number := range c.running() {
		s := &c.shares[number]
		s.lock.Lock()
		s.lesson.CompareAndSwap(c.lessons[number], nil)
		s.lock.Unlock()
	}
}

// finish marks the lessons that are still running as taught, and returns how many.
func (c *course) finish() (taught int) {
	for _, number := range c.running() {
		s, done := &c.shares[number], *c.lessons[number]
		done.taught = true
		s.lock.Lock()
		if s.lesson.CompareAndSwap(c.lessons[number], &done) {
			c.marked.Store(true)
			taught++
		}
		s.lock.Unlock()
	}
	return taught
}
