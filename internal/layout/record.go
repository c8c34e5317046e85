package layout

import (
	"github.com/remotedram/remotedram/kvstore"
)

// Sizes of a record.
const (
	HeaderSize = 36
	// SmallRecord is the length of the longest record that is sealed with its value.
	SmallRecord = 4 << 10
	// MaxSealed is the most that [Slot.Sealed] can say.
	MaxSealed = 255 * 32

	// Values of alignFrom bytes or more start at a multiple of 16, so that a
	// view of one can be used as an array of numbers.
	alignFrom = 256
	// kindWhole is a record whose value follows it in one extent.
	kindWhole = 1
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
	le.PutUint16(r[30:], uint16(len(key)))
	le.PutUint16(r[32:], uint16(len(meta)))
	r[34] = byte(valueOffset - uint64(HeaderSize+len(key)+len(meta)))
	r[35] = kindWhole
	copy(r[HeaderSize:], key)
	copy(r[HeaderSize+len(key):], meta)
}

// Finish writes what is known only at commit.
func (r Record) Finish(generation kvstore.Generation, valueLen uint64) {
	copy(r[8:], generation[:])
	le.PutUint64(r[24:], valueLen|uint64(r.keyLen())<<48)
}

func (r Record) keyLen() int  { return int(le.Uint16(r[30:])) }
func (r Record) metaLen() int { return int(le.Uint16(r[32:])) }

// Key returns the key, in place.
func (r Record) Key() []byte { return r[HeaderSize:][:r.keyLen()] }

// Meta returns the meta, in place.
func (r Record) Meta() []byte { return r[HeaderSize+r.keyLen():][:r.metaLen()] }

// ValueOffset returns where the value starts.
func (r Record) ValueOffset() uint64 {
	return uint64(HeaderSize + r.keyLen() + r.metaLen() + int(r[34]))
}

// ValueLen returns the value's length.
func (r Record) ValueLen() uint64 { return le.Uint64(r[24:]) & (1<<48 - 1) }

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

// Seal marks the record at addr as its key's current one.
func (g Geometry) Seal(r Record, addr uint64) { le.PutUint64(r, g.checksum(r[8:r.Sealed()], addr)) }

// Fits reports whether r, read from addr, holds the sealed part of a record that
// lies within the space. If so, its methods are safe to call, but for Value on
// a large record.
func (g Geometry) Fits(r Record, addr uint64) bool {
	return len(r) >= HeaderSize && r[35] == kindWhole && r.Sealed() <= len(r) &&
		addr+r.ValueOffset()+r.ValueLen() <= g.Size
}

// Live reports whether r, which fits, has a good seal.
func (g Geometry) Live(r Record, addr uint64) bool {
	return le.Uint64(r) == g.checksum(r[8:r.Sealed()], addr)
}

// Generation returns that of the write that made the record, on whichever node.
func (r Record) Generation() kvstore.Generation { return kvstore.Generation(r[8:]) }

// Info describes a record. Its Meta is in place.
func (r Record) Info() kvstore.Info {
	return kvstore.Info{Size: int64(r.ValueLen()), Generation: r.Generation(), Meta: r.Meta()}
}
