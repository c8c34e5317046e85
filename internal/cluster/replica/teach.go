package replica

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// lesson says that a learner began empty and has been sent every write since. It is
// replaced only under its share's lock.
type lesson struct {
	learner      partition.NodeID
	epoch, since uint64
	// taught means that it has the older keys too. The leader may then make it a
	// replica at any moment, so writes wait for it as for one.
	taught bool
}

func (s *share) lessonFor(p *partition.Partition) *lesson {
	if l := s.lesson.Load(); l != nil && l.epoch == p.Epoch && l.since == p.Since {
		return l
	}
	return nil
}

const (
	// A batch of lessons costs one pass over the node's keys, and shows as done all at once.
	lessonBatch = 256
	// A round of copies holds up its partitions' writes, so it is short.
	copyBytes, copyKeys = 1 << 20, 256
	// After copyRetries in a row, memory is taken to be full for good.
	copyRetries = 32
)

// Teach copies a batch of partitions to one learner, and calls pace after each round. It
// reports whether it found any to do, and how many it finished. It is for one goroutine.
func (n *Node) Teach(ctx context.Context, pace func(keys int, bytes int64)) (found bool, taught int) {
	m := n.Map()
	if m == nil {
		return false, 0
	}
	wanted := map[partition.NodeID][]*peer.Mark{}
	for number := range m.Partitions {
		p := &m.Partitions[number]
		if p.Learner != 0 && p.Successor == 0 && n.servedEpoch(m, number) != 0 && n.shares[number].lessonFor(p) == nil {
			wanted[p.Learner] = append(wanted[p.Learner], markOf(number, p.Epoch, p.Since))
		}
	}
	maps.DeleteFunc(n.untaught, func(id partition.NodeID, _ time.Duration) bool { return wanted[id] == nil })
	if len(wanted) == 0 {
		return false, 0
	}
	// Learners take turns, so that one that cannot learn starves no other.
	learners := slices.Sorted(maps.Keys(wanted))
	i, _ := slices.BinarySearch(learners, n.lastLearner+1)
	n.lastLearner = learners[i%len(learners)]

	lessons := n.begin(ctx, n.lastLearner, wanted[n.lastLearner])
	if n.copyKeys(ctx, m, lessons, pace) && n.flushOn(ctx, m.Member(n.lastLearner)) {
		taught = n.finish(lessons)
	} else {
		n.abandon(lessons)
	}
	if taught == 0 {
		n.untaught[n.lastLearner] = n.noteFailure(n.stalled, n.lastLearner, n.untaught[n.lastLearner])
	} else {
		delete(n.untaught, n.lastLearner)
		n.world.Renew()
	}
	return true, taught
}

// flushTries bounds those at having a learner sync. Each allows twice as long as the last, from a lease.
const flushTries = 7

// flushOn has a learner sync, or a crash could leave it as the only replica, without keys that were flushed long ago.
func (n *Node) flushOn(ctx context.Context, learner *partition.Member) bool {
	for try := 0; learner.Durable && try < flushTries && ctx.Err() == nil; try++ {
		m := n.Map()
		if !slices.ContainsFunc(m.Partitions, func(p partition.Partition) bool { return p.Learner == learner.ID }) {
			break
		} else if n.ask(ctx, learner.ID, wire.Request{Op: wire.OpFlush}, m.Lease<<try) == nil {
			return true
		}
	}
	return !learner.Durable
}

// ask sends another node one request.
func (n *Node) ask(ctx context.Context, to partition.NodeID, request wire.Request, patience time.Duration) error {
	parcel := &Parcel{To: to, Updates: []wire.Request{request}, Results: []error{ErrNoAnswer}}
	n.world.Deliver(ctx, []*Parcel{parcel}, patience)
	return parcel.Results[0]
}

// abandon has lessons start over.
func (n *Node) abandon(lessons map[int]*lesson) {
	for _, number := range slices.Sorted(maps.Keys(lessons)) {
		s := &n.shares[number]
		s.lock.Lock()
		s.lesson.CompareAndSwap(lessons[number], nil)
		s.lock.Unlock()
	}
}

