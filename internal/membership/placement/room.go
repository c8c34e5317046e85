package placement

import (
	"cmp"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Room is how many bytes a node has for keys, and how many of those are free.
type Room struct{ Capacity, Free float64 }

func (r Room) isNearlyFull() bool { return r.Free < r.Capacity/32 }

// MakeRoom frees a repair that is stuck although the cluster has room: the node with that room already has the
// partition that lacks a replica, and all others are full. One of those then gives that node other partitions.
// It starts one batch of moves at a time. meanBytes is the mean size of a partition.
func MakeRoom(d *clustermap.Draft, rooms map[clustermap.NodeID]Room, meanBytes float64) {
	pl := newPlanner(d)
	roomy := slices.DeleteFunc(slices.Clone(pl.eligible), func(n *node) bool { return rooms[n.ID].isNearlyFull() })
	// A node that has not reported yet may have room.
	unknown := slices.ContainsFunc(pl.eligible, func(n *node) bool { return rooms[n.ID].Capacity == 0 })
	if len(roomy) >= pl.copies || unknown || meanBytes <= 0 {
		return
	}
	learning := map[clustermap.NodeID]bool{}
	for _, p := range d.Partitions {
		if p.Outgoing != 0 && d.Live(&p) > 0 {
			return
		}
		learning[p.Learner] = true
	}
	byFree := func(a, b *node) int { return cmp.Compare(rooms[a.ID].Free, rooms[b.ID].Free) }
	for number := 0; number < len(d.Partitions) && pl.budget > 0; number++ {
		p := &d.Partitions[number]
		holders := pl.staying(p, 0)
		if len(holders) == 0 || len(p.Replicas) >= pl.copies || slices.ContainsFunc(roomy, func(n *node) bool { return !p.Has(n.ID) }) {
			continue
		}
		to := slices.MaxFunc(holders, byFree)
		if to.Excluded || learning[to.ID] {
			continue // its room is out of reach, or another missing replica needs it
		}
		from := pl.nodes[p.Learner]
		if from == nil {
			pl.budget -= len(pl.eligible)
			from = slices.MaxFunc(slices.DeleteFunc(slices.Clone(pl.eligible), func(n *node) bool { return p.Has(n.ID) }), byFree)
		}
		// To move half the difference evens their room, so that nothing moves back.
		if count := int((rooms[to.ID].Free - rooms[from.ID].Free) / 2 / meanBytes); count > 0 {
			pl.moveSome(from, to, count)
			return
		}
	}
}

// moveSome moves up to count replicas of whole partitions from one node to another, with no loss of spread.
func (pl *planner) moveSome(from, to *node, count int) {
	for number := 0; number < len(pl.Partitions) && count > 0; number++ {
		p := &pl.Partitions[number]
		if !p.Has(from.ID) || p.Has(to.ID) || p.Moving() || pl.Live(p) < pl.copies {
			continue
		}
		if others := pl.staying(p, from.ID); crowding(to, others) <= crowding(from, others) {
			pl.move(number, from, to)
			count--
		}
	}
}
