package layout

import (
	"encoding/binary"
	"math/bits"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// The offsets of a record's fields. The package comment says which form has which.
const (
	useAt            = 8
	flagsAt          = 10
	shortKeyLenAt    = 11
	shortValueLenAt  = 12
	mediumValueLenAt = 11
	longPaddingAt    = 11
	generationAt     = 13
	keyLenAt         = 21
	metaLenAt        = 23
	longValueLenAt   = 25
	longExtrasAt     = 32
	versionAt        = 46

	// mediumKeyBits is the width of the key's length in the medium form. The length of the padding lies above it.
	mediumKeyBits = 12
	pinnedFlag    = 16
	maxExpiry     = 1<<47 - 1
)

// Record is a slice that starts at a record, and may end before or after it. Its methods do not validate lengths, so a
// client must check a record that it has read with [Geometry.Fits] first.
//
// The node builds a record in steps: [Record.Init], the value's bytes, [Record.Finish], and then [Geometry.Seal].
type Record []byte

// Init writes the key, the meta and the lengths of a record that lies at addr, and leaves it unsealed.
func (r Record) Init(s Shape, key string, meta []byte, addr uint64) {
	le.PutUint64(r, 0)
	r[flagsAt] = byte(s.form)
	copy(r[s.form.headerSize():], key)
	if s.form == short {
		r[shortKeyLenAt], r[shortValueLenAt] = byte(len(key)), byte(s.valueLen)
		return
	}
	le.PutUint16(r[keyLenAt:], uint16(len(key)))
	le.PutUint16(r[metaLenAt:], uint16(len(meta)))
	copy(r.Meta(), meta)
	r.SetValueLen(s.valueLen)
	r.Align(addr)
}

func (r Record) form() form     { return form(r[flagsAt] & formMask) }
func (r Record) extras() Extras { return Extras(r[flagsAt]) & AllExtras }

// Long reports whether the record has the long form. Only that has a version, and can describe a value of any length.
func (r Record) Long() bool { return r.form() == long }

// Key returns the key, in place.
func (r Record) Key() []byte {
	if r.form() == short {
		return r[shortHeaderSize:][:r[shortKeyLenAt]]
	}
	return r[r.form().headerSize():][:r.keyLen()]
}

// keyLen is for the medium and long forms.
func (r Record) keyLen() uint64 {
	n := uint64(le.Uint16(r[keyLenAt:]))
	if r.form() == medium {
		return n & (1<<mediumKeyBits - 1)
	}
	return n
}

// Meta returns the meta, in place.
func (r Record) Meta() []byte {
	if r.form() == short {
		return r[:0]
	}
	return r[r.form().headerSize()+r.keyLen():][:le.Uint16(r[metaLenAt:])]
}

// decode returns the record's shape, and the offset of its value.
func (r Record) decode() (s Shape, valueOffset uint64) {
	f := r.form()
	if f == short {
		head := shortHeaderSize + uint64(r[shortKeyLenAt])
		return Shape{short, head, uint64(r[shortValueLenAt])}, head
	}
	head := f.headerSize() + r.keyLen() + uint64(le.Uint16(r[metaLenAt:]))
	if f == medium {
		return Shape{medium, head, uint64(le.Uint16(r[mediumValueLenAt:]))}, head + uint64(le.Uint16(r[keyLenAt:])>>mediumKeyBits)
	}
	return Shape{long, head, le.Uint64(r[longValueLenAt-1:]) >> 8}, head + uint64(r[longPaddingAt])
}

// Head returns what comes before the padding: the header, the key and the meta.
func (r Record) Head() []byte {
	s, _ := r.decode()
	return r[:s.head]
}

// Tail returns the offset and the length of what comes after the padding: the value, and any extras that follow it.
func (r Record) Tail() (offset, length uint64) {
	s, offset := r.decode()
	return offset, s.tail(r.extras())
}

// ValueSpan returns the offset and the length of the value.
func (r Record) ValueSpan() (offset, length uint64) {
	s, offset := r.decode()
	return offset, s.valueLen
}

// Value returns the value, in place. r must reach to its end.
func (r Record) Value() []byte {
	s, offset := r.decode()
	return r[offset:][:s.valueLen]
}

// Payload returns the total length of the key, the meta and the value.
func (r Record) Payload() uint64 {
	s, _ := r.decode()
	return s.head - s.form.headerSize() + s.valueLen
}

// SetValueLen changes the length of the value, which stays in place. Only in the long form may it grow.
func (r Record) SetValueLen(n uint64) {
	switch r.form() {
	case short:
		r[shortValueLenAt] = byte(n)
	case medium:
		le.PutUint16(r[mediumValueLenAt:], uint16(n))
	default:
		le.PutUint64(r[longValueLenAt-1:], uint64(r[longValueLenAt-1])|n<<8)
	}
}

// Size returns the bytes that the record would need with a value of this length and these extras, both where it is and
// anywhere else.
func (r Record) Size(valueLen uint64, extras Extras) uint64 {
	s, offset := r.decode()
	s.valueLen = valueLen
	return max(s.Size(extras), offset+s.tail(extras))
}

// ValueOffsetAt returns the offset that the value must have if the record moves to addr.
func (r Record) ValueOffsetAt(addr uint64) uint64 {
	s, _ := r.decode()
	return s.head + s.padding(addr)
}

// Align sets the length of the padding to that of [Record.ValueOffsetAt]. It does not move the value.
func (r Record) Align(addr uint64) {
	switch s, _ := r.decode(); s.form {
	case medium:
		le.PutUint16(r[keyLenAt:], uint16(r.keyLen()|s.padding(addr)<<mediumKeyBits))
	case long:
		r[longPaddingAt] = byte(s.padding(addr))
	}
}

// extrasField returns the record from its extras on.
func (r Record) extrasField() []byte {
	if r.Long() {
		return r[longExtrasAt:]
	}
	s, offset := r.decode()
	return r[offset+s.valueLen:]
}

// Finish writes the fields that are known only at commit: info's Generation, Expires and Pinned. Of the extras it writes
// those that it is given, for which the record must have room.
func (r Record) Finish(info *kvstore.Info, extras Extras) {
	flags := byte(r.form()) | byte(extras)
	if info.Pinned {
		flags |= pinnedFlag
	}
	r[flagsAt] = flags
	le.PutUint64(r[generationAt:], le.Uint64(info.Generation[8:]))
	if extras == 0 {
		return
	}
	field := r.extrasField()
	if extras&OtherIncarnation != 0 {
		field = field[copy(field, info.Generation[:8]):]
	}
	if extras&Expiry != 0 {
		expires := uint64(min(request.Millis(info.Expires), maxExpiry))
		le.PutUint32(field, uint32(expires))
		le.PutUint16(field[4:], uint16(expires>>32))
	}
}

// Describe sets info to the description of a record. Its Meta points into r.
func (g Geometry) Describe(r Record, info *kvstore.Info) {
	s, _ := r.decode()
	*info = kvstore.Info{Size: int64(s.valueLen), Meta: r.Meta(), Pinned: r[flagsAt]&pinnedFlag != 0}
	binary.BigEndian.PutUint64(info.Generation[:], g.Incarnation)
	le.PutUint64(info.Generation[8:], le.Uint64(r[generationAt:]))
	if r.extras() == 0 {
		return
	}
	field := r.extrasField()
	if r.extras()&OtherIncarnation != 0 {
		field = field[copy(info.Generation[:8], field):]
	}
	if r.extras()&Expiry != 0 {
		info.Expires = request.TimeOf(int64(le.Uint32(field)) | int64(le.Uint16(field[4:]))<<32)
	}
}

func (s Shape) small() bool { return s.form != long || s.head+s.valueLen <= SmallRecord }

// Small reports whether the seal covers the value.
func (r Record) Small() bool {
	s, _ := r.decode()
	return s.small()
}

// Sealed returns the offset at which the sealed part ends.
func (r Record) Sealed() int {
	if r.form() == short {
		return shortHeaderSize + int(r[shortKeyLenAt]) + int(r[shortValueLenAt]) + int(r.extras().size())
	}
	s, offset := r.decode()
	if s.small() {
		return int(offset + s.tail(r.extras()))
	}
	return int(s.head)
}

// Unseal marks the record as no longer current at its address. Readers see that before any later store.
func (r Record) Unseal() {
	le.PutUint64(r, 0)
	Fence()
}

// seal is odd, so it is neither a cleared seal nor a bucket's checksum. It depends on the incarnation, because that is part
// of most records' generations.
func (g Geometry) seal(r Record, addr uint64) uint64 {
	return xxh3.HashSeed(r[flagsAt:r.Sealed()], (g.Seed^g.Incarnation)+addr) | 1
}

// Seal marks the record at addr as its key's current one. Readers see that after all earlier stores. A record of the long
// form also gets the version, which no other may have had.
func (g Geometry) Seal(r Record, addr, version uint64) {
	if r.Long() {
		le.PutUint64(r[versionAt:], version)
	}
	seal := g.seal(r, addr)
	Fence()
	le.PutUint64(r, seal)
}

// Fits reports whether r, read from addr, contains the whole sealed part of a record that lies within the node's
// memory. If so, r's methods are safe to call, except for Value on a large record.
func (g Geometry) Fits(r Record, addr uint64) bool {
	if len(r) < shortHeaderSize || r.form() == 0 || uint64(len(r)) < r.form().headerSize() {
		return false
	}
	offset, length := r.ValueSpan()
	return r.Sealed() <= len(r) && addr+offset+length <= g.Size
}

// Live reports whether r, read from addr, has a good seal. r must have passed [Geometry.Fits].
func (g Geometry) Live(r Record, addr uint64) bool {
	return le.Uint64(r) == g.seal(r, addr)
}

// Stayed reports whether a live record of the long form has stayed in place until header was read from its address.
func (r Record) Stayed(header *[LongHeaderSize]byte) bool {
	return le.Uint64(header[:]) == le.Uint64(r) && le.Uint64(header[versionAt:]) == le.Uint64(r[versionAt:])
}

// Use is the only part of a sealed record that changes. The seal does not cover it, so a client may use it only as a
// hint.
type Use struct {
	// Hits estimates how often the record has been read lately. It guides eviction and spilling. It is less than twice
	// [MaxHits].
	Hits uint8
	// Notes has [NoteBits] bits for the node's own use.
	Notes uint16
}

// NoteBits is the width of a [Use]'s Notes.
const NoteBits = 16 - hitBits

const hitBits = 6

// Use returns the record's usage fields.
func (r Record) Use() Use { return Use{r[useAt] & (1<<hitBits - 1), le.Uint16(r[useAt:]) >> hitBits} }

// SetUse sets the record's usage fields. The seal stays valid.
func (r Record) SetUse(u Use) { le.PutUint16(r[useAt:], uint16(u.Hits)|u.Notes<<hitBits) }

// MaxHits is the number of hits at which clients stop reporting reads of a record.
const MaxHits = 32

// HitStride returns the number of reads that one report stands for, at this number of hits. It is a power of two. A
// client reports one read in that many, at random, so a popular record causes few reports.
func HitStride(hits uint8) uint8 { return 1 << (bits.Len8(hits|3) - 2) }
