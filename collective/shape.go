package collective

import (
	"encoding/binary"
	"fmt"
)

type operation uint8

const (
	barrier operation = iota + 1
	broadcast
	allGather
	reduceScatter
	allReduce
)

// shape is everything about a call that the ranks must agree on. Every signal carries it, so a mismatch is found before
// any data is read.
type shape struct {
	op        operation
	kind      kind
	reduction Reduction
	root      int32
	// count is the number of elements in each rank's input.
	count int64
}

// shapeBytes is the size of an encoded shape.
const shapeBytes = 16

// bytes returns the size of each rank's input.
func (s shape) bytes() int { return int(s.count) * s.kind.size() }

func (s shape) reduces() bool { return s.op == reduceScatter || s.op == allReduce }

func (s shape) encode(b []byte) {
	b[0], b[1], b[2] = byte(s.op), byte(s.kind), byte(s.reduction)
	binary.LittleEndian.PutUint32(b[4:], uint32(s.root))
	binary.LittleEndian.PutUint64(b[8:], uint64(s.count))
}

func decodeShape(b []byte) shape {
	return shape{operation(b[0]), kind(b[1]), Reduction(b[2]), int32(binary.LittleEndian.Uint32(b[4:])), int64(binary.LittleEndian.Uint64(b[8:]))}
}

// String describes the call for an error. The shape may come from another process, so no field is assumed to be valid.
func (s shape) String() string {
	switch s.op {
	case barrier:
		return "a barrier"
	case broadcast:
		return fmt.Sprintf("a broadcast of %d %v from rank %d", s.count, s.kind, s.root)
	case allGather:
		return fmt.Sprintf("an all-gather of %d %v", s.count, s.kind)
	case reduceScatter:
		return fmt.Sprintf("a reduce-scatter (%v) of %d %v", s.reduction, s.count, s.kind)
	case allReduce:
		return fmt.Sprintf("an all-reduce (%v) of %d %v", s.reduction, s.count, s.kind)
	default:
		return "an unknown call"
	}
}

// call is one rank's arguments to a collective call. in and out are the caller's buffers, and may overlap.
type call struct {
	shape
	in, out []byte
}
