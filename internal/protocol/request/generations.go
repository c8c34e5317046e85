package request

import (
	"encoding/binary"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// generationStep keeps two generations from differing only in their lowest bits. Package tensorstore recognizes a
// client that is too old by the way in which it changes those bits.
const generationStep = 32

// Generations makes the generations of one incarnation of a node. It is safe for concurrent use.
type Generations struct {
	Incarnation uint64
	last        atomic.Uint64
}

// Next returns a generation that no node has made before: the incarnation, and then a number that only rises. That
// number is now, in nanoseconds since 1970, unless the clock has stood still or gone back. So each value carries the
// time of its write, at no cost in space.
func (s *Generations) Next(now time.Time) (g kvstore.Generation) {
	binary.BigEndian.PutUint64(g[:], s.Incarnation)
	for {
		last := s.last.Load()
		next := max(last+generationStep, uint64(max(now.UnixNano(), 0)))
		if s.last.CompareAndSwap(last, next) {
			binary.BigEndian.PutUint64(g[8:], next)
			return g
		}
	}
}
