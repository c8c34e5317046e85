package layout

import (
	"encoding/binary"
	"math/bits"

	"github.com/zeebo/xxh3"
)

// Sizes of the index.
const (
	SlotsPerBucket    = 14
	BucketSize        = 128
	BucketsPerSegment = 128
	SegmentSize       = BucketSize * BucketsPerSegment

	stampSize = 16
	slotSize  = 8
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
	// Incarnation identifies this start of the node. It is the first half of the generations that the node makes.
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
func SlotAddr(bucketAddr uint64, slot int) uint64 {
	return bucketAddr + stampSize + uint64(slot)*slotSize
}

// Slot points to a record. The zero Slot is empty.
type Slot uint64

// NewSlot returns the slot of a record whose sealed part has this length.
func NewSlot(tag uint16, record uint64, sealed int) Slot {
	return Slot(record/RecordAlignment | uint64(sealed+31)/32<<40 | uint64(tag)<<48)
}

// Record returns the record's address.
func (s Slot) Record() uint64 { return uint64(s) & (1<<40 - 1) * RecordAlignment }

// Sealed returns the length of the record's sealed part, rounded up. A reader fetches this many bytes.
func (s Slot) Sealed() int { return int(s>>40&0xff) * 32 }

// Tag returns the [Hash.Tag] of the record's key.
func (s Slot) Tag() uint16 { return uint16(s >> 48) }

// Bucket is the bytes of one bucket. After changing one, the node must raise its version and call [Geometry.Sign].
type Bucket [BucketSize]byte

// Stamp is the start of a bucket, with its checksum and version. It is different after every change.
type Stamp [stampSize]byte

// Stamp returns the bucket's stamp.
func (b *Bucket) Stamp() Stamp { return Stamp(b[:]) }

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
func (b *Bucket) Marks() Marks { return Marks(b[10] >> 4) }

// SetMarks replaces the bucket's marks.
func (b *Bucket) SetMarks(m Marks) { b[10] = b[10]&0xf | byte(m)<<4 }

// Complete reports whether every key of this home has a slot. Only then does a search that finds nothing prove a miss.
func (b *Bucket) Complete() bool { return b.Marks()&(Unindexed|Cold) == 0 }

// BucketVersionBits is the width of a bucket's version, which wraps around.
const BucketVersionBits = 40

// Version returns a counter that rises with every change of the bucket.
func (b *Bucket) Version() uint64 { return le.Uint64(b[8:]) >> (64 - BucketVersionBits) }

// SetVersion sets what [Bucket.Version] returns.
func (b *Bucket) SetVersion(version uint64) {
	const shift = 64 - BucketVersionBits
	le.PutUint64(b[8:], le.Uint64(b[8:])&(1<<shift-1)|version<<shift)
}

// Passed reports whether any key has overflowed past this bucket, so that a search must go on to the next.
func (b *Bucket) Passed() bool { return le.Uint16(b[9:])&0xfff != 0 }

// AddPassed adds n, which may be negative, to the number of keys that have overflowed past this bucket. A segment has too
// few slots for that number to run into the marks.
func (b *Bucket) AddPassed(n int) { le.PutUint16(b[9:], le.Uint16(b[9:])+uint16(n)) }

// Slot returns slot i.
func (b *Bucket) Slot(i int) Slot { return Slot(le.Uint64(b[SlotAddr(0, i):])) }

// SetSlot sets slot i.
func (b *Bucket) SetSlot(i int, s Slot) { le.PutUint64(b[SlotAddr(0, i):], uint64(s)) }

// Match returns the index of the first used slot at or after from that has this tag, or -1.
func (b *Bucket) Match(tag uint16, from int) int {
	for i := from; i < SlotsPerBucket; i++ {
		if s := b.Slot(i); s.Tag() == tag && s != 0 {
			return i
		}
	}
	return -1
}

// EmptySlot returns the index of an empty slot, or -1.
func (b *Bucket) EmptySlot() int {
	for i := range SlotsPerBucket {
		if b.Slot(i) == 0 {
			return i
		}
	}
	return -1
}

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
