package placement

import (
	"cmp"
	"slices"
)

// balanceReplicas starts moves until each node's replicas are in proportion to its capacity. It always takes from the
// fullest node, so that no node gives away a replica that it must later get back.
func (pl *planner) balanceReplicas() {
	donors := slices.Clone(pl.eligible)
	for len(donors) > 0 && pl.budget > 0 {
		fullest := slices.MaxFunc(donors, func(a, b *node) int { return cmp.Compare(a.lastCost(a.load), b.lastCost(b.load)) })
		emptiest := slices.MinFunc(pl.eligible, func(a, b *node) int { return cmp.Compare(a.nextCost(a.load), b.nextCost(b.load)) })
		if fullest.lastCost(fullest.load) <= emptiest.nextCost(emptiest.load) {
			return
		}
		if moved := pl.moveOneFrom(fullest); moved {
			continue
		}
		if fullest.inMove {
			return // it may have more to give once its partitions have stopped moving
		}
		donors = slices.DeleteFunc(donors, func(n *node) bool { return n == fullest })
	}
}

// moveOneFrom starts to move one replica to an emptier node, without making the partition's spread worse. It reports
// whether it found such a move. It consumes from.settled, so no partition is tried twice.
func (pl *planner) moveOneFrom(from *node) bool {
	before := pl.budget
	for len(from.settled) > 0 {
		number := from.settled[0]
		from.settled = from.settled[1:]
		p := &pl.Partitions[number]
		if p.Moving() {
			from.inMove = true
			continue
		}
		others := pl.remaining(p, from.ID)
		if to := pl.bestFor(number, others, from); to != nil && overlap(to, others) <= overlap(from, others) && to.nextCost(to.load) < from.lastCost(from.load) {
			pl.move(number, from, to)
			return true
		}
		pl.budget = before // a search that finds nothing is not charged
	}
	return false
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
