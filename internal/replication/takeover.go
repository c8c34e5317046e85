package replication

import (
	"context"
	"maps"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// claimBatch bounds the partitions of one claim.
const claimBatch = 512

// UpdateRoles starts serving the partitions that the node has become primary of, and lets go
// of those that it is to hand over. It reports whether any are left to do. It is for one goroutine.
func (n *Replicator) UpdateRoles(ctx context.Context) (unfinished bool) {
	m := n.Map()
	if m == nil {
		return false
	}
	// Partitions with the same backups go together, so that one slow backup holds up no others.
	untaken := map[uint64][]int{}
	for number := range m.Partitions {
		switch p, s := &m.Partitions[number], &n.shares[number]; {
		case p.Primary() != n.id || s.released.Load() == p.Epoch:
		case s.closed.Load() == p.Epoch, p.Successor != 0 && (s.serving.Load() == p.Epoch || s.damaged.Load()):
			unfinished = !n.release(number, p.Epoch) || unfinished
		case s.serving.Load() != p.Epoch:
			var company uint64
			for _, id := range p.Replicas[1:] {
				company ^= uint64(id)
			}
			untaken[company] = append(untaken[company], number)
		case n.durability == store.Replicated && s.state().Synced != standsAlone(m, number) && s.lock.TryLock():
			// The next write would see to it too, but with a sync of its own.
			n.setSynced(number, standsAlone(n.Map(), number), &n.beforeWrites)
			s.lock.Unlock()
		}
	}
	for _, company := range slices.Sorted(maps.Keys(untaken)) {
		for numbers := range slices.Chunk(untaken[company], claimBatch) {
			if !n.takeOver(ctx, numbers) {
				unfinished = true
				break
			}
		}
	}
	return unfinished || len(untaken) > 0
}

// release reports whether the node has let go of an epoch: no client may read it, and no write is under way.
func (n *Replicator) release(number int, epoch uint64) bool {
	s := &n.shares[number]
	n.mu.Lock()
	n.reviseLending()
	unlent := n.lending.epochs[number] == 0 && n.env.Now() >= n.lending.ends[number]
	if unlent {
		s.closed.Store(epoch)
		s.serving.Store(0)
	}
	n.mu.Unlock()
	if !unlent || !s.lock.TryLock() {
		return false
	}
	defer s.lock.Unlock()
	s.released.Store(epoch)
	n.marked.Store(true)
	n.env.RenewLeaseSoon()
	return true
}

// takeOver fences the backups of partitions against older messages, makes them agree
// with this node, and then serves. It reports whether all backups answered.
func (n *Replicator) takeOver(ctx context.Context, numbers []int) (answered bool) {
	tickets := map[int]ticket{}
	claims := map[clustermap.NodeID][]*peer.Claim{}
	for _, number := range numbers {
		s := &n.shares[number]
		if !s.lock.TryLock() {
			continue
		}
		defer s.lock.Unlock()
		p := n.align(number)
		if p.Primary() != n.id || !s.copy.Holding || s.closed.Load() == p.Epoch {
			continue
		}
		tickets[number] = ticket{number, p.Epoch}
		n.setSynced(number, standsAlone(n.Map(), number), &n.beforeWrites)
		for _, id := range p.Replicas[1:] {
			claims[id] = append(claims[id], &peer.Claim{Target: markOf(number, p.Epoch, 0)})
		}
	}
	answered = true
	theirs := map[string]map[clustermap.NodeID]request.WriteID{}
	for _, id := range slices.Sorted(maps.Keys(claims)) {
		answers, reached := n.claim(ctx, id, n.sequence.Add(1), claims[id])
		answered = answered && reached
		for i, answer := range answers {
			mark := claims[id][i].GetTarget()
			number := int(mark.GetPartition())
			s := &n.shares[number]
			for _, u := range answer.GetUnsettled() {
				key := string(u.GetKey())
				if n.Map().PartitionOf(key) != number {
					continue
				}
				s.remember(key, request.WriteID{})
				if theirs[key] == nil {
					theirs[key] = map[clustermap.NodeID]request.WriteID{}
				}
				theirs[key][id] = writeIDOf(u.GetWrite())
			}
			if !answer.GetAccepted() {
				if s.stuckIn != mark.GetEpoch() {
					s.stuckSince, s.stuckIn = 0, mark.GetEpoch()
				}
				s.stuckSince = n.noteFailure(n.accused, id, s.stuckSince)
				delete(tickets, number)
			}
		}
	}
	n.reconcile(ctx, numbers, tickets, theirs)
	return answered
}

// reconcile repairs the unsettled keys of the partitions that have tickets, and then serves them. theirs is as in [ticketed], by key.
func (n *Replicator) reconcile(ctx context.Context, numbers []int, tickets map[int]ticket, theirs map[string]map[clustermap.NodeID]request.WriteID) {
	var keys []ticketed
	for _, number := range numbers {
		if t, ready := tickets[number]; ready {
			for _, u := range n.shares[number].unsettled {
				keys = append(keys, ticketed{t, u, theirs[u.key]})
			}
		}
	}
	for _, failed := range n.repair(ctx, keys) {
		delete(tickets, failed.number)
	}
	// As a backup the node made writes readable before it secured them.
	if len(tickets) == 0 || n.secureForEpoch(ctx) != nil {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for number, t := range tickets {
		s := &n.shares[number]
		s.unsettled, s.stuckSince, n.lending.of = nil, 0, nil
		s.serving.Store(t.epoch)
	}
}

// claim returns an answer for each claim. If the node was not reached, they are all nil.
func (n *Replicator) claim(ctx context.Context, to clustermap.NodeID, sequence uint64, claims []*peer.Claim) (answers []*peer.ClaimResult, reached bool) {
	response, err := n.env.Claim(ctx, &peer.ClaimRequest{To: uint64(to), Sequence: sequence, Claims: claims})
	if err != nil || len(response.GetResults()) != len(claims) {
		return make([]*peer.ClaimResult, len(claims)), false
	}
	return response.GetResults(), true
}
