package kvstore

import "fmt"

// ReadOption changes what a read returns. Of several that choose a byte range,
// the last counts. The zero ReadOption does nothing.
type ReadOption struct {
	kind           readOptionKind
	extent         Extent
	offset, length int64
	generation     Generation
}

type readOptionKind uint8

const (
	optionRange readOptionKind = iota + 1
	optionClamp
	optionIfMatch
	optionIfNoneMatch
)

// Range reads length bytes at offset. A range that does not fit the value is
// [ErrOutOfRange], unless [Clamp] is given.
func Range(offset, length int64) ReadOption {
	return ReadOption{kind: optionRange, extent: ExtentRange, offset: offset, length: length}
}

// From reads from offset to the end of the value.
func From(offset int64) ReadOption {
	return ReadOption{kind: optionRange, extent: ExtentFrom, offset: offset}
}

// Suffix reads the last length bytes of the value.
func Suffix(length int64) ReadOption {
	return ReadOption{kind: optionRange, extent: ExtentSuffix, length: length}
}

// Clamp cuts a byte range down to the part that exists, which may be empty.
// A negative offset or length is still [ErrOutOfRange].
func Clamp() ReadOption { return ReadOption{kind: optionClamp} }

// IfMatch reads only a value of generation g. Any other gives [ErrConflict]
// and the value's [Info].
func IfMatch(g Generation) ReadOption { return ReadOption{kind: optionIfMatch, generation: g} }

// IfNoneMatch reads only a value whose generation is not g, so that a cached
// copy is not sent again. A match gives [ErrConflict] and the value's [Info].
func IfNoneMatch(g Generation) ReadOption {
	return ReadOption{kind: optionIfNoneMatch, generation: g}
}

// Extent says how a [ReadPlan] chooses its bytes.
type Extent uint8

// The extents, named after the options that choose them.
const (
	ExtentFrom Extent = iota
	ExtentRange
	ExtentSuffix
)

// ReadPlan is what a list of [ReadOption] comes to. It is for code that
// implements reads. The zero ReadPlan reads the whole value.
type ReadPlan struct {
	Extent         Extent
	Offset, Length int64
	Clamp          bool
	// MustMatch turns on the condition in Match.
	MustMatch bool
	Match     Generation
	NoneMatch Generation
}

// PlanRead combines options.
func PlanRead(options ...ReadOption) ReadPlan {
	var p ReadPlan
	for _, o := range options {
		switch o.kind {
		case optionRange:
			p.Extent, p.Offset, p.Length = o.extent, o.offset, o.length
		case optionClamp:
			p.Clamp = true
		case optionIfMatch:
			p.MustMatch, p.Match = true, o.generation
		case optionIfNoneMatch:
			p.NoneMatch = o.generation
		}
	}
	return p
}

// Select returns the bytes that the plan reads of a value that exists. It
// checks the conditions first ([ErrConflict]), then the range ([ErrOutOfRange]).
func (p *ReadPlan) Select(size int64, g Generation) (offset, length int64, err error) {
	if p.MustMatch && p.Match != g || p.NoneMatch == g {
		return 0, 0, ErrConflict
	}
	if p.Offset < 0 || p.Length < 0 {
		return 0, 0, p.outOfRange(size)
	}
	var fits bool
	switch p.Extent {
	case ExtentFrom:
		offset = min(p.Offset, size)
		length, fits = size-offset, offset == p.Offset
	case ExtentRange:
		offset = min(p.Offset, size)
		length = min(p.Length, size-offset)
		fits = offset == p.Offset && length == p.Length
	case ExtentSuffix:
		length = min(p.Length, size)
		offset, fits = size-length, length == p.Length
	}
	if !fits && !p.Clamp {
		return 0, 0, p.outOfRange(size)
	}
	return offset, length, nil
}

func (p *ReadPlan) outOfRange(size int64) error {
	asked := fmt.Sprintf("%d bytes at offset %d", p.Length, p.Offset)
	switch p.Extent {
	case ExtentFrom:
		asked = fmt.Sprintf("offset %d", p.Offset)
	case ExtentSuffix:
		asked = fmt.Sprintf("the last %d bytes", p.Length)
	}
	return fmt.Errorf("%w: %s of a value of %d bytes", ErrOutOfRange, asked, size)
}
