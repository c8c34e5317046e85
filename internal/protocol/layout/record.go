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
	// SmallRecord is the length of the longest record whose seal covers its value. A slot can describe a sealed part of
	// at most 255 × 32 bytes.
	SmallRecord = 4 << 10

	// Values of alignFrom bytes or more start at a multiple of 16, so that a
	// view of one can be used as an array of numbers.
	alignFrom = 256
	// kindWhole is the only kind of record so far: the value follows the header, key and meta in one piece.
	kindWhole = 1

	// sealedFrom is the offset at which the sealed part starts.
	sealedFrom = 12
	pinnedBit  = 1 << 47
)

// Record is a slice that starts at a record, and may end before or after it. Its methods do not validate lengths, so a
// client must check a record that it has read with [Geometry.Fits] first.
//
// The node builds a record in steps: [Record.Init], the value's bytes, [Record.Finish], and then [Geometry.Seal].
type Record []byte

// ValueOffset returns the offset of the value in a new record with these lengths.
func ValueOffset(keyLen, metaLen int, valueLen uint64) uint64 {
	offset := uint64(HeaderSize + keyLen + metaLen)
	if valueLen >= alignFrom {
		offset = (offset + 15) &^ 15
	}
	return offset
}

// Init writes the key, the meta and their lengths, and leaves the record unsealed. valueOffset comes from
// [ValueOffset].
func (r Record) Init(key string, meta []byte, valueOffset uint64) {
	le.PutUint64(r, 0)
	le.PutUint16(r[34:], uint16(len(key)))
	le.PutUint16(r[36:], uint16(len(meta)))
	r[38] = byte(valueOffset - uint64(HeaderSize+len(key)+len(meta)))
	r[39] = kindWhole
	copy(r[HeaderSize:], key)
	copy(r[HeaderSize+len(key):], meta)
}

// Finish writes the fields that are known only at commit: all of info except its Meta.
func (r Record) Finish(info *kvstore.Info) {
	copy(r[12:], info.Generation[:])
	le.PutUint64(r[28:], uint64(info.Size)|uint64(r.keyLen())<<48)
	expiryAndPin := uint64(min(request.Millis(info.Expires), pinnedBit-1))
	if info.Pinned {
		expiryAndPin |= pinnedBit
	}
	le.PutUint64(r[38:], uint64(le.Uint16(r[38:]))|expiryAndPin<<16)
}

// expiryAndPin returns the 48 bits that have the expiry and the pinned flag.
func (r Record) expiryAndPin() uint64 { return le.Uint64(r[38:]) >> 16 }

// Expires returns the expiry in the form of [request.Millis].
func (r Record) Expires() int64 { return int64(r.expiryAndPin() &^ pinnedBit) }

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

// Fits reports whether r, read from addr, contains the whole sealed part of a record that lies within the node's
// memory. If so, r's methods are safe to call, except for Value on a large record.
func (g Geometry) Fits(r Record, addr uint64) bool {
	return len(r) >= HeaderSize && r[39] == kindWhole && r.Sealed() <= len(r) &&
		addr+r.ValueOffset()+r.ValueLen() <= g.Size
}

// Live reports whether r, read from addr, has a good seal. r must have passed [Geometry.Fits].
func (g Geometry) Live(r Record, addr uint64) bool {
	return le.Uint64(r) == g.seal(r, addr)
}

// Generation returns the generation of the write that stored the value. It is the same on every replica.
func (r Record) Generation() kvstore.Generation { return kvstore.Generation(r[12:]) }

// Info describes the record. The result's Meta points into r.
func (r Record) Info() kvstore.Info {
	return kvstore.Info{Size: int64(r.ValueLen()), Generation: r.Generation(), Meta: r.Meta(), Expires: request.TimeOf(r.Expires()), Pinned: r.expiryAndPin()&pinnedBit != 0}
}

// Use is the only part of a sealed record that changes. The seal does not cover it, so a client may use it only as a
// hint.
type Use struct {
	// Hits estimates how often the record has been read lately. It guides eviction and spilling.
	Hits uint8
	// Notes has 24 bits for the node's own use.
	Notes uint32
}

// Use returns the record's usage fields.
func (r Record) Use() Use { return Use{r[8], le.Uint32(r[8:]) >> 8} }

// SetUse sets the record's usage fields. The seal stays valid.
func (r Record) SetUse(u Use) { le.PutUint32(r[8:], uint32(u.Hits)|u.Notes<<8) }

// MaxHits is the number of hits at which clients stop reporting reads of a record.
const MaxHits = 32

// HitStride returns the number of reads that one report stands for, at this number of hits. It is a power of two. A
// client reports one read in that many, at random, so a popular record causes few reports.
func HitStride(hits uint8) uint8 { return 1 << (bits.Len8(hits|3) - 2) }
