package layout

import (
	"math/bits"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Sizes of a record.
const (
	HeaderSize = 46
	// SmallRecord is the length of the longest record that is sealed with its value.
	SmallRecord = 4 << 10
	// MaxSealed is the most that [Slot.Sealed] can say.
	MaxSealed = 255 * 32

	// Values of alignFrom bytes or more start at a multiple of 16, so that a
	// view of one can be used as an array of numbers.
	alignFrom = 256
	// kindWhole is a record whose value follows it in one extent.
	kindWhole = 1

	sealedFrom = 12
	pinnedBit  = 1 << 47
)

// Record is bytes that start with a record.
type Record []byte

// ValueOffset returns where the value starts in a new record.
func ValueOffset(keyLen, metaLen int, valueLen uint64) uint64 {
	offset := uint64(HeaderSize + keyLen + metaLen)
	if valueLen >= alignFrom {
		offset = (offset + 15) &^ 15
	}
	return offset
}

// Init writes an unsealed record's header, key and meta.
func (r Record) Init(key string, meta []byte, valueOffset uint64) {
	le.PutUint64(r, 0)
	le.PutUint16(r[34:], uint16(len(key)))
	le.PutUint16(r[36:], uint16(len(meta)))
	r[38] = byte(valueOffset - uint64(HeaderSize+len(key)+len(meta)))
	r[39] = kindWhole
	copy(r[HeaderSize:], key)
	copy(r[HeaderSize+len(key):], meta)
}

// Finish writes what is known only at commit: all of info but its Meta.
func (r Record) Finish(info *kvstore.Info) {
	copy(r[12:], info.Generation[:])
	le.PutUint64(r[28:], uint64(info.Size)|uint64(r.keyLen())<<48)
	life := uint64(min(request.Millis(info.Expires), pinnedBit-1))
	if info.Pinned {
		life |= pinnedBit
	}
	le.PutUint64(r[38:], uint64(le.Uint16(r[38:]))|life<<16)
}

func (r Record) life() uint64 { return le.Uint64(r[38:]) >> 16 }

// Expires returns the expiry as [request.Millis] does.
func (r Record) Expires() int64 { return int64(r.life() &^ pinnedBit) }

func (r Record) keyLen() int  { return int(le.Uint16(r[34:])) }
func (r Record) metaLen() int { return int(le.Uint16(r[36:])) }

// Key returns the key, in place.
func (r Record) Key() []byte { return r[HeaderSize:][:r.keyLen()] }

// Meta returns the meta, in place.
func (r Record) Meta() []byte { return r[HeaderSize+r.keyLen():][:r.metaLen()] }

// ValueOffset returns where the value starts.
func (r Record) ValueOffset() uint64 {
	return uint64(HeaderSize + r.keyLen() + r.metaLen() + int(r[38]))
}

// ValueLen returns the value's length.
func (r Record) ValueLen() uint64 { return le.Uint64(r[28:]) & (1<<48 - 1) }

// Value returns the value, in place. r must reach to its end.
func (r Record) Value() []byte { return r[r.ValueOffset():][:r.ValueLen()] }

// Small reports whether the seal covers the value.
func (r Record) Small() bool { return r.ValueOffset()+r.ValueLen() <= SmallRecord }

// Sealed returns the length of the part that the seal covers.
func (r Record) Sealed() int {
	if r.Small() {
		return int(r.ValueOffset() + r.ValueLen())
	}
	return int(r.ValueOffset())
}

// Unseal marks the record as no longer current at its address.
func (r Record) Unseal() { le.PutUint64(r, 0) }

// seal is odd, so it is neither a cleared seal nor a bucket's checksum.
func (g Geometry) seal(r Record, addr uint64) uint64 {
	return xxh3.HashSeed(r[sealedFrom:r.Sealed()], g.Seed+addr) | 1
}

// Seal marks the record at addr as its key's current one.
func (g Geometry) Seal(r Record, addr uint64) { le.PutUint64(r, g.seal(r, addr)) }

// Fits reports whether r, read from addr, holds the sealed part of a record that
// lies within the space. If so, its methods are safe to call, but for Value on
// a large record.
func (g Geometry) Fits(r Record, addr uint64) bool {
	return len(r) >= HeaderSize && r[39] == kindWhole && r.Sealed() <= len(r) &&
		addr+r.ValueOffset()+r.ValueLen() <= g.Size
}

// Live reports whether r, which fits, has a good seal.
func (g Geometry) Live(r Record, addr uint64) bool {
	return le.Uint64(r) == g.seal(r, addr)
}

// Generation returns that of the write that made the record, on whichever node.
func (r Record) Generation() kvstore.Generation { return kvstore.Generation(r[12:]) }

// Info describes a record. Its Meta is in place.
func (r Record) Info() kvstore.Info {
	return kvstore.Info{Size: int64(r.ValueLen()), Generation: r.Generation(), Meta: r.Meta(), Expires: request.TimeOf(r.Expires()), Pinned: r.life()&pinnedBit != 0}
}

// Use is the part of a record that changes. No checksum covers it, so it is only advice.
type Use struct {
	Hits uint8
	// Notes has 24 bits.
	Notes uint32
}

// Use returns what [Record.SetUse] set.
func (r Record) Use() Use { return Use{r[8], le.Uint32(r[8:]) >> 8} }

// SetUse leaves the seal as good as it was.
func (r Record) SetUse(u Use) { le.PutUint32(r[8:], uint32(u.Hits)|u.Notes<<8) }

// MaxHits is the count at which further reads are not worth reporting.
const MaxHits = 32

// HitStride returns how many reads of a record with so many hits one report stands for. It is a power of two.
func HitStride(hits uint8) uint8 { return 1 << (bits.Len8(hits|3) - 2) }
