package replication

import (
	"context"
	"errors"
	"strconv"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Unreplicated values
//
// A cache's policy may ask for one replica. Its keys stay in the same partitions as all others, so a change of the policy moves
// nothing. Instead the primary marks the generation of each value that it writes under the policy, and keeps that value to itself:
//
//   - The write takes the usual round, in which the followers get a delete in place of the value. So no follower is left with an
//     older value, and all have the write's result. After a failover the key is missing, as if it had been evicted.
//   - A backfill leaves such values out, and deletes any that the learner has.
//   - Before a handover the primary sends them to its successor, which also gets the values of new writes. A value that finds no
//     room there is lost. So a cache outlasts a join or a drain, and a node that dies takes only its own share along.
//   - A backup that has such values, as a former primary does, drops them. Once another primary has claimed it, those are
//     surplus: that primary may lack them, and may have told clients so. The backup does not serve the partition while it has
//     surplus, even after a restart, or a key could come back without a write. Nor does it take new values as a successor.
//   - For the same reason, such a value that a crash or the disk has lost is never fetched from another node.

// Unreplicated hands over the values that only their primary keeps. [StaleCopies] drops those that a backup has.
type Unreplicated struct{ *nodeState }

// staysUnreplicated reports whether a put's value is kept only by its primary. A pinned value must not vanish, and neither may a lease.
func (n *nodeState) staysUnreplicated(key string, options *request.WriteOptions) bool {
	policy := n.Map().Policies.Of(key)
	return policy.Cache && (policy.Unreplicated || options.Unreplicated) && !options.Pinned && !hidden.IsLease(key)
}

// Replicates reports whether the value of a put would go to the backups. The node must have a map.
func (p *Primary) Replicates(key string, options *request.WriteOptions) bool {
	return !p.staysUnreplicated(key, options)
}

// holding says what unreplicated values a copy may have. It has a note of its own, since neither the policies nor the map
// can tell that after a restart, and the keys are not counted until much later.
type holding = uint32

const (
	holdsNone holding = iota
	// holdsCurrent means that each such value is its key's latest.
	holdsCurrent
	// holdsSurplus means that the copy's primary may lack them.
	holdsSurplus
)

func holdingNoteName(number int) string { return "unreplicated/" + strconv.Itoa(number) }

// loadHolding reads the copy's holding from the data folder's notes.
func (s *partitionState) loadHolding() {
	if note := s.node.recovered.Notes[holdingNoteName(s.number)]; len(note) > 0 {
		s.holding.Store(holding(note[0]))
	}
}

// setHolding changes the copy's holding, and queues its note for the disk. The caller must hold the partition's lock.
func (s *partitionState) setHolding(next holding) {
	before := s.holding.Load()
	if before == next {
		return
	}
	s.holding.Store(next)
	var note []byte
	if next != holdsNone {
		note = []byte{byte(next)}
	}
	s.node.store.Note(holdingNoteName(s.number), note)
	// Once the node has accepted a claim, a crash must not bring the values back as current ones.
	if before == holdsCurrent {
		s.node.followerBarrier.raise()
	}
}

// trackHolding must see every value before it is stored or sent. The caller must hold the partition's lock, and the copy
// must have no surplus if the value is unreplicated.
func (s *partitionState) trackHolding(g kvstore.Generation) {
	if request.IsUnreplicated(g) {
		s.setHolding(holdsCurrent)
	}
}

// recountHolding notes that the copy has no unreplicated values, if that is so. The caller must hold the partition's lock.
func (s *partitionState) recountHolding() {
	if s.holding.Load() == holdsNone {
		return
	}
	if count, counted := s.node.counts.Partition(s.number); counted && count.UnreplicatedBytes == 0 {
		s.setHolding(holdsNone)
	}
}

// markSurplus is for a backup that has been claimed in a new epoch. The caller must hold the partition's lock.
func (s *partitionState) markSurplus() {
	if s.holding.Load() == holdsCurrent {
		s.setHolding(holdsSurplus)
	}
}

// hasSurplus reports whether any surplus may be left. The caller must hold the partition's lock.
func (s *partitionState) hasSurplus() bool {
	if s.holding.Load() == holdsSurplus {
		s.recountHolding()
	}
	return s.holding.Load() == holdsSurplus
}

// owesSuccessor reports whether the node serves a partition whose handover must wait for [Unreplicated.Run]. A round sets the
// holding before it reads the map. So if m names a successor and the copy holds nothing, every later value goes there too.
func (s *partitionState) owesSuccessor(m *clustermap.Map) bool {
	p := &m.Partitions[s.number]
	if p.Successor == 0 || s.serving.Load() != p.Epoch || s.damaged.Load() {
		return false
	}
	return s.holding.Load() != holdsNone && s.supplied.Load() != p.ChangedVersion
}

// mustDropUnreplicated reports whether the copy may have unreplicated values that are of no use. A learner's are left to its backfill.
func (s *partitionState) mustDropUnreplicated(m *clustermap.Map) bool {
	p, id, held := &m.Partitions[s.number], s.node.id, s.holding.Load()
	return held == holdsSurplus || held == holdsCurrent && p.Has(id) && p.Primary() != id && p.Successor != id
}

// walkUnreplicated visits the unreplicated values of some partitions. An error ends it early, which at worst loses keys of a cache.
func (n *nodeState) walkUnreplicated(ctx context.Context, numbers []int, visit func(kvstore.Entry)) {
	m := n.Map()
	partitions := clustermap.NewSet(len(m.Partitions))
	var mayFind bool
	for _, number := range numbers {
		// Taking the lock also waits for the round that is under way, so the walk finds its values.
		s := &n.partitions[number]
		s.lock.Lock()
		s.recountHolding()
		s.lock.Unlock()
		mayFind = mayFind || s.holding.Load() != holdsNone
		partitions.Add(number)
	}
	if !mayFind {
		return
	}
	_ = n.store.Walk(ctx, func(key string) bool { return partitions.Has(m.PartitionOf(key)) }, func(page []kvstore.Entry) bool {
		for _, e := range page {
			if request.IsUnreplicated(e.Info.Generation) {
				visit(e)
			}
		}
		return ctx.Err() == nil
	})
}

// dropUnreplicated deletes the unreplicated values that the node has as a backup, and reports whether there may have been any.
// It is no part of [Unreplicated.Run], since a takeover and another node's handover wait for it, and Run can take minutes.
func (c *StaleCopies) dropUnreplicated(ctx context.Context, m *clustermap.Map) (found bool) {
	var numbers []int
	for number := range m.Partitions {
		if c.partitions[number].mustDropUnreplicated(m) {
			numbers = append(numbers, number)
		}
	}
	c.walkUnreplicated(ctx, numbers, func(e kvstore.Entry) { c.deleteUnreplicated(ctx, e.Key) })
	return len(numbers) > 0
}

// deleteUnreplicated deletes a key from this node alone, if it still has an unreplicated value that is of no use. After an error,
// the next walk finds the key again.
func (c *StaleCopies) deleteUnreplicated(ctx context.Context, key string) {
	s := &c.partitions[c.Map().PartitionOf(key)]
	s.lock.Lock()
	defer s.lock.Unlock()
	current, err := c.store.Stat(store.NewWait(ctx), key)
	if err == nil && request.IsUnreplicated(current.Generation) && s.mustDropUnreplicated(c.Map()) {
		_ = c.applyLocally(ctx, newLocalDelete(key))
	}
}

// Run sends the node's successors the unreplicated values of their partitions, and then lets the handovers go on. It calls pace with
// what it has just sent, and pace may block. It reports whether it should be called again soon. Only one goroutine may call it.
func (u *Unreplicated) Run(ctx context.Context, pace func(keys int, bytes int64)) (again bool) {
	m := u.Map()
	if m == nil {
		return false
	}
	var numbers []int
	for number := range m.Partitions {
		if u.partitions[number].owesSuccessor(m) {
			numbers = append(numbers, number)
		}
	}
	var keys []string
	var bytes int64
	interrupted := map[int]bool{}
	send := func() {
		u.sendRound(ctx, m, keys, interrupted)
		pace(len(keys), bytes)
		keys, bytes = nil, 0
	}
	u.walkUnreplicated(ctx, numbers, func(e kvstore.Entry) {
		if !interrupted[m.PartitionOf(e.Key)] {
			keys, bytes = append(keys, e.Key), bytes+e.Info.Size
		}
		if len(keys) >= roundKeys || bytes >= roundBytes {
			send()
		}
	})
	if len(keys) > 0 {
		send()
	}
	for _, number := range numbers {
		if !interrupted[number] {
			u.partitions[number].supplied.Store(m.Partitions[number].ChangedVersion)
		}
	}
	return len(numbers) > 0
}

// sendRound sends each key's present value to the successor of its partition. It makes one try at a value that finds no room.
// It adds to interrupted the partitions that the node does not serve at present, which must start over.
func (u *Unreplicated) sendRound(ctx context.Context, m *clustermap.Map, keys []string, interrupted map[int]bool) {
	locked := lockPartitions(u.nodeState, keys, m.PartitionOf, true)
	defer u.unlockPartitions(locked)
	var updates []*update
	for _, key := range keys {
		number := m.PartitionOf(key)
		p := &m.Partitions[number]
		// The round tells the successor that all earlier rounds are settled, which is so only while the partition is served.
		if u.partitions[number].serving.Load() != p.Epoch {
			interrupted[number] = true
			continue
		}
		next := newUpdate(partitionEpoch{number, p.Epoch}, request.RoundBackfill, key, request.WriteID{})
		next.successor = p.Successor
		updates = append(updates, next)
	}
	u.sender.sendCurrent(ctx, updates)
	for _, sent := range updates {
		if errors.Is(sent.err, errInterrupted) {
			interrupted[sent.number] = true
		}
	}
}

// replicatedFingerprint is what a key of a primary adds to the digest that a learner should have.
func replicatedFingerprint(g kvstore.Generation) uint64 {
	if request.IsUnreplicated(g) {
		return 0
	}
	return store.Fingerprint(g)
}
