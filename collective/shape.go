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

// shape is all that ranks must agree on in a call. Each step carries it.
type shape struct {
	op        operation
	kind      kind
	reduction Reduction
	root      int32
	// count is of the elements that each rank puts in.
	count int64
}

const shapeBytes = 16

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

// String takes any values, since they may be a peer's.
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

// call is one rank's part in one. in and out may be the same.
type call struct {
	shape
	in, out []byte
}
