package load

import (
	"math"
	"math/rand/v2"
)

// zipfExponent is the exponent that the YCSB benchmark uses. math/rand's Zipf cannot serve, since it needs one above 1.
const zipfExponent = 0.99

// draw returns the number of a random key. With zipf, the r-th most popular key has a weight of about
// 1/r^zipfExponent. Otherwise all are equally likely.
func (s *Set) draw(zipf bool) int {
	if !zipf {
		return rand.IntN(s.count)
	}
	// Inverse transform sampling on the integral of the weights needs no table, which would crowd the CPU's caches.
	const power = 1 - zipfExponent
	low, high := math.Pow(0.5, power), math.Pow(float64(s.count)+0.5, power)
	rank := int(math.Pow(low+rand.Float64()*(high-low), 1/power) + 0.5)
	// Multiplying by a prime keeps the popular keys from being neighbours in memory.
	return rank * 2_147_483_647 % s.count
}

// drawMany replaces the call's keys with count random ones. They are slices of one string, to save allocations.
func (s *Set) drawMany(call *Call, count int, zipf bool) {
	call.Numbers, call.Keys = call.Numbers[:0], call.Keys[:0]
	text := make([]byte, 0, count*s.keySize())
	for range count {
		number := s.draw(zipf)
		call.Numbers = append(call.Numbers, number)
		text = s.appendKey(text, number)
	}
	for all := string(text); all != ""; all = all[s.keySize():] {
		call.Keys = append(call.Keys, all[:s.keySize()])
	}
}
