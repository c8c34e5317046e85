package ucx

import (
	"math/bits"
	"slices"
)

// maxRails bounds the NICs that a client or a node uses, and so the rails of a session.
const maxRails = 32

// railSet has a bit for each of some of a session's rails.
type railSet uint32

func only(rail int) railSet      { return 1 << rail }
func firstRails(n int) railSet   { return railSet(uint64(1)<<n - 1) }
func (s railSet) has(i int) bool { return s&only(i) != 0 }
func (s railSet) count() int     { return bits.OnesCount32(uint32(s)) }

// inTurn returns one of the rails, so that successive turns go round them all. The set must not be empty.
func (s railSet) inTurn(turn int) int {
	for range turn % s.count() {
		s &= s - 1
	}
	return bits.TrailingZeros32(uint32(s))
}

// after returns the next of the rails after this one, going round. The set must not be empty.
func (s railSet) after(rail int) int { return s.inTurn((s & firstRails(rail+1)).count()) }

// least returns those of the rails that have the lowest cost.
func (s railSet) least(costs []int) (best railSet) {
	var lowest int
	for i, cost := range costs {
		switch {
		case !s.has(i):
		case best == 0 || cost < lowest:
			best, lowest = only(i), cost
		case cost == lowest:
			best |= only(i)
		}
	}
	return best
}

// pair is a rail's two ends, as indexes into the client's NICs and the node's.
type pair struct{ client, node int }

// pairNICs returns a session's rails, given the names of each end's NICs. Every NIC gets one.
//
// In a rail-optimized network only the NICs at the same place in their hosts share a switch. So NICs with the same name are
// paired, which holds even if one host lacks a port. The others are paired in order.
func pairNICs(client, node []string) (pairs []pair) {
	var spareClients, spareNodes []int
	isPaired := make([]bool, len(node))
	for i, name := range client {
		if j := slices.Index(node, name); j >= 0 && !isPaired[j] {
			pairs, isPaired[j] = append(pairs, pair{i, j}), true
		} else {
			spareClients = append(spareClients, i)
		}
	}
	for j := range node {
		if !isPaired[j] {
			spareNodes = append(spareNodes, j)
		}
	}
	// An end that has no spare NIC left uses its NICs again, in turn.
	pick := func(spare []int, all, i int) int {
		if i < len(spare) {
			return spare[i]
		}
		return (i - len(spare)) % all
	}
	for i := range max(len(spareClients), len(spareNodes)) {
		pairs = append(pairs, pair{pick(spareClients, len(client), i), pick(spareNodes, len(node), i)})
	}
	return pairs
}
