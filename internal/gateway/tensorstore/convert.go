package tensorstore

import (
	"bytes"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// This file converts generations, conditions, ranges and errors between TensorStore's protocol and package kvstore.

// TensorStore reads the first byte of a generation as flags, and loses updates unless they have exactly these values.
// The generation of a stored value is storedPrefix and then our own generation. noValue stands for a missing key.
var storedPrefix, noValue = []byte{0x00}, []byte{0x02}

func encodeGeneration(g kvstore.Generation) []byte {
	return append(bytes.Clone(storedPrefix), g[:]...)
}

// decodeGeneration is the inverse of encodeGeneration. For any other input it returns the zero generation, which no
// value has.
func decodeGeneration(encoded []byte) (g kvstore.Generation) {
	if id, stored := bytes.CutPrefix(encoded, storedPrefix); stored && len(id) == len(g) {
		copy(g[:], id)
	}
	return g
}

// writeCondition converts the condition of a write or a delete. An empty one means no condition.
func writeCondition(ifEqual []byte) kvstore.WriteOption {
	switch {
	case len(ifEqual) == 0:
		return kvstore.WriteOption{}
	case bytes.Equal(ifEqual, noValue):
		return kvstore.IfAbsent()
	default:
		return kvstore.IfGeneration(decodeGeneration(ifEqual))
	}
}

// readOptions converts a read's range and conditions. In TensorStore's ranges, an end of -1 means the end of the value,
// and a negative start counts from that end.
func readOptions(r *tsgrpc.ReadRequest) ([]kvstore.ReadOption, error) {
	var extent, match kvstore.ReadOption
	switch start, end := r.GetByteRange().GetInclusiveMin(), r.GetByteRange().GetExclusiveMax(); {
	case r.GetByteRange() == nil:
	case end == -1 && start < 0:
		extent = kvstore.Suffix(-start)
	case end == -1:
		extent = kvstore.From(start)
	case start < 0 || start > end:
		return nil, status.Errorf(codes.InvalidArgument, "[%d, %d) is not a byte range", start, end)
	default:
		extent = kvstore.Range(start, end-start)
	}
	if len(r.GetGenerationIfEqual()) > 0 {
		match = kvstore.IfMatch(decodeGeneration(r.GetGenerationIfEqual()))
	}
	return []kvstore.ReadOption{extent, match, kvstore.IfNoneMatch(decodeGeneration(r.GetGenerationIfNotEqual())), request.NonEvictableRead}, nil
}

// truncateBound shortens a range's bound that is longer than any key. The same keys still lie on each side of it.
func truncateBound(b []byte) string { return string(b[:min(len(b), kvstore.MaxKeySize+1)]) }

// statusOf gives an error its gRPC code. It returns nil and unknown errors as they are.
func statusOf(err error) error {
	code, known := stable.CodeOf(err)
	if !known {
		return err
	}
	return status.Error(code, err.Error())
}
