package placement

import (
	"cmp"
	"maps"
	"slices"
)

// Two nodes are peers if they share a partition. Placement gives each node only a few, as in "Copysets" by Cidon et al.
// A node then needs few connections however large the cluster is. And nodes that fail together seldom have all replicas
// of a partition between them.
//
// The numbers below are for each backup that a partition has, and for a node with no more than the mean load. A fuller
// node may have more peers in proportion, such as a large one or the only one of its zone.
const (
	// A node gets minPeers without further need. After its death, that many nodes share the repair.
	minPeers = 6
	// To even the load, it may get up to maxNewPeers.
	maxNewPeers = 12
	// A missing replica or a better spread may give it any number. If that is above maxPeers, it sheds some. The gap to
	// maxNewPeers keeps shedding and balancing from undoing each other.
	maxPeers = 16
)

// pairing says what a new replica would do to the numbers of peers. The lower values are preferred.
type pairing uint8

const (
	// free makes no new peers, other than for a node that has fewer than minPeers.
	free pairing = iota
	// costly makes new peers, up to maxNewPeers.
	costly
	// excessive gives some node more than that.
	excessive
)

// peerLimit scales one of the numbers above for a node.
func (pl *planner) peerLimit(n *node, perBackup int) int {
	return perBackup * (pl.wanted - 1) * max(n.load, pl.meanLoad) / pl.meanLoad
}

// countPeers fills in each node's peers, as they will be once the moves that are under way have finished.
func (pl *planner) countPeers() {
	for _, n := range pl.eligible {
		n.peers = map[*node]int{}
	}
	for number := range pl.Partitions {
		p := &pl.Partitions[number]
		future := pl.remaining(p, p.Outgoing)
		if learner := pl.nodes[p.Learner]; learner != nil && learner.Eligible() {
			future = append(future, learner)
		}
		for i, n := range future {
			n.addShared(future[:i], 1)
		}
	}
}

// addShared changes the number of partitions that an eligible node shares with each of the others.
func (n *node) addShared(others []*node, change int) {
	for _, other := range others {
		n.peers[other] += change
		other.peers[n] += change
		if n.peers[other] == 0 {
			delete(n.peers, other)
			delete(other.peers, n)
		}
	}
}

// pairingOf classifies making n a replica beside others, in place of the node replaced, which may be nil.
func (pl *planner) pairingOf(n *node, others []*node, replaced *node) (worst pairing) {
	own, few := len(n.peers), minPeers*(pl.wanted-1)
	for _, other := range others {
		if n.peers[other] > 0 {
			continue
		}
		theirs := other.peersWithout(replaced)
		if own >= pl.peerLimit(n, maxNewPeers) || theirs >= pl.peerLimit(other, maxNewPeers) {
			return excessive
		}
		if own >= few && theirs >= few {
			worst = costly
		}
		own++
	}
	return worst
}

// peersWithout returns how many peers a node has once one of the partitions that it shares with replaced has left that node.
func (n *node) peersWithout(replaced *node) int {
	if n.peers[replaced] == 1 {
		return len(n.peers) - 1
	}
	return len(n.peers)
}

// shortlist narrows many candidates down to those whose pairing can be good enough. Most searches of a large cluster find none,
// and would stall the leader if each looked at all.
type shortlist struct {
	pl    *planner
	worst pairing
	all   []*node
	has   map[*node]bool
	// lonely has those with fewer than minPeers.
	lonely []*node
}

func (pl *planner) newShortlist(candidates []*node, worst pairing) shortlist {
	list := shortlist{pl: pl, worst: worst, all: candidates, has: make(map[*node]bool, len(candidates))}
	for _, n := range candidates {
		list.has[n] = true
		if len(n.peers) < minPeers*(pl.wanted-1) {
			list.lonely = append(list.lonely, n)
		}
	}
	return list
}

// beside returns the candidates that may be able to join others in place of replaced.
func (list shortlist) beside(others []*node, replaced *node) (candidates []*node) {
	if len(others) == 0 || list.worst == excessive {
		return list.all
	}
	busiest := slices.MaxFunc(others, func(a, b *node) int { return cmp.Compare(len(a.peers), len(b.peers)) })
	count := busiest.peersWithout(replaced)
	isFull := count >= list.pl.peerLimit(busiest, maxNewPeers)
	if !isFull && (list.worst == costly || count < minPeers*(list.pl.wanted-1)) {
		return list.all
	}
	for peer := range busiest.peers {
		if list.has[peer] {
			candidates = append(candidates, peer)
		}
	}
	slices.SortFunc(candidates, func(a, b *node) int { return cmp.Compare(a.ID, b.ID) })
	if !isFull {
		candidates = append(candidates, list.lonely...)
	}
	return candidates
}

