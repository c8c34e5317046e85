// Package option is the inside of kvstore's options. It lies apart so that they
// can be opaque to users and still be read by package plan.
package option

import "time"

// ReadKind says which function made a read option.
type ReadKind uint8

// The kinds of read option. Zero is none.
const (
	From ReadKind = iota + 1
	Range
	Suffix
	Clamp
	IfMatch
	IfNoneMatch
	Hold
	LastingRead
	DstMemory
)

// ReadFields is the content of a read option.
type ReadFields struct {
	Kind           ReadKind
	Offset, Length int64
	Generation     [16]byte
}

// WriteKind says which function made a write option.
type WriteKind uint8

// The kinds of write option. Zero is none.
const (
	IfAbsent WriteKind = iota + 1
	IfGeneration
	Meta
	TTL
	Pinned
	LastingWrite
	SrcMemory
	Window
)

// WriteFields is the content of a write option.
type WriteFields struct {
	Kind       WriteKind
	Memory     uint8
	Generation [16]byte
	Meta       []byte
	TTL        time.Duration
}

// Opaque hides fields. A type defined from it has no methods, so it shows nothing.
type Opaque[F any] struct{ fields F }

// Hide wraps fields.
func Hide[F any](fields F) Opaque[F] { return Opaque[F]{fields} }

// Fields undoes [Hide].
func (o Opaque[F]) Fields() F { return o.fields }
