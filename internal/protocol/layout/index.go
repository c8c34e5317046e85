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
	// VersionSize is the length of the version at the start of a slot.
	VersionSize = 8

	slotSize = 16
	// maxDepth is the number of low bits of a hash that may select a segment. The bits above select the home and the
	// tag.
	maxDepth = 32
)

var le = binary.LittleEndian

// Geometry is what both sides need to locate and validate the bytes in a node's memory.
type Geometry struct {
	// Size is the length of the node's memory.
	Size uint64
	// Seed keys every hash and checksum. The node gives it only to clients that may access all of its memory.
	Seed uint64
	// Incarnation identifies this start of the node.
	Incarnation uint64
}

// Hash is a key's hash, which places the key in the index.
type Hash uint64

// Hash returns the hash of key.
func (g Geometry) Hash(key string) Hash { return Hash(xxh3.HashStringSeed(key, g.Seed)) }

// HashBytes is [Geometry.Hash] for a key in a record.
func (g Geometry) HashBytes(key []byte) Hash { return Hash(xxh3.HashSeed(key, g.Seed)) }

// Segment returns the key's segment in an index that has this number of segments. As in any linear hash table, it uses
// one bit fewer if the segment that the full depth selects does not exist yet.
func (h Hash) Segment(segments uint64) uint64 {
	depth := uint8(bits.Len64(segments))
	if s := h.SegmentAt(depth); s < segments {
		return s
	}
	return h.SegmentAt(depth - 1)
}

// SegmentAt returns the segment that the lowest depth bits of the hash select.
func (h Hash) SegmentAt(depth uint8) uint64 { return uint64(h) & (1<<depth - 1) }

// Bucket returns the number of the bucket that a search visits at this probe. Probe 0 is the key's home, and later
// probes wrap around within the segment.
func (h Hash) Bucket(probe int) int { return (int(h>>maxDepth&0xffff) + probe) % BucketsPerSegment }

// Tag returns the bits of the hash that a slot stores, so that a search need not read the records of most other keys.
func (h Hash) Tag() uint16 { return uint16(h >> 48) }

// SegmentsAtLeast returns the fewest segments that an index can have, given that this segment has this depth. It lets a
// client learn from a bucket that the index has grown.
func SegmentsAtLeast(segment uint64, depth uint8) uint64 {
	if depth == 0 {
		return 1
	}
	return Hash(segment).SegmentAt(depth-1) + 1<<(depth-1) + 1
}

// MaxSegments returns the number of segments that would fill the node's memory.
func (g Geometry) MaxSegments() uint64 { return g.Size / SegmentSize }

// BucketAddr returns the address of a segment's bucket.
func (g Geometry) BucketAddr(segment uint64, bucket int) uint64 {
	return g.Size - (segment+1)*SegmentSize + uint64(bucket)*BucketSize
}

// SlotAddr returns the address of a slot in the bucket at bucketAddr.
func SlotAddr(bucketAddr uint64, slot int) uint64 { return bucketAddr + uint64(slot+1)*slotSize }

// Slot is a decoded slot, which points to a record.
type Slot struct {
	// Version changes whenever the slot does, and never repeats. It is 0 in an empty slot.
	Version uint64
	// Record is the record's address, or 0 while the node moves the record.
	Record uint64
	// Sealed is the length of the record's sealed part, which the encoding rounds up. A reader fetches this many bytes.
	Sealed int
	Tag    uint16
}

// Bucket is the bytes of one bucket. After changing one, the node must call [Geometry.Sign].
type Bucket [BucketSize]byte

// Depth returns the number of hash bits that select the bucket's segment. A split raises it and a merge lowers it. So a
// reader can tell the buckets that a split or merge has rewritten from the buckets that it has not reached yet.
func (b *Bucket) Depth() uint8 { return b[8] }

// SetDepth sets what [Bucket.Depth] returns.
func (b *Bucket) SetDepth(depth uint8) { b[8] = depth }

// Marks are flags in a home bucket. They say why a key of that home may exist although it has no slot.
type Marks uint8

// The marks.
const (
	// Unindexed says that a key may be in memory without a slot, because the index had no room for it.
	Unindexed Marks = 1 << iota
	// Cold says that a key may be only on the disk.
	Cold
	// NextCold is the new value of Cold while the node rebuilds its cold marks. Clients ignore it.
	NextCold
)

// Marks returns the bucket's marks.
func (b *Bucket) Marks() Marks { return Marks(b[9]) }

// SetMarks replaces the bucket's marks.
func (b *Bucket) SetMarks(m Marks) { b[9] = byte(m) }

// Complete reports whether every key of this home has a slot. Only then does a search that finds nothing prove a miss.
func (b *Bucket) Complete() bool { return b.Marks()&(Unindexed|Cold) == 0 }

// Departures returns a counter that changes before a key of this home loses its slot but keeps its value, and when the
// segment merges. It may wrap around. A search that went past the home reads it again before it reports a miss.
func (b *Bucket) Departures() uint32 { return le.Uint32(b[12:]) }

// SetDepartures sets what [Bucket.Departures] returns.
func (b *Bucket) SetDepartures(n uint32) { le.PutUint32(b[12:], n) }

// AddDeparture adds one to [Bucket.Departures].
func (b *Bucket) AddDeparture() { b.SetDepartures(b.Departures() + 1) }

// Passed reports whether any key has overflowed past this bucket, so that a search must go on to the next.
func (b *Bucket) Passed() bool { return le.Uint16(b[10:]) != 0 }

// AddPassed adds n, which may be negative, to the number of keys that have overflowed past this bucket.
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

// Match returns the index of the first used slot at or after from that has this tag, or -1.
func (b *Bucket) Match(tag uint16, from int) int {
	for i := from; i < SlotsPerBucket; i++ {
		if at := b[SlotAddr(0, i):]; le.Uint16(at[14:]) == tag && le.Uint64(at) != 0 {
			return i
		}
	}
	return -1
}

// EmptySlot returns the index of an empty slot, or -1.
func (b *Bucket) EmptySlot() int {
	for i := range SlotsPerBucket {
		if SlotVersion(b[SlotAddr(0, i):]) == 0 {
			return i
		}
	}
	return -1
}

// SlotVersion decodes the version from the first [VersionSize] bytes of a slot.
func SlotVersion(b []byte) uint64 { return le.Uint64(b) }

// checksum is even, so it is never a record's seal. It is never 0 either, so zeroed memory is not valid.
func (g Geometry) checksum(b *Bucket, addr uint64) uint64 {
	return xxh3.HashSeed(b[8:], g.Seed+addr)&^1 | 2
}

// Sign updates the checksum of a changed bucket, which makes it valid at addr.
func (g Geometry) Sign(b *Bucket, addr uint64) { le.PutUint64(b[:], g.checksum(b, addr)) }

// Valid reports whether b, read from addr, is a state that the bucket there has really been in. It is false for a torn
// read, and for memory that is not a bucket.
func (g Geometry) Valid(b *Bucket, addr uint64) bool {
	return le.Uint64(b[:]) == g.checksum(b, addr) && b.Depth() <= maxDepth
}
