package request

import (
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/base/option"
	"github.com/remotedram/remotedram/kvstore"
)

// Extent says how a [ReadOptions] chooses its bytes.
type Extent uint8

// The extents, named after the options that choose them.
const (
	ExtentFrom Extent = iota
	ExtentRange
	ExtentSuffix
)

// ReadOptions is what a read's options come to. The zero Read is of the whole value.
type ReadOptions struct {
	Extent         Extent
	Offset, Length int64
	Clamp          bool
	// MustMatch turns on the condition in Match.
	MustMatch bool
	Match     kvstore.Generation
	NoneMatch kvstore.Generation
	Hold      time.Duration
	// RequireNonEvictable is set by [NonEvictableRead].
	RequireNonEvictable bool
	// MemoryOnly has the node refuse a read that needs its disk.
	MemoryOnly bool
}

// NonEvictableRead and NonEvictableWrite are for arrays, to which a missing chunk is the fill value. They
// make a call fail with [kvstore.ErrDenied] if its key's policy evicts or expires, and does not allow arrays.
var (
	NonEvictableRead  = kvstore.ReadOption(option.Hide(option.ReadFields{Kind: option.NonEvictableRead}))
	NonEvictableWrite = kvstore.WriteOption(option.Hide(option.WriteFields{Kind: option.NonEvictableWrite}))
)

func readFields(o *kvstore.ReadOption) *option.ReadFields {
	return (*option.Opaque[option.ReadFields])(o).Fields()
}

// NewReadOptions combines options.
func NewReadOptions(options ...kvstore.ReadOption) ReadOptions {
	var p ReadOptions
	for i := range options {
		switch o := readFields(&options[i]); o.Kind {
		case option.From:
			p.Extent, p.Offset, p.Length = ExtentFrom, o.Offset, 0
		case option.Range:
			p.Extent, p.Offset, p.Length = ExtentRange, o.Offset, o.Length
		case option.Suffix:
			p.Extent, p.Offset, p.Length = ExtentSuffix, 0, o.Length
		case option.Clamp:
			p.Clamp = true
		case option.IfMatch:
			p.MustMatch, p.Match = true, o.Generation
		case option.IfNoneMatch:
			p.NoneMatch = o.Generation
		case option.Hold:
			p.Hold = time.Duration(o.Length)
		case option.NonEvictableRead:
			p.RequireNonEvictable = true
		}
	}
	return p
}

// Select returns the bytes that the plan reads of a value that exists. It
// checks the conditions first ([kvstore.ErrConflict]), then the range ([kvstore.ErrOutOfRange]).
func (p *ReadOptions) Select(size int64, g kvstore.Generation) (offset, length int64, err error) {
	if p.MustMatch && p.Match != g || p.NoneMatch == g {
		return 0, 0, kvstore.ErrConflict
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

func (p *ReadOptions) outOfRange(size int64) error {
	asked := fmt.Sprintf("%d bytes at offset %d", p.Length, p.Offset)
	switch p.Extent {
	case ExtentFrom:
		asked = fmt.Sprintf("offset %d", p.Offset)
	case ExtentSuffix:
		asked = fmt.Sprintf("the last %d bytes", p.Length)
	}
	return fmt.Errorf("%w: %s of a value of %d bytes", kvstore.ErrOutOfRange, asked, size)
}

// DstMemory returns the type that options state. It is no part of a [ReadOptions], since the node has no use for it.
func DstMemory(options []kvstore.ReadOption) (t kvstore.MemoryType) {
	for i := range options {
		if o := readFields(&options[i]); o.Kind == option.DstMemory {
			t = kvstore.MemoryType(o.Length)
		}
	}
	return t
}
