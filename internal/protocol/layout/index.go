package layout

import (
	"encoding/binary"
	"math/bits"

	"github.com/zeebo/xxh3"
)

// Sizes of the index.
const (
	SlotsPerBucket    = 7
	BucketSize        = 128
	BucketsPerSegment = 128
	SegmentSize       = BucketSize * BucketsPerSegment
	// VersionSize is how much of a slot, from its start, is its version.
	VersionSize = 8

	slotSize = 16
	// maxDepth keeps a segment's bits of the hash apart from the home's and the tag's.
	maxDepth = 32
)

var le = binary.LittleEndian

// Geometry is what both sides need to find and check a node's bytes.
type Geometry struct {
	Size        uint64
	Seed        uint64
	Incarnation uint64
}

// Hash places a key in the index.
type Hash uint64

// Hash returns the hash of key.
func (g Geometry) Hash(key string) Hash { return Hash(xxh3.HashStringSeed(key, g.Seed)) }

// HashBytes is [Geometry.Hash] for a key in a record.
func (g Geometry) HashBytes(key []byte) Hash { return Hash(xxh3.HashSeed(key, g.Seed)) }

// Segment returns the key's segment in an index of so many.
func (h Hash) Segment(segments uint64) uint64 {
	depth := uint8(bits.Len64(segments))
	if s := h.SegmentAt(depth); s < segments {
		return s
	}
	return h.SegmentAt(depth - 1)
}

// SegmentAt returns the key's segment among those of one depth.
func (h Hash) SegmentAt(depth uint8) uint64 { return uint64(h) & (1<<depth - 1) }

// Bucket returns the bucket that lies so many probes after the key's home.
func (h Hash) Bucket(probe int) int { return (int(h>>maxDepth&0xffff) + probe) % BucketsPerSegment }

// Tag returns the bits of the hash that a slot keeps.
func (h Hash) Tag() uint16 { return uint16(h >> 48) }

// SegmentsAtLeast returns how many segments exist, at least, once this one has this depth.
func SegmentsAtLeast(segment uint64, depth uint8) uint64 {
	if depth == 0 {
		return 1
	}
	return Hash(segment).SegmentAt(depth-1) + 1<<(depth-1) + 1
}

// MaxSegments returns how many segments the space could hold.
func (g Geometry) MaxSegments() uint64 { return g.Size / SegmentSize }

// BucketAddr returns where a bucket lies.
func (g Geometry) BucketAddr(segment uint64, bucket int) uint64 {
	return g.Size - (segment+1)*SegmentSize + uint64(bucket)*BucketSize
}

// SlotAddr returns where a slot of the bucket at bucketAddr lies.
func SlotAddr(bucketAddr uint64, slot int) uint64 { return bucketAddr + uint64(slot+1)*slotSize }

// Slot points at a record.
type Slot struct {
	Version uint64
	Record  uint64
	// Sealed is at least the length of the record's sealed part.
	Sealed int
	Tag    uint16
}

// Bucket is the bytes of one bucket.
type Bucket [BucketSize]byte

// Depth returns how many bits of the hash the bucket's segment stands for. It
// rises with a split and falls with a merge, so it tells the buckets that either
// has rewritten from those that it has not reached yet.
func (b *Bucket) Depth() uint8 { return b[8] }

// SetDepth sets what [Bucket.Depth] returns.
func (b *Bucket) SetDepth(depth uint8) { b[8] = depth }

// Marks say why a key may be missing from the index. They are in its home.
type Marks uint8

// The marks.
const (
	// Unindexed is for a key that found no slot, and Cold for one that is only on the disk.
	Unindexed Marks = 1 << iota
	Cold
	// Counted is the node's own: the Cold of a census that is under way.
	Counted
)

// Marks returns what [Bucket.SetMarks] set.
func (b *Bucket) Marks() Marks { return Marks(b[9]) }

// SetMarks sets all marks.
func (b *Bucket) SetMarks(m Marks) { b[9] = byte(m) }

// Complete reports whether every key whose home this is has a slot.
func (b *Bucket) Complete() bool { return b.Marks()&(Unindexed|Cold) == 0 }

// Departures changes before a key of this home loses its slot but not its value,
// and when the segment merges. It may wrap around.
func (b *Bucket) Departures() uint32 { return le.Uint32(b[12:]) }

// SetDepartures sets what [Bucket.Departures] returns.
func (b *Bucket) SetDepartures(n uint32) { le.PutUint32(b[12:], n) }

// AddDeparture changes what [Bucket.Departures] returns.
func (b *Bucket) AddDeparture() { b.SetDepartures(b.Departures() + 1) }

// Passed reports whether any key went past the bucket, so that a search must go on.
func (b *Bucket) Passed() bool { return le.Uint16(b[10:]) != 0 }

// AddPassed counts keys that went past the bucket.
func (b *Bucket) AddPassed(n int) { le.PutUint16(b[10:], le.Uint16(b[10:])+uint16(n)) }

// Slot returns slot i.
func (b *Bucket) Slot(i int) Slot {
	at := b[SlotAddr(0, i):]
	w := le.Uint64(at[VersionSize:])
	return Slot{Version: le.Uint64(at), Record: w & (1<<40 - 1) * 16, Sealed: int(w>>40&0xff) * 32, Tag: uint16(w >> 48)}
}

// SetSlot sets slot i.
func (b *Bucket) SetSlot(i int, s Slot) {
	at := b[SlotAddr(0, i):]
	le.PutUint64(at, s.Version)
	le.PutUint64(at[VersionSize:], s.Record/16|uint64(s.Sealed+31)/32<<40|uint64(s.Tag)<<48)
}

// Match returns the first slot in use, from slot from on, that has this tag, or -1.
func (b *Bucket) Match(tag uint16, from int) int {
	for i := from; i < SlotsPerBucket; i++ {
		if at := b[SlotAddr(0, i):]; le.Uint16(at[14:]) == tag && le.Uint64(at) != 0 {
			return i
		}
	}
	return -1
}

// Vacant returns an empty slot, or -1.
func (b *Bucket) Vacant() int {
	for i := range SlotsPerBucket {
		if SlotVersion(b[SlotAddr(0, i):]) == 0 {
			return i
		}
	}
	return -1
}

// SlotVersion reads the first [VersionSize] bytes of a slot.
func SlotVersion(b []byte) uint64 { return le.Uint64(b) }

// checksum is even, so it is never a record's seal. It is never 0 either, so zeroed memory is not valid.
func (g Geometry) checksum(b *Bucket, addr uint64) uint64 {
	return xxh3.HashSeed(b[8:], g.Seed+addr)&^1 | 2
}

// Sign makes a changed bucket valid at addr.
func (g Geometry) Sign(b *Bucket, addr uint64) { le.PutUint64(b[:], g.checksum(b, addr)) }

// Valid reports whether b is a state that the bucket at addr has been in.
func (g Geometry) Valid(b *Bucket, addr uint64) bool {
	return le.Uint64(b[:]) == g.checksum(b, addr) && b.Depth() <= maxDepth
}
