package replication

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/proto/peer"
)

// Backfill
//
// A partition gets a new replica in two changes of the map: the first names a learner, and the second makes it a replica.
// In between, the primary backfills the learner while writes go on. The learner keeps whatever it has of the partition,
// so a node that was away for a moment is sent only what it has missed.
//
//  1. Claim. The learner checks that it has room, marks its copy as Backfilling, and answers with a digest of the copy
//     and with its lost keys. The primary sets a learnerProgress, and from then on sends it every write, as to a backup.
//  2. Compare. Unless the digests of the whole partition are equal, the two find the keys in which they differ (see
//     backfill_keys.go). The lost keys of both nodes count as different, since no digest shows them.
//  3. Copy. The primary sends those keys in short rounds. Each round holds the partitions' locks and reads the keys under
//     them, so it cannot overtake a write.
//  4. Finish. The primary sends the results of recent writes, and tells the learner that its copy is complete.
//  5. Flush. The learner syncs its disk. The primary then marks the progress as complete, and reports it to the leader.
//
// Until step 5 nobody counts on the learner. If it fails to take a write, the primary drops the learnerProgress and goes on
// without it, and the backfill starts over later. After step 5 the leader may make it a replica at any moment, so writes
// wait for it as for one.

const (
	// maxBackfillPartitions bounds those of one backfill, which costs one pass over the keys of both nodes.
	maxBackfillPartitions = 256
	// maxFinishResults bounds the results of writes in one request.
	maxFinishResults = 8192
	// flushTries bounds the tries at having a learner sync. The first may take a lease, and each further one twice as long.
	flushTries = 7
)

// learnerProgress says that a partition's learner has been sent every write since its claim. It is immutable, and its
// address identifies one backfill of one partition.
type learnerProgress struct {
	learner clustermap.NodeID
	// epoch and since are the partition's Epoch and LearnerSince. If the map has others, the progress is void.
	epoch, since uint64
	// complete means that the learner has the older keys too.
	complete bool
	// silent is shared by the partitions of one backfill. It is set once the learner has left a round unanswered, so that
	// the writes of the other partitions do not wait for it too. It does not count once the copy is complete.
	silent *atomic.Bool
}

// progressOf returns the progress of the learner that p names, or nil if its backfill has not begun.
func (s *partitionState) progressOf(p *clustermap.Partition) *learnerProgress {
	if progress := s.progress.Load(); progress != nil && progress.epoch == p.Epoch && progress.since == p.LearnerSince {
		return progress
	}
	return nil
}

// Backfiller backfills the learners of the partitions that the node serves.
type Backfiller struct {
	*nodeState
	// stalledLearners are those that the next report asks the leader to replace.
	stalledLearners complaints

	// Only Run uses these two. failingSince has the learners whose latest backfill failed, and is for complainIfFailing.
	lastLearner  clustermap.NodeID
	failingSince nodeTimes
}

// backfill is one try at bringing a batch of partitions up to date on one learner.
type backfill struct {
	*Backfiller
	m       *clustermap.Map
	learner clustermap.NodeID
	pace    func(keys int, bytes int64)
	// claimSequence is the sequence number of the claims, by which the learner knows this backfill.
	claimSequence uint64
	// progress has what the backfill has stored in each partition whose claim was accepted.
	progress map[int]*learnerProgress
	// differing has the partitions whose digests were not the same on both nodes. It is nil if there are none.
	differing clustermap.Set

	// queue has the keys that wait for a round, whose values come to about queuedBytes.
	queue       []string
	queuedBytes int64
	// retries counts the rounds in a row that have found no memory.
	retries int
}

// Run backfills a batch of one learner's partitions. It calls pace with what it has just sent or received, and pace may
// block. It reports whether any partition needed a backfill, and how many it completed. Only one goroutine may call it.
func (r *Backfiller) Run(ctx context.Context, pace func(keys int, bytes int64)) (found bool, completed int) {
	m := r.Map()
	if m == nil {
		return false, 0
	}
	byLearner := map[clustermap.NodeID][]int{}
	for number := range m.Partitions {
		p := &m.Partitions[number]
		if p.Learner != 0 && p.Successor == 0 && r.servedEpoch(m, number) != 0 && r.partitions[number].progressOf(p) == nil {
			byLearner[p.Learner] = append(byLearner[p.Learner], number)
		}
	}
	maps.DeleteFunc(r.failingSince, func(id clustermap.NodeID, _ time.Duration) bool { return byLearner[id] == nil })
	if len(byLearner) == 0 {
		return false, 0
	}
	// Learners take turns, so that one that always fails starves no other.
	learners := slices.Sorted(maps.Keys(byLearner))
	i, _ := slices.BinarySearch(learners, r.lastLearner+1)
	learner := learners[i%len(learners)]
	r.lastLearner = learner

	b := &backfill{Backfiller: r, m: m, learner: learner, pace: pace, progress: map[int]*learnerProgress{}}
	b.begin(ctx, byLearner[learner])
	// If the last try failed, the learner may need the room of the keys that have been deleted.
	since, failedBefore := r.failingSince[learner]
	succeeded := b.copyKeys(ctx, failedBefore) && b.finish(ctx) && b.flushLearner(ctx)
	completed = b.end(succeeded)
	if completed == 0 {
		r.failingSince[learner] = r.complainIfFailing(&r.stalledLearners, learner, since)
	} else {
		delete(r.failingSince, learner)
		r.env.RenewLeaseSoon()
	}
	return true, completed
}