// finish marks the lessons that are still running as taught, and returns how many.
func (n *Node) finish(lessons map[int]*lesson) (taught int) {
	for _, number := range slices.Sorted(maps.Keys(lessons)) {
		s, done := &n.shares[number], *lessons[number]
		done.taught = true
		s.lock.Lock()
		if s.lesson.CompareAndSwap(lessons[number], &done) {
			n.marked.Store(true)
			taught++
		}
		s.lock.Unlock()
	}
	return taught
}

func (n *Node) begin(ctx context.Context, learner partition.NodeID, claims []*peer.Mark) map[int]*lesson {
	// A small learner gets small batches, or it could never say that it has room for one.
	var bytes, limit uint64
	if member := n.Map().Member(learner); member != nil {
		limit = member.Capacity / 16
	}
	for i, claim := range claims {
		if i == lessonBatch || bytes > limit {
			claims = claims[:i]
			break
		}
		count, _ := n.store.Partition(int(claim.GetPartition()))
		bytes += uint64(count.Bytes)
	}
	lessons := map[int]*lesson{}
	answers, _ := n.claim(ctx, learner, claims)
	for i, claim := range claims {
		if number := int(claim.GetPartition()); answers[i].GetAccepted() {
			lessons[number] = &lesson{learner: learner, epoch: claim.GetEpoch(), since: claim.GetSince()}
			n.shares[number].lock.Lock()
			n.shares[number].lesson.Store(lessons[number])
			n.shares[number].lock.Unlock()
		}
	}
	return lessons
}

// copyKeys sends the keys that were there before the lessons began, and reports whether it came to the end.
func (n *Node) copyKeys(ctx context.Context, m *partition.Map, lessons map[int]*lesson, pace func(int, int64)) bool {
	if len(lessons) == 0 {
		return false
	}
	running := func(key string) bool {
		number := m.Of(key)
		return lessons[number] != nil && lessons[number] == n.shares[number].lesson.Load()
	}
	var retries int
	return n.store.Walk(ctx, running, func(entries []kvstore.Entry) bool {
		for len(entries) > 0 {
			var keys []ticketed
			var bytes int64
			for ; len(entries) > 0 && len(keys) < copyKeys && bytes < copyBytes; entries = entries[1:] {
				number := m.Of(entries[0].Key)
				keys, bytes = append(keys, ticketed{ticket{number, lessons[number].epoch}, entries[0].Key}), bytes+entries[0].Info.Size
			}
			for rest := n.copyRound(ctx, keys, retries < copyRetries); len(rest) > 0; {
				n.world.Sleep(ctx, m.Lease/32)
				mayRetry := retries < copyRetries
				if retries++; len(n.copyRound(ctx, rest[:1], mayRetry)) == 0 {
					if rest = rest[1:]; mayRetry {
						retries = 0
					}
				}
			}
			pace(len(keys), bytes)
		}
		return true
	}) == nil && ctx.Err() == nil
}

// copyRound ends the lessons of the keys that it could not copy. With mayRetry it returns
// instead those that found no memory, at either end: writes that it held up may have had that.
func (n *Node) copyRound(ctx context.Context, keys []ticketed, mayRetry bool) (crowdedOut []ticketed) {
	numbers := make([]int, len(keys))
	for i, k := range keys {
		numbers[i] = k.number
	}
	defer n.lockAll(numbers)()
	// A copy tells the learner that all rounds before it were complete.
	for _, k := range keys {
		if s := &n.shares[k.number]; s.serving.Load() != k.epoch {
			s.lesson.Store(nil)
		}
	}
	for _, u := range n.sendCurrent(ctx, keys, wire.RoundCopy) {
		if mayRetry && errors.Is(u.err, kvstore.ErrFull) {
			crowdedOut = append(crowdedOut, ticketed{u.ticket, u.request.Key})
		} else if u.err != nil {
			n.shares[u.number].lesson.Store(nil)
		}
	}
	return crowdedOut
}
