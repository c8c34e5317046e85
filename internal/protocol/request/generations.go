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

// unreplicatedBit is the highest bit of a generation's number, which no time of day sets.
const unreplicatedBit = 0x80

// AsUnreplicated returns the generation of a value that only its primary keeps, given one from [Generations.Next]. A generation
// goes wherever its value does, so the mark needs no field in memory, on the disk or on the wire.
func AsUnreplicated(g kvstore.Generation) kvstore.Generation {
	g[8] |= unreplicatedBit
	return g
}

// IsUnreplicated reports whether a generation is a result of [AsUnreplicated].
func IsUnreplicated(g kvstore.Generation) bool { return g[8]&unreplicatedBit != 0 }
