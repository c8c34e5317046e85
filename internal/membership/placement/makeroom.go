package placement

import (
	"cmp"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Space is how many bytes a node has for keys, and how many of them are free.
type Space struct{ Capacity, Free float64 }

func (r Space) isNearlyFull() bool { return r.Free < r.Capacity/32 }

// MakeRoom unblocks a repair that is stuck although the cluster has room. That happens when the only nodes with room
// already store the partition that lacks a replica. A full node then moves some other partitions to one of them, and so
// gains room for the missing replica.
//
// MakeRoom starts one batch of moves, and does nothing while any replica is being moved off a node. meanBytes is the
// mean size of a partition.
func MakeRoom(d *clustermap.Draft, rooms map[clustermap.NodeID]Space, meanBytes float64) {
	pl := newPlanner(d)
	withRoom := slices.DeleteFunc(slices.Clone(pl.eligible), func(n *node) bool { return rooms[n.ID].isNearlyFull() })
	// A node that has not reported yet may have room.
	unknown := slices.ContainsFunc(pl.eligible, func(n *node) bool { return rooms[n.ID].Capacity == 0 })
	if len(withRoom) >= pl.wanted || unknown || meanBytes <= 0 {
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
		replicas := pl.remaining(p, 0)
		if len(replicas) == 0 || len(p.Replicas) >= pl.wanted || slices.ContainsFunc(withRoom, func(n *node) bool { return !p.Has(n.ID) }) {
			continue
		}
		to := slices.MaxFunc(replicas, byFree)
		if to.Excluded || learning[to.ID] {
			continue // it cannot be backfilled now, or another missing replica needs its room
		}
		from := pl.nodes[p.Learner]
		if from == nil {
			pl.budget -= len(pl.eligible)
			from = slices.MaxFunc(slices.DeleteFunc(slices.Clone(pl.eligible), func(n *node) bool { return p.Has(n.ID) }), byFree)
		}
		// Moving half the difference evens out the two nodes' free space, so that nothing moves back.
		if count := int((rooms[to.ID].Free - rooms[from.ID].Free) / 2 / meanBytes); count > 0 {
			pl.moveSome(from, to, count)
			return
		}
	}
}

// moveSome starts up to count moves from one node to another. It picks only partitions that have all their replicas,
// and whose spread does not get worse.
func (pl *planner) moveSome(from, to *node, count int) {
	for number := 0; number < len(pl.Partitions) && count > 0; number++ {
		p := &pl.Partitions[number]
		if !p.Has(from.ID) || p.Has(to.ID) || p.Moving() || pl.Live(p) < pl.wanted {
			continue
		}
		if others := pl.remaining(p, from.ID); overlap(to, others) <= overlap(from, others) {
			pl.move(number, from, to)
			count--
		}
	}
}
