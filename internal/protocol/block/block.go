// Package block defines the keys of a KV cache, and the order in which they are evicted. It has no locks and no I/O.
//
// A block is the attention state of some tokens of a prompt. It is of use only if all earlier blocks of that prompt are there
// too, so a block must outlive those that follow it. Nodes know nothing of prompts. Instead each block has a [Priority], and a
// client that uses a prompt raises the priorities of all its blocks together. So a block's priority is always at least as late and as
// high in class as that of any block after it, and a node need only evict in the order of the priorities.
//
// A block's key is its namespace, which ends with a slash, and its hash in hexadecimal. Its meta has a marker and its first
// priority. docs/format.md describes those bytes, which are stored and so never change.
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
var lifetimes = [Classes]float64{Last: 0.1, Stored: 1, Reused: 1.1}

// Priority is a block's place in the order of eviction.
type Priority struct {
	// UsedAt is when the last call that used the block began, in nanoseconds since 1970. It is 0 if that is not known.
	UsedAt int64
	// Depth is the number of blocks before it in its prompt.
	Depth uint32
	Class Class
}

// Compare orders priorities by use, whatever their classes. It is negative if p was used earlier, or lies deeper in the same call.
func (p Priority) Compare(other Priority) int {
	return cmp.Or(cmp.Compare(p.UsedAt, other.UsedAt), cmp.Compare(other.Depth, p.Depth))
}

// Raised returns the priority after one more use. Uses may be reported in any order.
func (p Priority) Raised(use Priority) Priority {
	class := max(p.Class, use.Class)
	if p.Compare(use) < 0 {
		p = use
	}
	p.Class = class
	return p
}

// GoesBefore reports whether p is to be evicted before other. That is so if it has been idle for more of its class's lifetime.
func (p Priority) GoesBefore(other Priority, now time.Time) bool {
	idle := func(p Priority) float64 { return float64(max(now.UnixNano()-p.UsedAt, 0)) / lifetimes[p.Class] }
	return cmp.Or(cmp.Compare(idle(other), idle(p)), p.Compare(other)) < 0
}

// Horizon sums up some evictions, by the priorities of all blocks that may have followed the victims in a prompt. For each class it
// has the latest of those priorities. The zero Horizon covers none.
type Horizon struct {
	Bounds [Classes]Priority
	// Classes is how many classes, from the lowest, have a bound.
	Classes Class
}

// Add extends the horizon for one more victim. A block that follows the victim has no higher class, and no later use.
func (h *Horizon) Add(victim Priority) {
	for class := range victim.Class + 1 {
		if class >= h.Classes || h.Bounds[class].Compare(victim) < 0 {
			h.Bounds[class] = Priority{UsedAt: victim.UsedAt, Depth: victim.Depth, Class: class}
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

// Covers reports whether a block of that priority may have followed one of the victims.
func (h *Horizon) Covers(p Priority) bool {
	return p.Class < h.Classes && p.Compare(h.Bounds[p.Class]) < 0
}

// Namespace returns the start of a block's key that all blocks of its cache share.
func Namespace(key string) string { return key[:strings.LastIndexByte(key, '/')+1] }

// ID stands for a block's key within its namespace. Two keys with the same ID only upset each other's priorities.
type ID uint64

// IDOf returns the ID of a block's key.
func IDOf(key string) ID { return ID(xxh3.HashString(key)) }

// marker begins a block's meta. It is not valid UTF-8, so no text is taken for it.
const marker = "\xff\x00rdkv1\xfe"

// MetaSize is the length of a block's meta.
const MetaSize = len(marker) + 8 + 4 + 1

// AppendMeta appends the meta of a block that is stored with a priority.
func AppendMeta(meta []byte, p Priority) []byte {
	meta = append(meta, marker...)
	meta = binary.LittleEndian.AppendUint64(meta, uint64(p.UsedAt))
	meta = binary.LittleEndian.AppendUint32(meta, p.Depth)
	return append(meta, byte(p.Class))
}

// ParseMeta returns the priority with which a value was stored, and whether the value is a block at all.
func ParseMeta(meta []byte) (p Priority, isBlock bool) {
	if len(meta) != MetaSize || string(meta[:len(marker)]) != marker {
		return p, false
	}
	fields := meta[len(marker):]
	p.UsedAt = max(int64(binary.LittleEndian.Uint64(fields)), 0)
	p.Depth = binary.LittleEndian.Uint32(fields[8:])
	p.Class = min(Class(fields[12]), Reused)
	return p, true
}
