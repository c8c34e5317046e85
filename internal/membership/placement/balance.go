package placement

import (
	"cmp"
	"slices"
)

// pass limits the moves of one pass of balancing.
type pass struct {
	// direct allows only moves from a node with more than its share to one with less. Neither is ever undone.
	direct bool
	// worst is the worst pairing that is allowed.
	worst pairing
}

// balanceReplicas starts moves until each node's replicas are in proportion to its capacity, as far as the limit on peers
// allows. It tries the cheapest kinds of move first. An indirect move passes load on through a third node, so it waits
// until the direct ones have had their effect.
func (pl *planner) balanceReplicas() {
	started := pl.balance(pass{direct: true, worst: free})
	started += pl.balance(pass{direct: true, worst: costly})
	if started == 0 {
		started = pl.balance(pass{worst: costly})
	}
	anyMoving := slices.ContainsFunc(pl.eligible, func(n *node) bool { return n.inMove })
	if started > 0 || anyMoving {
		return
	}
	if filled := pl.fillEmptiest(); !filled {
		pl.feedStarved()
	}
}

func byLastCost(a, b *node) int { return cmp.Compare(a.lastCost(a.load), b.lastCost(b.load)) }
func byNextCost(a, b *node) int { return cmp.Compare(a.nextCost(a.load), b.nextCost(b.load)) }

// balance is one pass, which returns how many moves it has started. It always takes from the fullest node, so that no node
// gives away a replica that it must later get back.
func (pl *planner) balance(limits pass) (started int) {
	donors := slices.Clone(pl.eligible)
	// tried has, for each donor, how many of its settled partitions this pass has looked at.
	tried := map[*node]int{}
	for len(donors) > 0 && pl.budget > 0 {
		fullest := slices.MaxFunc(donors, byLastCost)
		takers := pl.takersFrom(fullest, limits)
		if len(takers) == 0 {
			return started
		}
		if moved := pl.moveOneFrom(fullest, takers, limits.worst, tried); moved {
			pl.budget -= len(pl.eligible)
			started++
			continue
		}
		if fullest.inMove && !limits.direct {
			return started // it may have more to give once its partitions have stopped moving
		}
		donors = slices.DeleteFunc(donors, func(n *node) bool { return n == fullest })
	}
	return started
}

// takersFrom returns the nodes to which a move from a donor would even the load.
func (pl *planner) takersFrom(donor *node, limits pass) (takers []*node) {
	below := donor.lastCost(donor.load)
	if limits.direct && donor.nextCost(donor.load) <= pl.fairCost {
		return nil
	} else if limits.direct {
		below = min(below, pl.fairCost)
	}
	for _, n := range pl.eligible {
		if n.nextCost(n.load) < below {
			takers = append(takers, n)
		}
	}
	return takers
}

// moveOneFrom starts to move one replica to one of the takers, without making the partition's spread worse. It reports
// whether it found such a move. It counts the partitions that it looks at in tried, so none is tried twice.
func (pl *planner) moveOneFrom(from *node, takers []*node, worst pairing, tried map[*node]int) bool {
	before, takerSites := pl.budget, sitesOf(takers)
	list := pl.newShortlist(takers, worst)
	for _, number := range from.settled[tried[from]:] {
		tried[from]++
		p := &pl.Partitions[number]
		if p.Moving() {
			from.inMove = true
			continue
		}
		others := pl.remaining(p, from.ID)
		if keepsSpread := takerSites.anyBelow(overlap(from, others)+1, others); !keepsSpread {
			continue
		}
		if to := pl.bestAmong(list.beside(others, from), number, others, from, worst); to != nil && overlap(to, others) <= overlap(from, others) {
			pl.move(number, from, to)
			return true
		}
		pl.budget = before // a search that finds nothing is not charged
	}
	return false
}

// fillEmptiest helps a node that no single move can reach, because all others have their limit of peers. It reports whether
// it has started any move.
func (pl *planner) fillEmptiest() (filled bool) {
	donors := slices.SortedStableFunc(slices.Values(pl.eligible), func(a, b *node) int { return byLastCost(b, a) })
	for _, to := range slices.SortedStableFunc(slices.Values(pl.eligible), byNextCost) {
		if to.Excluded || len(to.peers) >= pl.peerLimit(to, maxNewPeers) {
			continue
		}
		for _, from := range donors {
			// Moves of a single partition have been tried.
			if from.lastCost(from.load-1) <= to.nextCost(to.load) || pl.budget <= 0 {
				break
			}
			if moved := pl.replacePeer(from, to); moved {
				filled = true
				break
			}
		}
	}
	return filled
}

// isStarved reports whether a node that has load replicas would lack a tenth of its share even with one more.
func (pl *planner) isStarved(n *node, load int) bool { return n.nextCost(load) < 0.9*pl.fairCost }

// feedStarved is the last resort. It moves one replica to each starved node, although the partition's other replicas have their
// limit of peers. If that takes them past maxPeers, they shed some other peer.
//
// With three or more replicas, fillEmptiest can fail for good: the partitions of one pair have many different third nodes, and each
// of those would get a new peer.
func (pl *planner) feedStarved() {
	// This has a budget of its own, since fillEmptiest may use up the plan's in vain every time.
	pl.budget = 1 << 18
	donors := slices.SortedStableFunc(slices.Values(pl.eligible), func(a, b *node) int { return byLastCost(b, a) })
	for _, to := range slices.SortedStableFunc(slices.Values(pl.eligible), byNextCost) {
		hasRoom := len(to.peers)+pl.wanted-1 <= pl.peerLimit(to, maxNewPeers)
		if to.Excluded || !hasRoom || !pl.isStarved(to, to.load) {
			continue
		}
		for _, from := range donors {
			if from.nextCost(from.load) <= pl.fairCost || pl.isStarved(from, from.load-1) || pl.budget <= 0 {
				break
			}
			pl.budget -= len(from.settled)
			if moved := pl.moveOneFrom(from, []*node{to}, excessive, map[*node]int{}); moved {
				break
			}
		}
	}
}

// balancePrimaries evens out the primaries by asking some to hand a partition over to a backup. That copies no data.
func (pl *planner) balancePrimaries() {
	for number := range pl.Partitions {
		p := &pl.Partitions[number]
		remaining := pl.remaining(p, 0)
		if len(remaining) == 0 || len(remaining) < len(p.Replicas) {
			continue
		}
		if from, to := remaining[0], fewestPrimaries(remaining); to.nextCost(to.primaries) < from.lastCost(from.primaries) {
			pl.Edit(number).Successor = to.ID
			from.primaries--
			to.primaries++
		}
	}
}
