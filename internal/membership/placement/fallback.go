package placement

import (
	"maps"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Fallbacks has, by partition, the nodes that are no replicas but have an older copy of it, the newest first.
// Such a node needs only the keys that have changed since, so it is the first choice for a new replica.
type Fallbacks map[int][]clustermap.NodeID

// fallbackFor returns a node with a copy that may be put beside others in the place of rival, or nil.
func (pl *planner) fallbackFor(number int, others []*node, rival *node) *node {
	for _, id := range pl.fallbacks[number] {
		n := pl.nodes[id]
		if n != nil && n.Eligible() && !n.Excluded && crowding(n, others) <= crowding(rival, others) {
			return n
		}
	}
	return nil
}

// preferFallback replaces a learner that has started empty by a node that has come back with a copy.
func (pl *planner) preferFallback(number int, staying []*node) {
	p := &pl.Partitions[number]
	if len(staying) >= pl.copies || p.Outgoing != 0 || slices.Contains(pl.fallbacks[number], p.Learner) {
		return
	}
	learner := pl.nodes[p.Learner]
	if to := pl.fallbackFor(number, staying, learner); to != nil {
		learner.load--
		pl.move(number, nil, to)
	}
}

// returnToFallbacks fills the nodes that have come back with the partitions that they have copies of, as far as that evens the load.
func (pl *planner) returnToFallbacks() {
	for _, number := range slices.Sorted(maps.Keys(pl.fallbacks)) {
		p := &pl.Partitions[number]
		if p.Moving() || len(pl.staying(p, 0)) != len(p.Replicas) || len(p.Replicas) != pl.copies {
			continue
		}
		from := pl.leastNeeded(p)
		if to := pl.fallbackFor(number, pl.staying(p, from.ID), from); to != nil && to.next(to.load) < from.last(from.load) {
			pl.move(number, from, to)
		}
	}
}
