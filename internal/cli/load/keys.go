package load

import (
	"math"
	"math/rand/v2"
)

// zipfExponent is YCSB's.
const zipfExponent = 0.99

// draw returns a key's number. With zipf, that of rank r comes with a weight of about 1/r^zipfExponent.
func (s *Set) draw(zipf bool) int {
	if !zipf {
		return rand.IntN(s.count)
	}
	// This inverts the weights' integral, which leaves no table to crowd the CPU's caches.
	const power = 1 - zipfExponent
	low, high := math.Pow(0.5, power), math.Pow(float64(s.count)+0.5, power)
	rank := int(math.Pow(low+rand.Float64()*(high-low), 1/power) + 0.5)
	// A prime keeps the popular keys from being neighbours in memory.
	return rank * 2_147_483_647 % s.count
}

// drawMany sets the call's keys, with one allocation for all.
func (s *Set) drawMany(call *Call, count int, zipf bool) {
	call.Numbers, call.Keys = call.Numbers[:0], call.Keys[:0]
	text := make([]byte, 0, count*s.keySize())
	for range count {
		number := s.draw(zipf)
		call.Numbers, text = append(call.Numbers, number), s.appendKey(text, number)
	}
	for all := string(text); all != ""; all = all[s.keySize():] {
		call.Keys = append(call.Keys, all[:s.keySize()])
	}
}
