// Package placement decides which nodes should hold which partitions.
//
// In order of weight, it wants every partition to have enough replicas; those in
// different zones, and then on different hosts; and each node's share of replicas
// and of primaries to follow its capacity. It moves a replica only if that
// brings the map closer, so it settles, and moves little. It has no I/O, clock or randomness.
package placement

import (
	"cmp"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// node is a member and what it will hold once the moves under way are done.
type node struct {
	clustermap.Member
	// zone and host are numbers for their names. Zone 0 is none.
	zone, host  int
	load, leads int
	// settled is the partitions that it holds and that are not moving.
	settled []int
	waiting bool
}

// These two are the cost of a node's last replica, and of one more. To move from
// a higher last to a lower next reduces the sum of load²/capacity.
func (n *node) last(count int) float64 { return (float64(count) - 0.5) / float64(n.Capacity) }
func (n *node) next(count int) float64 { return (float64(count) + 0.5) / float64(n.Capacity) }

type planner struct {
	*clustermap.Draft
	nodes     map[clustermap.NodeID]*node
	eligible  []*node
	fallbacks Fallbacks
	// copies is how many replicas each partition can have now.
	copies int
	// lacksReplicas is set once a partition has been found with fewer.
	lacksReplicas bool
	// budget bounds the work of one plan, in nodes weighed. What is left over waits for the next.
	budget int
}

func newPlanner(d *clustermap.Draft) *planner {
	pl := &planner{Draft: d, nodes: map[clustermap.NodeID]*node{}, budget: 1 << 22}
	numbers := map[string]int{"": 0}
	numberOf := func(name string) int {
		if _, known := numbers[name]; !known {
			numbers[name] = len(numbers)
		}
		return numbers[name]
	}
	for _, member := range d.Members {
		n := &node{Member: member, zone: numberOf(member.Zone), host: numberOf(member.Host)}
		if pl.nodes[n.ID] = n; n.Eligible() {
			pl.eligible = append(pl.eligible, n)
		}
	}
	pl.copies = min(d.Replicas, len(pl.eligible))
	for number := range d.Partitions {
		p := &d.Partitions[number]
		for _, id := range p.Replicas {
			if id != p.Outgoing {
				pl.nodes[id].load++
			}
		}
		if p.Learner != 0 {
			pl.nodes[p.Learner].load++
		}
		if len(p.Replicas) > 0 {
			pl.nodes[p.Primary()].leads++
		}
	}
	return pl
}

// Bear gives partitions empty replicas, in place of whatever they had. It needs an eligible member.
func Bear(d *clustermap.Draft, numbers []int) {
	pl := newPlanner(d)
	for _, n := range pl.eligible {
		n.Excluded = false // there is nothing to copy
	}
	for _, number := range numbers {
		p := d.Edit(number)
		*p = clustermap.Partition{Epoch: d.Version, CreatedVersion: d.Version, ChangedVersion: d.Version}
		d.LastLossVersion = d.Version
		var chosen []*node
		for range pl.copies {
			n := pl.bestFor(number, chosen, nil)
			n.load++
			chosen, p.Replicas = append(chosen, n), append(p.Replicas, n.ID)
		}
		primary := leastLeading(chosen)
		primary.leads++
		d.Promote(number, primary.ID)
	}
}

// Plan starts the moves that the map needs next. If it changes the draft, call it again on the result.
func Plan(d *clustermap.Draft, fallbacks Fallbacks) {
	pl := newPlanner(d)
	pl.fallbacks = fallbacks
	if pl.copies == 0 {
		return
	}
	for number := range d.Partitions {
		if p := &d.Partitions[number]; d.Live(p) == len(p.Replicas) && len(p.Replicas) > 0 {
			pl.mend(number)
		}
	}
	pl.returnToFallbacks()
	// To even the load could take the room that a missing replica needs.
	if !pl.lacksReplicas {
		pl.balanceReplicas()
	}
	if !slices.ContainsFunc(d.Partitions, func(p clustermap.Partition) bool { return p.Moving() }) {
		pl.balancePrimaries()
	}
}

// staying returns the replicas of a partition that are not draining.
func (pl *planner) staying(p *clustermap.Partition, except clustermap.NodeID) (nodes []*node) {
	for _, id := range p.Replicas {
		if n := pl.nodes[id]; n.Eligible() && id != except {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// mend takes the next step of a move, or starts one that a partition needs.
func (pl *planner) mend(number int) {
	p := &pl.Partitions[number]
	if p.Learner != 0 && !pl.nodes[p.Learner].Eligible() {
		pl.Drop(number, p.Learner)
		return
	}
	staying := pl.staying(p, p.Outgoing)
	pl.lacksReplicas = pl.lacksReplicas || len(p.Replicas) < pl.copies
	mustHandOver := p.Primary() == p.Outgoing && p.Learner == 0 || pl.nodes[p.Primary()].Draining
	switch {
	case p.Successor != 0:
	case mustHandOver && len(staying) > 0:
		successor := leastLeading(staying)
		successor.leads++
		pl.Edit(number).Successor = successor.ID
	case p.Learner != 0:
		pl.preferFallback(number, staying)
	case p.Outgoing != 0 && len(staying) >= pl.copies:
		pl.Drop(number, p.Outgoing)
	case p.Outgoing != 0:
		pl.Edit(number).Outgoing = 0
	case len(staying) >= pl.copies && len(p.Replicas) > pl.copies:
		leaver := pl.leastNeeded(p)
		leaver.load--
		pl.Edit(number).Outgoing = leaver.ID
	case pl.budget <= 0:
	case len(staying) < pl.copies:
		var leaver *node
		if len(p.Replicas) >= pl.copies {
			leaver = pl.leastNeeded(p)
		}
		if to := pl.bestFor(number, staying, nil); to != nil {
			pl.move(number, leaver, cmp.Or(pl.fallbackFor(number, staying, to), to))
		}
	default:
		pl.spreadOut(number)
	}
	p = &pl.Partitions[number] // a first edit has copied the map
	for _, id := range p.Replicas {
		if n := pl.nodes[id]; p.Moving() {
			n.waiting = n.waiting || p.Outgoing != id
		} else {
			n.settled = append(n.settled, number)
		}
	}
}

// leastNeeded returns a draining replica, or else the one that adds least to the spread and is fullest.
func (pl *planner) leastNeeded(p *clustermap.Partition) (worst *node) {
	most := -1
	for _, id := range p.Replicas {
		n := pl.nodes[id]
		if !n.Eligible() {
			return n
		}
		if c := crowding(n, pl.staying(p, id)); c > most || c == most && n.last(n.load) > worst.last(worst.load) {
			worst, most = n, c
		}
	}
	return worst
}

// spreadOut moves a replica that shares a zone or host with another, if some node would share less.
func (pl *planner) spreadOut(number int) {
	p := &pl.Partitions[number]
	from := pl.leastNeeded(p)
	others := pl.staying(p, from.ID)
	if now := crowding(from, others); now > 0 {
		before := pl.budget
		if to := pl.bestFor(number, others, from); to != nil && crowding(to, others) < now {
			pl.move(number, from, to)
		} else {
			pl.budget = before // or partitions that cannot be helped would starve the others
		}
	}
}

func (pl *planner) move(number int, from, to *node) {
	p := pl.Edit(number)
	p.Learner, p.LearnerSince = to.ID, pl.Version
	if to.load++; from != nil {
		p.Outgoing = from.ID
		from.load--
	}
}

// crowding weighs what a node shares with others. One shared zone outweighs any hosts.
func crowding(n *node, others []*node) (weight int) {
	for _, other := range others {
		if n.zone != 0 && n.zone == other.zone {
			weight += clustermap.MaxReplicas + 1
		}
		if n.host == other.host {
			weight++
		}
	}
	return weight
}

// bestFor returns the node to put beside others, or nil.
func (pl *planner) bestFor(number int, others []*node, except *node) (best *node) {
	pl.budget -= len(pl.eligible)
	var least int
	var cost float64
	// Ties are broken differently for each partition, so that a node's backups are scattered.
	first := int(uint32(number*(len(others)+1)) * 0x9e3779b1 >> 8)
	for i := range pl.eligible {
		n := pl.eligible[(first+i)%len(pl.eligible)]
		if best != nil && least == 0 && n.next(n.load) >= cost || n == except || n.Excluded || slices.Contains(others, n) {
			continue
		}
		if c := crowding(n, others); best == nil || c < least || c == least && n.next(n.load) < cost {
			best, least, cost = n, c, n.next(n.load)
		}
	}
	return best
}

func leastLeading(nodes []*node) *node {
	best := nodes[0]
	for _, n := range nodes {
		if n.next(n.leads) < best.next(best.leads) {
			best = n
		}
	}
	return best
}
