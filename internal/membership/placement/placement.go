// Package placement decides which nodes store which partitions.
//
// It has three goals, in order of weight:
//
//  1. Every partition has enough replicas.
//  2. A partition's replicas are spread over different zones, and then over different hosts.
//  3. Each node's numbers of replicas and of primaries are in proportion to its capacity.
//
// It starts a move only if that brings the map closer to these goals, so the map settles and little data moves.
//
// Placement only edits a [clustermap.Draft]; the nodes do the work and report back. One move therefore takes several
// versions of the map:
//
//  1. Placement names the new node as the partition's Learner, and the replica that it replaces as Outgoing.
//  2. The primary backfills the learner and reports that. The coordinator then makes the learner a replica.
//  3. If the outgoing replica is the primary, placement names a Successor. The primary releases the partition and
//     reports that, and the coordinator promotes the successor.
//  4. Placement drops the outgoing replica.
//
// So a replica is never dropped for a move before its replacement is complete. The package keeps no state between
// calls, and has no I/O, clock, randomness or locks: the same inputs always give the same plan.
package placement

import (
	"cmp"
	"slices"
	"unique"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// node is a member, with what it will store once the moves that are under way have finished.
type node struct {
	clustermap.Member
	// zone and host are the member's zone and host, interned for quick comparison.
	zone, host unique.Handle[string]
	// load counts its replicas, including the partitions that it is a learner of and excluding those where it is
	// outgoing. primaries counts the partitions that it is the primary of.
	load, primaries int
	// settled lists the partitions that it is a replica of and that are not moving. Balancing picks from these.
	settled []int
	// inMove is set if it stays a replica of some partition that is moving, which it may be able to give up later.
	inMove bool
}

// lastCost is what the last of count replicas, or primaries, adds to the sum of count²/capacity over all nodes, halved.
// That sum is least when the counts are in proportion to the capacities. A move lowers it exactly when the giver's
// lastCost is above the taker's nextCost, which is why balancing cannot go round in circles.
func (n *node) lastCost(count int) float64 { return (float64(count) - 0.5) / float64(n.Capacity) }

// nextCost is what one more replica, or primary, would add to the same sum.
func (n *node) nextCost(count int) float64 { return (float64(count) + 0.5) / float64(n.Capacity) }

// planner is the working state of one call into the package. It keeps the nodes' counts in step with its edits.
type planner struct {
	*clustermap.Draft
	nodes     map[clustermap.NodeID]*node
	eligible  []*node
	fallbacks Fallbacks
	// wanted is how many replicas each partition should have: the map's setting, or fewer if there are too few nodes.
	wanted int
	// lacksReplicas is set once a partition has been found with fewer than wanted.
	lacksReplicas bool
	// budget bounds the work of one plan, counted in nodes examined, so that a large cluster does not stall the leader.
	// Work that is left over waits for the next plan.
	budget int
}

func newPlanner(d *clustermap.Draft) *planner {
	pl := &planner{Draft: d, nodes: map[clustermap.NodeID]*node{}, budget: 1 << 22}
	for _, member := range d.Members {
		n := &node{Member: member, zone: unique.Make(member.Zone), host: unique.Make(member.Host)}
		pl.nodes[n.ID] = n
		if n.Eligible() {
			pl.eligible = append(pl.eligible, n)
		}
	}
	pl.wanted = min(d.Replicas, len(pl.eligible))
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
			pl.nodes[p.Primary()].primaries++
		}
	}
	return pl
}

// InitEmpty starts the given partitions again with no keys, on newly chosen replicas, and records a possible loss of
// writes in the map. Older copies of them no longer count. The map must have an eligible member.
func InitEmpty(d *clustermap.Draft, numbers []int) {
	pl := newPlanner(d)
	for _, n := range pl.eligible {
		n.Excluded = false // exclusion is about backfills, and an empty partition needs none
	}
	for _, number := range numbers {
		p := d.Edit(number)
		*p = clustermap.Partition{Epoch: d.Version, CreatedVersion: d.Version, ChangedVersion: d.Version}
		d.LastLossVersion = d.Version
		var chosen []*node
		for range pl.wanted {
			n := pl.bestFor(number, chosen, nil)
			n.load++
			chosen = append(chosen, n)
			p.Replicas = append(p.Replicas, n.ID)
		}
		primary := fewestPrimaries(chosen)
		primary.primaries++
		d.Promote(number, primary.ID)
	}
}

// Plan takes the next step of each move that is under way, and starts the moves that the map needs next. If it changes
// the draft, the caller should call it again on the resulting map. It starts no move for a partition that has a replica
// down, which is left to failover.
func Plan(d *clustermap.Draft, fallbacks Fallbacks) {
	pl := newPlanner(d)
	pl.fallbacks = fallbacks
	if pl.wanted == 0 {
		return
	}
	for number := range d.Partitions {
		if p := &d.Partitions[number]; d.Live(p) == len(p.Replicas) && len(p.Replicas) > 0 {
			pl.planPartition(number)
		}
	}
	pl.returnToFallbacks()
	// Balancing could use up the room that a missing replica needs.
	if !pl.lacksReplicas {
		pl.balanceReplicas()
	}
	if !slices.ContainsFunc(d.Partitions, func(p clustermap.Partition) bool { return p.Moving() }) {
		pl.balancePrimaries()
	}
}