// begin claims as many of the partitions as make a batch, and queues the lost keys of both nodes.
func (b *backfill) begin(ctx context.Context, numbers []int) {
	claims := b.makeClaims(numbers)
	b.claimSequence = b.sequence.Add(1)
	results, _ := b.sender.claim(ctx, b.learner, b.claimSequence, claims)
	silent := new(atomic.Bool)
	for i, result := range results {
		if !result.GetAccepted() {
			continue
		}
		target := claims[i].GetTarget()
		s := &b.partitions[target.GetPartition()]
		b.progress[s.number] = &learnerProgress{learner: b.learner, epoch: target.GetEpoch(), since: target.GetLearnerSince(), silent: silent}
		// Under the lock, each write is either in the digest or sent to the learner.
		s.lock.Lock()
		s.progress.Store(b.progress[s.number])
		count, counted := b.counts.Partition(s.number)
		lost := s.sortedLostKeys()
		s.lock.Unlock()

		if !counted || result.Digest == nil || result.GetDigest() != count.Digest-count.UnreplicatedDigest {
			if b.differing == nil {
				b.differing = clustermap.NewSet(len(b.m.Partitions))
			}
			b.differing.Add(s.number)
		}
		for _, u := range result.GetUnsettled() {
			if key := string(u.GetKey()); b.m.PartitionOf(key) == s.number {
				lost = append(lost, key)
			}
		}
		slices.Sort(lost)
		b.queue = append(b.queue, slices.Compact(lost)...)
	}
}

// makeClaims returns claims for the first of the partitions. A batch counts only once all of it is done, so a small
// learner gets small batches.
func (b *backfill) makeClaims(numbers []int) (claims []*peer.Claim) {
	var bytes, limit uint64
	if member := b.m.Member(b.learner); member != nil {
		limit = member.Capacity / 16
	}
	for _, number := range numbers {
		if len(claims) == maxBackfillPartitions || bytes > limit {
			break
		}
		p, s := &b.m.Partitions[number], &b.partitions[number]
		s.lock.Lock()
		s.advancePastLocalWrites(b.m)
		applied := s.persisted.Applied
		s.lock.Unlock()
		count, _ := b.counts.Partition(number)
		target := newTarget(number, p.Epoch, p.LearnerSince)
		claims = append(claims, &peer.Claim{Target: target, Applied: applied.proto(), Bytes: uint64(footprint(count))})
		bytes += uint64(max(count.Bytes-count.UnreplicatedBytes, 0))
	}
	return claims
}

// running returns, in order, the partitions that have not dropped out of the backfill.
func (b *backfill) running() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(b.progress)), func(number int) bool { return !b.isRunning(number) })
}

// isRunning is false for good once the learner has missed a write, or the map has another epoch or learner.
func (b *backfill) isRunning(number int) bool {
	return b.progress[number] != nil && b.progress[number] == b.partitions[number].progressOf(&b.Map().Partitions[number])
}

// finish sends the results of recent writes, and with the last of them tells the learner that its copies are complete.
// It reports whether it succeeded.
func (b *backfill) finish(ctx context.Context) bool {
	set := clustermap.NewSet(len(b.m.Partitions))
	var targets []*peer.PartitionEpoch
	for _, number := range b.running() {
		set.Add(number)
		targets = append(targets, newTarget(number, b.progress[number].epoch, b.progress[number].since))
	}
	if len(targets) == 0 {
		return false
	}
	// There is at least one request, even with no results.
	for results, last := b.results.export(set), false; !last; {
		count := min(len(results), maxFinishResults)
		req := &peer.FinishBackfillRequest{To: uint64(b.learner), Sequence: b.claimSequence, Results: results[:count]}
		results, last = results[count:], count == len(results)
		if last {
			req.Complete = targets
		}
		if _, err := b.env.FinishBackfill(ctx, req); err != nil {
			return false
		}
		b.pace(0, int64(proto.Size(req)))
	}
	return true
}

// flushLearner has the learner sync, if it has a disk, and reports whether it succeeded. Without that, a crash could
// leave the learner as the only replica, and without keys that a client had flushed long before.
func (b *backfill) flushLearner(ctx context.Context) bool {
	durable := b.m.Member(b.learner).Durable
	for try := 0; durable && try < flushTries && ctx.Err() == nil; try++ {
		m := b.Map()
		if !slices.ContainsFunc(m.Partitions, func(p clustermap.Partition) bool { return p.Learner == b.learner }) {
			break
		}
		if err := b.call(ctx, b.learner, new(request.Flush), m.Lease<<try); err == nil {
			return true
		}
	}
	return !durable
}

// end marks the partitions that are still running as complete, and returns how many those are. If the backfill has not
// succeeded, it has them start over instead.
func (b *backfill) end(succeeded bool) (completed int) {
	for _, number := range b.running() {
		s, progress := &b.partitions[number], b.progress[number]
		var next *learnerProgress
		if succeeded {
			next = &learnerProgress{learner: b.learner, epoch: progress.epoch, since: progress.since, complete: true}
		}
		s.lock.Lock()
		if swapped := s.progress.CompareAndSwap(progress, next); swapped && succeeded {
			b.reportDirty.Store(true)
			completed++
		}
		s.lock.Unlock()
	}
	return completed
}
