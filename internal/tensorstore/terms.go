package tensorstore

import (
	"bytes"
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// TensorStore reads a generation's first byte as flags, and loses updates if they are not these.
var storedPrefix, noValue = []byte{0x00}, []byte{0x02}

func encodeGeneration(g kvstore.Generation) []byte {
	return append(bytes.Clone(storedPrefix), g[:]...)
}

// decodeGeneration returns zero, which matches nothing, for any but a stored value's.
func decodeGeneration(encoded []byte) (g kvstore.Generation) {
	if id, stored := bytes.CutPrefix(encoded, storedPrefix); stored && len(id) == len(g) {
		copy(g[:], id)
	}
	return g
}

func writeTerms(ifEqual []byte) plan.Write {
	switch {
	case len(ifEqual) == 0:
		return plan.Write{}
	case bytes.Equal(ifEqual, noValue):
		return plan.ForWrite(kvstore.IfAbsent())
	default:
		return plan.ForWrite(kvstore.IfGeneration(decodeGeneration(ifEqual)))
	}
}

func readTerms(r *tsgrpc.ReadRequest) (plan.Read, error) {
	var extent, match kvstore.ReadOption
	switch start, end := r.GetByteRange().GetInclusiveMin(), r.GetByteRange().GetExclusiveMax(); {
	case r.GetByteRange() == nil:
	case end == -1 && start < 0:
		extent = kvstore.Suffix(-start)
	case end == -1:
		extent = kvstore.From(start)
	case start < 0 || start > end:
		return plan.Read{}, status.Errorf(codes.InvalidArgument, "[%d, %d) is not a byte range", start, end)
	default:
		extent = kvstore.Range(start, end-start)
	}
	if len(r.GetGenerationIfEqual()) > 0 {
		match = kvstore.IfMatch(decodeGeneration(r.GetGenerationIfEqual()))
	}
	return plan.ForRead(extent, match, kvstore.IfNoneMatch(decodeGeneration(r.GetGenerationIfNotEqual()))), nil
}

func checkKey(key []byte) error {
	if len(key) > kvstore.MaxKeySize {
		return status.Errorf(codes.InvalidArgument, "a key of %d bytes; the limit is %d", len(key), kvstore.MaxKeySize)
	}
	return nil
}

// statusOf gives an error its gRPC code.
func statusOf(err error) error {
	switch {
	case errors.Is(err, kvstore.ErrOutOfRange):
		return status.Error(codes.OutOfRange, err.Error())
	case errors.Is(err, kvstore.ErrFull), errors.Is(err, kvstore.ErrTooLarge):
		return status.Error(codes.ResourceExhausted, err.Error())
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return status.FromContextError(err).Err()
	default:
		return err
	}
}