// peersByShare returns a node's peers, those that share the fewest partitions with it first.
func (n *node) peersByShare() []*node {
	return slices.SortedFunc(maps.Keys(n.peers), func(a, b *node) int {
		return cmp.Or(cmp.Compare(n.peers[a], n.peers[b]), cmp.Compare(a.ID, b.ID))
	})
}

// settledWith returns the partitions that two peers share. It returns nil if any of them is moving.
func (pl *planner) settledWith(n, peer *node) (numbers []int) {
	pl.budget -= len(n.settled)
	for _, number := range n.settled {
		if p := &pl.Partitions[number]; p.Has(peer.ID) && !p.Moving() {
			numbers = append(numbers, number)
		}
	}
	if len(numbers) < n.peers[peer] {
		return nil
	}
	return numbers
}

// trial is a set of moves that is of use only as a whole. The planner's counts include them until the trial ends.
type trial struct {
	pl    *planner
	moves []plannedMove
}

type plannedMove struct {
	number   int
	others   []*node
	from, to *node
}

func (t *trial) add(m plannedMove) {
	t.moves = append(t.moves, m)
	recount(m.others, m.from, m.to)
}

// end starts all the moves, or none.
func (t *trial) end(start bool) {
	for _, m := range slices.Backward(t.moves) {
		recount(m.others, m.to, m.from)
	}
	if !start {
		return
	}
	for _, m := range t.moves {
		t.pl.move(m.number, m.from, m.to)
	}
}

// shedPeers starts the moves that bring nodes with more than maxPeers back to that.
func (pl *planner) shedPeers() {
	for _, n := range pl.eligible {
		if len(n.peers) <= pl.peerLimit(n, maxPeers) {
			continue
		}
		for _, peer := range n.peersByShare() {
			if len(n.peers) > pl.peerLimit(n, maxPeers) && pl.budget > 0 {
				pl.separate(n, peer)
			}
		}
	}
}

// separate moves the replicas of peer out of all partitions that it shares with n, if each has a place to go to.
func (pl *planner) separate(n, peer *node) {
	t := trial{pl: pl}
	for _, number := range pl.settledWith(n, peer) {
		others := pl.remaining(&pl.Partitions[number], peer.ID)
		to := pl.bestAmong(pl.eligible, number, others, peer, costly)
		// A move that starves peer would be undone by feedStarved, unless it feeds another starved node.
		starves := to != nil && pl.isStarved(peer, peer.load-1) && !pl.isStarved(to, to.load)
		if to == nil || starves || overlap(to, others) > overlap(peer, others) {
			t.end(false)
			return
		}
		t.add(plannedMove{number, others, peer, to})
	}
	t.end(true)
}

// replacePeer lets the node to take the place of from in all partitions that from shares with some peer. That peer then has
// no more peers than before, so this can fill a new node even if all others have as many as they may. replacePeer reports
// whether it found such a peer for which the moves even the load.
func (pl *planner) replacePeer(from, to *node) bool {
	for _, peer := range from.peersByShare() {
		half := float64(from.peers[peer]) / 2
		if (float64(from.load)-half)/float64(from.Capacity) <= (float64(to.load)+half)/float64(to.Capacity) {
			return false
		}
		if moved := pl.moveAll(pl.settledWith(from, peer), from, to); moved {
			return true
		}
	}
	return false
}

// moveAll moves the replicas of some partitions from one node to another, unless that would make a spread worse or add
// peers past maxNewPeers. It reports whether it did.
func (pl *planner) moveAll(numbers []int, from, to *node) (moved bool) {
	t := trial{pl: pl}
	allowed := map[*node]int{}
	moved = len(numbers) > 0
	for _, number := range numbers {
		others := pl.remaining(&pl.Partitions[number], from.ID)
		if slices.Contains(others, to) || overlap(to, others) > overlap(from, others) {
			moved = false
			break
		}
		for _, n := range append(slices.Clip(others), to) {
			allowed[n] = cmp.Or(allowed[n], max(len(n.peers), pl.peerLimit(n, maxNewPeers)))
		}
		t.add(plannedMove{number, others, from, to})
	}
	for n, limit := range allowed {
		moved = moved && len(n.peers) <= limit
	}
	t.end(moved)
	return moved
}