// remaining returns the replicas of a partition that are up and not draining, leaving out the node except.
func (pl *planner) remaining(p *clustermap.Partition, except clustermap.NodeID) (nodes []*node) {
	for _, id := range p.Replicas {
		if n := pl.nodes[id]; n.Eligible() && id != except {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// planPartition takes the next step of a partition's move, or starts a move if the partition has too few replicas, too
// many, or badly spread ones. It also fills in settled and inMove for balancing. All the replicas must be up.
func (pl *planner) planPartition(number int) {
	p := &pl.Partitions[number]
	if p.Learner != 0 && !pl.nodes[p.Learner].Eligible() {
		pl.Drop(number, p.Learner)
		return
	}
	remaining := pl.remaining(p, p.Outgoing)
	pl.lacksReplicas = pl.lacksReplicas || len(p.Replicas) < pl.wanted
	mustHandOver := p.Primary() == p.Outgoing && p.Learner == 0 || pl.nodes[p.Primary()].Draining
	switch {
	case p.Successor != 0:
		// The primary has yet to release the partition.
	case mustHandOver && len(remaining) > 0:
		successor := fewestPrimaries(remaining)
		successor.primaries++
		pl.Edit(number).Successor = successor.ID
	case p.Learner != 0:
		pl.preferFallback(number, remaining)
	case p.Outgoing != 0 && len(remaining) >= pl.wanted:
		// The move is complete.
		pl.Drop(number, p.Outgoing)
	case p.Outgoing != 0:
		// The outgoing replica is needed after all.
		pl.Edit(number).Outgoing = 0
	case len(remaining) >= pl.wanted && len(p.Replicas) > pl.wanted:
		// The partition has a replica too many.
		outgoing := pl.leastNeeded(p)
		outgoing.load--
		pl.Edit(number).Outgoing = outgoing.ID
	case pl.budget <= 0:
		// The cases below search all nodes, so they wait for the next plan.
	case len(remaining) < pl.wanted:
		// A replica is missing, or is on a node that is draining.
		var outgoing *node
		if len(p.Replicas) >= pl.wanted {
			outgoing = pl.leastNeeded(p)
		}
		if to := pl.bestFor(number, remaining, nil); to != nil {
			pl.move(number, outgoing, cmp.Or(pl.fallbackFor(number, remaining, to), to))
		}
	default:
		pl.spreadOut(number)
	}
	p = &pl.Partitions[number] // the draft's first edit copies the map, which leaves p stale
	for _, id := range p.Replicas {
		if n := pl.nodes[id]; p.Moving() {
			n.inMove = n.inMove || p.Outgoing != id
		} else {
			n.settled = append(n.settled, number)
		}
	}
}

// leastNeeded returns the replica that a partition can best do without. That is a draining one if there is any.
// Otherwise it is the one that overlaps most with the others, and among equals the fullest.
func (pl *planner) leastNeeded(p *clustermap.Partition) (worst *node) {
	most := -1
	for _, id := range p.Replicas {
		n := pl.nodes[id]
		if !n.Eligible() {
			return n
		}
		if c := overlap(n, pl.remaining(p, id)); c > most || c == most && n.lastCost(n.load) > worst.lastCost(worst.load) {
			worst, most = n, c
		}
	}
	return worst
}

// spreadOut moves a replica that shares a zone or a host with another, if some other node would overlap less.
func (pl *planner) spreadOut(number int) {
	p := &pl.Partitions[number]
	from := pl.leastNeeded(p)
	others := pl.remaining(p, from.ID)
	if now := overlap(from, others); now > 0 {
		before := pl.budget
		if to := pl.bestFor(number, others, from); to != nil && overlap(to, others) < now {
			pl.move(number, from, to)
		} else {
			pl.budget = before // otherwise partitions that cannot be improved would starve the rest
		}
	}
}

// move starts a move by making to the partition's learner. from is the replica that it replaces, or nil to add one.
func (pl *planner) move(number int, from, to *node) {
	p := pl.Edit(number)
	p.Learner, p.LearnerSince = to.ID, pl.Version
	to.load++
	if from != nil {
		p.Outgoing = from.ID
		from.load--
	}
}

// overlap scores the zones and hosts that a node shares with others. One shared zone outweighs any number of hosts.
func overlap(n *node, others []*node) (weight int) {
	for _, other := range others {
		if n.Zone != "" && n.zone == other.zone {
			weight += clustermap.MaxReplicas + 1
		}
		if n.host == other.host {
			weight++
		}
	}
	return weight
}

// bestFor returns the best node to join others as a replica of a partition, or nil. That is the node with the least
// overlap, and among equals the emptiest. It never returns except, or a node that is excluded.
func (pl *planner) bestFor(number int, others []*node, except *node) (best *node) {
	pl.budget -= len(pl.eligible)
	var least int
	var cost float64
	// Ties are broken differently for each partition, so that a node's backups are scattered.
	first := int(uint32(number*(len(others)+1)) * 0x9e3779b1 >> 8)
	for i := range pl.eligible {
		n := pl.eligible[(first+i)%len(pl.eligible)]
		cannotWin := best != nil && least == 0 && n.nextCost(n.load) >= cost
		if cannotWin || n == except || n.Excluded || slices.Contains(others, n) {
			continue
		}
		if c := overlap(n, others); best == nil || c < least || c == least && n.nextCost(n.load) < cost {
			best, least, cost = n, c, n.nextCost(n.load)
		}
	}
	return best
}

// fewestPrimaries returns the node that has the fewest primaries for its capacity. nodes must not be empty.
func fewestPrimaries(nodes []*node) *node {
	return slices.MinFunc(nodes, func(a, b *node) int { return cmp.Compare(a.nextCost(a.primaries), b.nextCost(b.primaries)) })
}
