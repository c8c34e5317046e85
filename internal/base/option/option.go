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
	NonEvictableRead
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
	NonEvictableWrite
	SrcMemory
	Window
	WithAttempt
)

// WriteFields is the content of a write option.
type WriteFields struct {
	Kind       WriteKind
	Memory     uint8
	Generation [16]byte
	Meta       []byte
	TTL        time.Duration
	Attempt    *Attempt
}

// WriteID names one write of one client, however often it is sent. The zero WriteID is none.
type WriteID struct {
	// Lane is random. A client makes one call at a time on a lane, so a node need only
	// remember the results of each lane's latest call.
	Lane, Call uint64
	// Index tells the writes of a call apart.
	Index uint32
}

// Attempt names one attempt at a write.
type Attempt struct {
	WriteID
	// Number counts the tries of the call. A primary that has seen one refuses all earlier ones.
	Number uint32
	// MapVersion is that by which the client chose the node. A primary of a later epoch refuses
	// the attempt, since it would not know of the later ones that its predecessor has seen.
	MapVersion uint64
}

// Opaque hides fields. A type defined from it has no methods, so it shows nothing.
type Opaque[F any] struct{ fields F }

// Hide wraps fields.
func Hide[F any](fields F) Opaque[F] { return Opaque[F]{fields} }

// Fields undoes [Hide]. It makes no copy, since one shows in the time of a small get.
func (o *Opaque[F]) Fields() *F { return &o.fields }
