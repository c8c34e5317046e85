package replica

import (
	"context"
	"maps"
	"slices"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/proto/peer"
)

// claimBatch bounds the partitions of one claim.
const claimBatch = 512

// Tend starts serving the partitions that the node has become primary of, and lets go
// of those that it is to hand over. It reports whether any are left to do. It is for one goroutine.
func (n *Node) Tend(ctx context.Context) (unfinished bool) {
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
func (n *Node) release(number int, epoch uint64) bool {
	s := &n.shares[number]
	n.mu.Lock()
	n.reviseLending()
	unlent := n.lending.epochs[number] == 0 && n.world.Now() >= n.lending.ends[number]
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
	n.world.Renew()
	return true
}

// takeOver fences the backups of partitions against older messages, makes them agree
// with this node, and then serves. It reports whether all backups answered.
func (n *Node) takeOver(ctx context.Context, numbers []int) (answered bool) {
	tickets := map[int]ticket{}
	claims := map[partition.NodeID][]*peer.Mark{}
	for _, number := range numbers {
		s := &n.shares[number]
		if !s.lock.TryLock() {
			continue
		}
		defer s.lock.Unlock()
		if p := n.align(number); p.Primary() == n.id && s.holding.Load() && s.closed.Load() != p.Epoch {
			tickets[number] = ticket{number, p.Epoch}
			for _, id := range p.Replicas[1:] {
				claims[id] = append(claims[id], markOf(number, p.Epoch, 0))
			}
		}
	}
	answered = true
	for _, id := range slices.Sorted(maps.Keys(claims)) {
		answers, reached := n.claim(ctx, id, claims[id])
		answered = answered && reached
		for i, answer := range answers {
			number := int(claims[id][i].GetPartition())
			s := &n.shares[number]
			for _, key := range answer.GetUnsettled() {
				if n.Map().Of(string(key.GetKey())) == number {
					s.remember(string(key.GetKey()))
				}
			}
			if !answer.GetAccepted() {
				if epoch := claims[id][i].GetEpoch(); s.stuckIn != epoch {
					s.stuckSince, s.stuckIn = 0, epoch
				}
				s.stuckSince = n.noteFailure(n.accused, id, s.stuckSince)
				delete(tickets, number)
			}
		}
	}
	n.reconcile(ctx, numbers, tickets)
	return answered
}

func (n *Node) reconcile(ctx context.Context, numbers []int, tickets map[int]ticket) {
	var keys []ticketed
	for _, number := range numbers {
		if t, ready := tickets[number]; ready {
			for _, key := range n.shares[number].unsettled {
				keys = append(keys, ticketed{t, key})
			}
		}
	}
	for _, failed := range n.repair(ctx, keys) {
		delete(tickets, failed.number)
	}
	if len(tickets) > 0 && !n.syncBeforeServing(ctx) {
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

// syncBeforeServing reports whether the disk has what it must. A backup makes writes readable before it syncs
// them. And an heir that crashed before its disk had the map that made it one would seem never to have served.
func (n *Node) syncBeforeServing(ctx context.Context) bool {
	if n.store.Durability() != tier.Sync && (n.succeeded || len(n.past.Runs) == 0) {
		return true
	}
	m := n.Map()
	if n.store.Flush(ctx) != nil {
		return false
	}
	n.succeeded = !slices.ContainsFunc(n.past.Runs, func(run tier.Run) bool { return m.Member(run.ID) != nil })
	return true
}

// claim returns an answer for each claim. If the node was not reached, they are all nil.
func (n *Node) claim(ctx context.Context, to partition.NodeID, marks []*peer.Mark) (answers []*peer.Answer, reached bool) {
	var claims []*peer.Claim
	for _, mark := range marks {
		claims = append(claims, &peer.Claim{Mark: mark})
	}
	response, err := n.world.Claim(ctx, &peer.ClaimRequest{To: uint64(to), Sequence: n.sequence.Add(1), Claims: claims})
	if err != nil || len(response.GetAnswers()) != len(claims) {
		return make([]*peer.Answer, len(claims)), false
	}
	return response.GetAnswers(), true
}
