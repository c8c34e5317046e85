package placement

import (
	"maps"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Fallbacks lists, for each partition, the nodes that are not its replicas but have an older copy of it, the newest
// first. Such a node needs only the keys that have changed since, so it is the first choice for a new replica.
type Fallbacks map[int][]clustermap.NodeID

// fallbackFor returns a node that has an older copy of a partition and could join others instead of the node rival,
// without making the spread worse or giving any node too many peers. It returns nil if there is none.
func (pl *planner) fallbackFor(number int, others []*node, rival *node) *node {
	for _, id := range pl.fallbacks[number] {
		n := pl.nodes[id]
		if n == nil || !n.Eligible() || n.Excluded {
			continue
		}
		if overlap(n, others) <= overlap(rival, others) && pl.pairingOf(n, others, rival) != excessive {
			return n
		}
	}
	return nil
}

// preferFallback replaces the learner for a missing replica, if it started empty and a node with an older copy has come
// back since.
func (pl *planner) preferFallback(number int, remaining []*node) {
	p := &pl.Partitions[number]
	if len(remaining) >= pl.wanted || p.Outgoing != 0 || slices.Contains(pl.fallbacks[number], p.Learner) {
		return
	}
	learner := pl.nodes[p.Learner]
	if to := pl.fallbackFor(number, remaining, learner); to != nil {
		recount(remaining, learner, nil)
		pl.move(number, nil, to)
	}
}

// returnToFallbacks moves partitions to the nodes that have older copies of them, as far as that evens the load. It
// runs before balanceReplicas, which would fill a node that has come back with arbitrary partitions.
func (pl *planner) returnToFallbacks() {
	for _, number := range slices.Sorted(maps.Keys(pl.fallbacks)) {
		p := &pl.Partitions[number]
		if p.Moving() || len(pl.remaining(p, 0)) != len(p.Replicas) || len(p.Replicas) != pl.wanted {
			continue
		}
		from := pl.leastNeeded(p)
		if to := pl.fallbackFor(number, pl.remaining(p, from.ID), from); to != nil && to.nextCost(to.load) < from.lastCost(from.load) {
			pl.move(number, from, to)
		}
	}
}
