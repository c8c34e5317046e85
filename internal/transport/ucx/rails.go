package ucx

import "math/bits"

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

// pairNICs returns a session's rails. Every NIC of both ends gets one. NICs with the same index are paired, because in a
// rail-optimized network those share a switch.
func pairNICs(clientNICs, nodeNICs int) (pairs []pair) {
	for i := range max(clientNICs, nodeNICs) {
		pairs = append(pairs, pair{i % clientNICs, i % nodeNICs})
	}
	return pairs
}
