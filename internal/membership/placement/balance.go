package placement

import (
	"cmp"
	"slices"
)

// balanceReplicas always takes from the fullest node, so that none gives what it must later get back.
func (pl *planner) balanceReplicas() {
	for donors := slices.Clone(pl.eligible); len(donors) > 0 && pl.budget > 0; {
		fullest := slices.MaxFunc(donors, func(a, b *node) int { return cmp.Compare(a.last(a.load), b.last(b.load)) })
		emptiest := slices.MinFunc(pl.eligible, func(a, b *node) int { return cmp.Compare(a.next(a.load), b.next(b.load)) })
		if fullest.last(fullest.load) <= emptiest.next(emptiest.load) {
			return
		}
		if pl.relieve(fullest) {
			continue
		}
		if fullest.waiting {
			return // it may have more to give once its partitions have stopped moving
		}
		donors = slices.DeleteFunc(donors, func(n *node) bool { return n == fullest })
	}
}

// relieve moves one replica to an emptier node, with no loss of spread.
func (pl *planner) relieve(from *node) bool {
	for before := pl.budget; len(from.settled) > 0; pl.budget = before {
		number := from.settled[0]
		from.settled = from.settled[1:]
		p := &pl.Partitions[number]
		if p.Moving() {
			from.waiting = true
			continue
		}
		others := pl.staying(p, from.ID)
		if to := pl.bestFor(number, others, from); to != nil && crowding(to, others) <= crowding(from, others) && to.next(to.load) < from.last(from.load) {
			pl.move(number, from, to)
			return true
		}
	}
	return false
}

// balancePrimaries moves no data: it hands partitions to their backups.
func (pl *planner) balancePrimaries() {
	for number := range pl.Partitions {
		p := &pl.Partitions[number]
		staying := pl.staying(p, 0)
		if len(staying) == 0 || len(staying) < len(p.Replicas) {
			continue
		}
		if from, to := staying[0], leastLeading(staying); to.next(to.leads) < from.last(from.leads) {
			pl.Edit(number).Successor = to.ID
			from.leads--
			to.leads++
		}
	}
}
