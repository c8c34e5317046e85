package stable

import (
	"context"
	"errors"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// kind is how one error travels.
type kind struct {
	err  error
	wire proto.Failure_Kind
	code codes.Code
}

// kinds has the errors that a call can fail with. For an error that matches several rows, and for a kind that is in several,
// the first counts.
var kinds = []kind{
	{kvstore.ErrOutcomeUnknown, proto.Failure_KIND_OUTCOME_UNKNOWN, codes.Unknown},
	{kvstore.ErrDataLost, proto.Failure_KIND_DATA_LOST, codes.DataLoss},
	{kvstore.ErrUnavailable, proto.Failure_KIND_UNAVAILABLE, codes.Unavailable},
	{kvstore.ErrClosed, proto.Failure_KIND_UNAVAILABLE, codes.Unavailable},
	{kvstore.ErrDenied, proto.Failure_KIND_DENIED, codes.PermissionDenied},
	{kvstore.ErrOutOfRange, proto.Failure_KIND_OUT_OF_RANGE, codes.OutOfRange},
	{kvstore.ErrFull, proto.Failure_KIND_FULL, codes.ResourceExhausted},
	{kvstore.ErrTooLarge, proto.Failure_KIND_TOO_LARGE, codes.ResourceExhausted},
	{errors.ErrUnsupported, proto.Failure_KIND_UNSUPPORTED, codes.FailedPrecondition},
	{kvstore.ErrNotFound, proto.Failure_KIND_NOT_FOUND, codes.NotFound},
	{kvstore.ErrConflict, proto.Failure_KIND_CONFLICT, codes.Aborted},
	{context.Canceled, proto.Failure_KIND_UNAVAILABLE, codes.Canceled},
	{context.DeadlineExceeded, proto.Failure_KIND_UNAVAILABLE, codes.DeadlineExceeded},
}

func kindOf(err error) (_ kind, known bool) {
	for _, k := range kinds {
		if errors.Is(err, k.err) {
			return k, true
		}
	}
	return kind{code: codes.Unknown}, false
}

// CodeOf returns the gRPC code for an error of a client, and whether the error is of a known kind.
func CodeOf(err error) (_ codes.Code, known bool) {
	k, known := kindOf(err)
	return k.code, known
}

// EncodeError returns the gRPC status for an error. found is the value that a read has found, or zero. It returns nil, and an
// error that is a status already, as they are.
func EncodeError(err error, found kvstore.Info) error {
	k, known := kindOf(err)
	_, isStatus := status.FromError(err)
	if isStatus && !known {
		return err
	}
	failure := &proto.Failure{Kind: k.wire}
	if found.Generation != (kvstore.Generation{}) {
		failure.Info = EncodeInfo(found)
	}
	// gRPC would drop the details of a status whose message is not UTF-8.
	plain := status.New(k.code, strings.ToValidUTF8(err.Error(), "?"))
	detailed, err := plain.WithDetails(failure)
	if err != nil {
		return plain.Err()
	}
	return detailed.Err()
}

// DecodeError returns the error that a status stands for, and the value that a read has found. The error is nil unless the status
// has a failure of a known kind, which is the only proof of what became of a write.
func DecodeError(failed error) (kvstore.Info, error) {
	answer := status.Convert(failed)
	for _, detail := range answer.Details() {
		failure, _ := detail.(*proto.Failure)
		for _, k := range kinds {
			if k.wire == failure.GetKind() {
				return DecodeInfo(failure.GetInfo()), request.RemoteError(k.err, answer.Message())
			}
		}
	}
	return kvstore.Info{}, nil
}
