package layout

import (
	"encoding/binary"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Sizes of a record.
const (
	// RecordAlignment divides the address of every record.
	RecordAlignment = 8
	// SmallRecord is the length of the longest record whose seal covers its value. A slot can describe a sealed part of
	// at most 255 × 32 bytes.
	SmallRecord = 4 << 10
	// LongHeaderSize is the length of the fields before the key in a record of the long form.
	LongHeaderSize = 54

	shortHeaderSize, mediumHeaderSize = 21, 25

	// Values of alignFrom bytes or more start at a multiple of 16, so that a view of one can be used as an array of
	// numbers. In the long form a value starts on a cache line, which is the fastest to copy to and from.
	alignFrom                      = 256
	mediumAlignment, longAlignment = 16, 64
)

// form says which fields a record has. 0 is none of the forms.
type form uint8

const (
	short form = 1 + iota
	medium
	long
	formMask = 3
)

func (f form) headerSize() uint64 {
	return uint64([...]uint8{short: shortHeaderSize, medium: mediumHeaderSize, long: LongHeaderSize}[f&formMask])
}

// Extras is a set of the fields that a record has only if it needs them.
type Extras uint8

// The extras. They are also bits of a record's flags.
const (
	// OtherIncarnation is the first half of a generation that another incarnation has made.
	OtherIncarnation Extras = 4 << iota
	// Expiry is the time at which the value expires.
	Expiry

	AllExtras = OtherIncarnation | Expiry
)

// size returns the bytes that the extras take.
func (e Extras) size() uint64 { return uint64([...]uint8{0, 8, 6, 14}[e&AllExtras/OtherIncarnation]) }

// ExtrasOf returns the extras that the record of a value needs in this node.
func (g Geometry) ExtrasOf(info *kvstore.Info) (e Extras) {
	if binary.BigEndian.Uint64(info.Generation[:]) != g.Incarnation {
		e |= OtherIncarnation
	}
	if request.Millis(info.Expires) != 0 {
		e |= Expiry
	}
	return e
}

// Shape is the form of a record and the lengths of its parts.
type Shape struct {
	form form
	// head is the length of the header, the key and the meta.
	head     uint64
	valueLen uint64
}

// ShapeOf returns the shape of a new record, which has the shortest form that can describe these lengths.
func ShapeOf(keyLen, metaLen int, valueLen uint64) Shape {
	if keyLen < 256 && metaLen == 0 && valueLen < alignFrom {
		return Shape{short, shortHeaderSize + uint64(keyLen), valueLen}
	}
	s := Shape{medium, mediumHeaderSize + uint64(keyLen+metaLen), valueLen}
	if s.Size(AllExtras) <= SmallRecord {
		return s
	}
	return Shape{long, LongHeaderSize + uint64(keyLen+metaLen), valueLen}
}

// alignment returns a number that must divide the address of the value.
func (s Shape) alignment() uint64 {
	switch {
	case s.form == long:
		return longAlignment
	case s.valueLen >= alignFrom:
		return mediumAlignment
	default:
		return 1
	}
}

// padding returns the length of the padding before the value, if the record lies at addr.
func (s Shape) padding(addr uint64) uint64 { return -(addr + s.head) & (s.alignment() - 1) }

// tail returns the length of the value and of the extras that follow it.
func (s Shape) tail(extras Extras) uint64 {
	if s.form == long {
		return s.valueLen
	}
	return s.valueLen + extras.size()
}

// Size returns the bytes that a record with these extras needs. They include the longest padding, so that the record can
// move to any address.
func (s Shape) Size(extras Extras) uint64 {
	padding := (-s.head&(RecordAlignment-1) + longAlignment - RecordAlignment) & (s.alignment() - 1)
	return s.head + padding + s.tail(extras)
}
