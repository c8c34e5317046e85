package replication

import (
	"context"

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
//     surplus: that primary may lack them, and may have told clients so. The backup serves no partition while it has surplus,
//     or a key could come back without a write.

// Unreplicated moves and drops the values that only their primary keeps.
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

// mayHaveUnreplicated reports whether the copy has unreplicated values, or may have some that are not counted yet.
func (s *partitionState) mayHaveUnreplicated(m *clustermap.Map) bool {
	count, counted := s.node.counts.Partition(s.number)
	return count.UnreplicatedBytes > 0 || !counted && m.Policies.HasUnreplicated()
}

// checkSurplus clears the mark of a copy whose surplus is gone. The caller must hold the partition's lock.
func (s *partitionState) checkSurplus() {
	if s.surplus.Load() && !s.mayHaveUnreplicated(s.node.Map()) {
		s.surplus.Store(false)
	}
}

// handover names one request to hand a partition over.
type handover struct {
	epoch     uint64
	successor clustermap.NodeID
}

// owesSuccessor reports whether the node serves a partition whose handover must wait for [Unreplicated.Run].
func (s *partitionState) owesSuccessor(m *clustermap.Map) bool {
	p := &m.Partitions[s.number]
	if p.Successor == 0 || s.serving.Load() != p.Epoch || s.damaged.Load() {
		return false
	}
	supplied := s.supplied.Load()
	return (supplied == nil || *supplied != handover{p.Epoch, p.Successor}) && s.mayHaveUnreplicated(m)
}

// mustDropUnreplicated reports whether the copy's unreplicated values are of no use. A learner's are left to its backfill.
func (s *partitionState) mustDropUnreplicated(m *clustermap.Map) bool {
	p, id := &m.Partitions[s.number], s.node.id
	return s.surplus.Load() || p.Has(id) && p.Primary() != id && p.Successor != id
}

// Run drops the unreplicated values that the node has as a backup, and sends its successors theirs. It calls pace with what it
// has just sent, and pace may block. It reports whether it should be called again soon. Only one goroutine may call it.
func (u *Unreplicated) Run(ctx context.Context, pace func(keys int, bytes int64)) (again bool) {
	m := u.Map()
	if m == nil {
		return false
	}
	var dropping, supplying []int
	for number := range m.Partitions {
		switch s := &u.partitions[number]; {
		case s.owesSuccessor(m):
			supplying = append(supplying, number)
		case s.mustDropUnreplicated(m) && s.mayHaveUnreplicated(m):
			dropping = append(dropping, number)
		}
	}
	if len(dropping) > 0 {
		u.walk(ctx, dropping, func(e kvstore.Entry) { u.drop(ctx, e.Key) })
	}
	if len(supplying) > 0 {
		u.supply(ctx, m, supplying, pace)
	}
	return len(dropping)+len(supplying) > 0
}

// walk visits the unreplicated values of some partitions. An error ends it early, which at worst loses keys of a cache.
func (u *Unreplicated) walk(ctx context.Context, numbers []int, visit func(kvstore.Entry)) {
	m := u.Map()
	partitions := clustermap.NewSet(len(m.Partitions))
	for _, number := range numbers {
		partitions.Add(number)
	}
	_ = u.store.Walk(ctx, func(key string) bool { return partitions.Has(m.PartitionOf(key)) }, func(page []kvstore.Entry) bool {
		for _, e := range page {
			if request.IsUnreplicated(e.Info.Generation) {
				visit(e)
			}
		}
		return ctx.Err() == nil
	})
}

// drop deletes a key from this node alone, if it still has an unreplicated value that is of no use. After an error, the next run
// finds the key again.
func (u *Unreplicated) drop(ctx context.Context, key string) {
	s := &u.partitions[u.Map().PartitionOf(key)]
	s.lock.Lock()
	defer s.lock.Unlock()
	current, err := u.store.Stat(store.NewWait(ctx), key)
	if err == nil && request.IsUnreplicated(current.Generation) && s.mustDropUnreplicated(u.Map()) {
		_ = u.applyLocally(ctx, newLocalDelete(key))
	}
}

// supply sends the successors that m names the unreplicated values of their partitions, and then lets the handovers go on.
func (u *Unreplicated) supply(ctx context.Context, m *clustermap.Map, numbers []int, pace func(keys int, bytes int64)) {
	// A round that began under an earlier map has not sent the successor its values. Once it has ended, the walk finds them.
	u.unlockPartitions(lockPartitions(u.nodeState, numbers, func(number int) int { return number }, true))
	var keys []string
	var bytes int64
	send := func() {
		u.sendRound(ctx, m, keys)
		pace(len(keys), bytes)
		keys, bytes = nil, 0
	}
	u.walk(ctx, numbers, func(e kvstore.Entry) {
		keys, bytes = append(keys, e.Key), bytes+e.Info.Size
		if len(keys) >= roundKeys || bytes >= roundBytes {
			send()
		}
	})
	send()
	for _, number := range numbers {
		p := &m.Partitions[number]
		u.partitions[number].supplied.Store(&handover{p.Epoch, p.Successor})
	}
}

// sendRound sends each key's present value to the successor of its partition. It makes one try at a value that finds no room.
func (u *Unreplicated) sendRound(ctx context.Context, m *clustermap.Map, keys []string) {
	locked := lockPartitions(u.nodeState, keys, m.PartitionOf, true)
	defer u.unlockPartitions(locked)
	var updates []*update
	for _, key := range keys {
		number := m.PartitionOf(key)
		p := &m.Partitions[number]
		// The round tells the successor that all earlier rounds are settled, which is so only while the partition is served.
		if u.partitions[number].serving.Load() == p.Epoch {
			next := newUpdate(partitionEpoch{number, p.Epoch}, request.RoundBackfill, key, request.WriteID{})
			next.successor = p.Successor
			updates = append(updates, next)
		}
	}
	u.sender.sendCurrent(ctx, updates)
}

// replicatedFingerprint is what a key of a primary adds to the digest that a learner should have.
func replicatedFingerprint(g kvstore.Generation) uint64 {
	if request.IsUnreplicated(g) {
		return 0
	}
	return store.Fingerprint(g)
}
