// Package block defines the keys of a KV cache, and the order in which they are evicted. It has no locks and no I/O.
//
// A block is the attention state of some tokens of a prompt. It is of use only if all earlier blocks of that prompt are there
// too, so a block must outlive those that follow it. Nodes know nothing of prompts. Instead each block has a [Rank], and a
// client that uses a prompt raises the ranks of all its blocks together. So a block's rank is always at least as late and as
// high in class as that of any block after it, and a node need only evict in the order of the ranks.
//
// A block's key is its namespace, which ends with a slash, and its hash in hexadecimal. Its meta has a marker and its first
// rank. docs/format.md describes those bytes, which are stored and so never change.
package block

import (
	"cmp"
	"encoding/binary"
	"strings"
	"time"

	"github.com/zeebo/xxh3"
)

// Class says how likely a block is to be used again. A block's class never falls.
type Class uint8

// The classes, from the least likely.
const (
	// Last is a block that ends a prompt, and that no other prompt has continued. Prompts differ most at their ends.
	Last Class = iota
	// Stored is any other block that has only been stored.
	Stored
	// Reused is a block that a later call has found.
	Reused
	// Classes is the number of classes.
	Classes
)

// lifetimes says for how long an unused block of each class stays, in proportion. They must not fall with the class.
var lifetimes = [Classes]float64{Last: 0.25, Stored: 1, Reused: 1.5}

// Rank is a block's place in the order of eviction.
type Rank struct {
	// UsedAt is when the last call that used the block began, in nanoseconds since 1970. It is 0 if that is not known.
	UsedAt int64
	// Depth is the number of blocks before it in its prompt.
	Depth uint32
	Class Class
}

// Compare orders ranks by use, whatever their classes. It is negative if r was used earlier, or lies deeper in the same call.
func (r Rank) Compare(other Rank) int {
	return cmp.Or(cmp.Compare(r.UsedAt, other.UsedAt), cmp.Compare(other.Depth, r.Depth))
}

// Raised returns the rank after one more use. Uses may be reported in any order.
func (r Rank) Raised(use Rank) Rank {
	class := max(r.Class, use.Class)
	if r.Compare(use) < 0 {
		r = use
	}
	r.Class = class
	return r
}

// GoesBefore reports whether r is to be evicted before other. That is so if it has been idle for more of its class's lifetime.
func (r Rank) GoesBefore(other Rank, now time.Time) bool {
	idle := func(r Rank) float64 { return float64(max(now.UnixNano()-r.UsedAt, 0)) / lifetimes[r.Class] }
	return cmp.Or(cmp.Compare(idle(other), idle(r)), r.Compare(other)) < 0
}

// Horizon sums up some evictions, by the ranks of all blocks that may have followed the victims in a prompt. For each class it
// has the latest of those ranks. The zero Horizon covers none.
type Horizon struct {
	Bounds [Classes]Rank
	// Classes is how many classes, from the lowest, have a bound.
	Classes Class
}

// Add extends the horizon for one more victim. A block that follows the victim has no higher class, and no later use.
func (h *Horizon) Add(victim Rank) {
	for class := range victim.Class + 1 {
		if class >= h.Classes || h.Bounds[class].Compare(victim) < 0 {
			h.Bounds[class] = Rank{UsedAt: victim.UsedAt, Depth: victim.Depth, Class: class}
		}
	}
	h.Classes = max(h.Classes, victim.Class+1)
}

// Merge extends the horizon by another.
func (h *Horizon) Merge(other Horizon) {
	for _, bound := range other.Bounds[:other.Classes] {
		h.Add(bound)
	}
}

// Covers reports whether a block of that rank may have followed one of the victims.
func (h *Horizon) Covers(r Rank) bool { return r.Class < h.Classes && r.Compare(h.Bounds[r.Class]) < 0 }

// Namespace returns the start of a block's key that all blocks of its cache share.
func Namespace(key string) string { return key[:strings.LastIndexByte(key, '/')+1] }

// ID stands for a block's key within its namespace. Two keys with the same ID only upset each other's ranks.
type ID uint64

// IDOf returns the ID of a block's key.
func IDOf(key string) ID { return ID(xxh3.HashString(key)) }

// marker begins a block's meta. It is not valid UTF-8, so no text is taken for it.
const marker = "\xff\x00rdkv1\xfe"

// MetaSize is the length of a block's meta.
const MetaSize = len(marker) + 8 + 4 + 1

// AppendMeta appends the meta of a block that is stored with a rank.
func AppendMeta(meta []byte, r Rank) []byte {
	meta = append(meta, marker...)
	meta = binary.LittleEndian.AppendUint64(meta, uint64(r.UsedAt))
	meta = binary.LittleEndian.AppendUint32(meta, r.Depth)
	return append(meta, byte(r.Class))
}

// ParseMeta returns the rank with which a value was stored, and whether the value is a block at all.
func ParseMeta(meta []byte) (r Rank, isBlock bool) {
	if len(meta) != MetaSize || string(meta[:len(marker)]) != marker {
		return r, false
	}
	fields := meta[len(marker):]
	r.UsedAt = max(int64(binary.LittleEndian.Uint64(fields)), 0)
	r.Depth = binary.LittleEndian.Uint32(fields[8:])
	r.Class = min(Class(fields[12]), Reused)
	return r, true
}
