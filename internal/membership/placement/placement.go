// Package placement decides which nodes store which partitions.
//
// It has four goals, in order of weight:
//
//  1. Every partition has enough replicas.
//  2. A partition's replicas are spread over different zones, and then over different hosts.
//  3. Each node shares partitions with only a few others, its peers (peers.go).
//  4. Each node's numbers of replicas and of primaries are in proportion to its capacity.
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
	// peers has, for each other node, how many partitions the two share. It is nil unless the node is eligible.
	peers map[*node]int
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
	// sites stands for the eligible nodes.
	sites sites
	// wanted is how many replicas each partition should have: the map's setting, or fewer if there are too few nodes.
	wanted int
	// meanLoad is the mean number of replicas of an eligible node, at least 1, once all partitions have wanted. fairCost is
	// that for each byte of capacity, so a node whose nextCost is below it has less than its share.
	meanLoad int
	fairCost float64
	// lacksReplicas is set once a partition has been found with fewer than wanted.
	lacksReplicas bool
	// budget bounds the work of one plan, counted in nodes examined, so that a large cluster does not stall the leader.
	// Work that is left over waits for the next plan.
	budget int
}

func newPlanner(d *clustermap.Draft) *planner {
	pl := &planner{Draft: d, nodes: map[clustermap.NodeID]*node{}, budget: 1 << 22}
	var capacity float64
	for _, member := range d.Members {
		n := &node{Member: member, zone: unique.Make(member.Zone), host: unique.Make(member.Host)}
		pl.nodes[n.ID] = n
		if n.Eligible() {
			pl.eligible = append(pl.eligible, n)
			capacity += float64(n.Capacity)
		}
	}
	pl.sites = sitesOf(pl.eligible)
	pl.wanted = min(d.Replicas, len(pl.eligible))
	total := pl.wanted * len(d.Partitions)
	pl.meanLoad, pl.fairCost = max(total/max(len(pl.eligible), 1), 1), float64(total)/capacity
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
	pl.countPeers()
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
			recount(chosen, nil, n)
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
	if d.Changed() {
		pl.countPeers() // A cancelled move has not updated the counts.
	}
	pl.returnToFallbacks()
	// These could use up the room that a missing replica needs.
	if !pl.lacksReplicas {
		pl.shedPeers()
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
		recount(pl.remaining(p, outgoing.ID), outgoing, nil)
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
	if now := overlap(from, others); pl.sites.anyBelow(now, others) {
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
	if from != nil {
		p.Outgoing = from.ID
	}
	recount(pl.remaining(p, p.Outgoing), from, to)
}

// recount updates the nodes' loads and peers for a replica that goes from one node to another. Either may be nil. others
// are the replicas that stay.
func recount(others []*node, from, to *node) {
	if from != nil {
		from.load--
	}
	if from != nil && from.Eligible() {
		from.addShared(others, -1)
	}
	if to != nil {
		to.load++
		to.addShared(others, 1)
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

// sites is a few nodes that stand for many, as far as zones and hosts go. It rules a move out without a search of all nodes. A
// search for each partition would stall the leader of a large cluster that has too few zones, or zones of unequal size.
type sites []*node

// sitesOf picks nodes on different hosts from each zone. It needs only one more than a partition has replicas, since one of those
// then shares a host with no replica.
func sitesOf(nodes []*node) (picked sites) {
	hostsByZone := map[unique.Handle[string]][]unique.Handle[string]{}
	for _, n := range nodes {
		hosts := hostsByZone[n.zone]
		if !n.Excluded && len(hosts) <= clustermap.MaxReplicas && !slices.Contains(hosts, n.host) {
			hostsByZone[n.zone] = append(hosts, n.host)
			picked = append(picked, n)
		}
	}
	return picked
}

// anyBelow reports whether one of the nodes has less than the given overlap with others.
func (s sites) anyBelow(limit int, others []*node) bool {
	return limit > 0 && slices.ContainsFunc(s, func(n *node) bool { return overlap(n, others) < limit })
}

// bestFor returns the best of all nodes to join others as a replica of a partition, or nil.
func (pl *planner) bestFor(number int, others []*node, replaced *node) *node {
	return pl.bestAmong(pl.eligible, number, others, replaced, excessive)
}

// bestAmong returns the candidate that is best to join others as a replica of a partition, or nil. It never returns the node
// replaced, one that is excluded, or one whose pairing is above worst.
func (pl *planner) bestAmong(candidates []*node, number int, others []*node, replaced *node, worst pairing) (best *node) {
	pl.budget -= len(candidates)
	var bestFit fit
	// Ties are broken differently for each partition, so that a node's peers are scattered.
	first := int(uint32(number*(len(others)+1)) * 0x9e3779b1 >> 8)
	for i := range candidates {
		n := candidates[(first+i)%len(candidates)]
		f := fit{cost: n.nextCost(n.load)}
		f.hasShare = f.cost >= pl.fairCost
		// The rest of the fit takes longer to find, and can only make it worse.
		cannotWin := best != nil && !f.isBetter(bestFit)
		if cannotWin || n == replaced || n.Excluded || slices.Contains(others, n) {
			continue
		}
		f.overlap, f.pairing = overlap(n, others), pl.pairingOf(n, others, replaced)
		if f.pairing <= worst && (best == nil || f.isBetter(bestFit)) {
			best, bestFit = n, f
		}
	}
	return best
}

// fit is how well a node would serve as a new replica of a partition.
type fit struct {
	overlap int
	pairing pairing
	// hasShare is whether the node has its share of replicas already, and cost is its nextCost.
	hasShare bool
	cost     float64
}

// isBetter follows the order of the goals. New peers within the limit are worth it for a node that lacks its share.
func (f fit) isBetter(other fit) bool {
	switch {
	case f.overlap != other.overlap:
		return f.overlap < other.overlap
	case (f.pairing == excessive) != (other.pairing == excessive):
		return other.pairing == excessive
	case f.hasShare != other.hasShare:
		return other.hasShare
	case f.pairing != other.pairing:
		return f.pairing < other.pairing
	default:
		return f.cost < other.cost
	}
}

// fewestPrimaries returns the node that has the fewest primaries for its capacity. nodes must not be empty.
func fewestPrimaries(nodes []*node) *node {
	return slices.MinFunc(nodes, func(a, b *node) int { return cmp.Compare(a.nextCost(a.primaries), b.nextCost(b.primaries)) })
}
