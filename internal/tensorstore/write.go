package tensorstore

import (
	"errors"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

func (s *service) Write(stream tsgrpc.KvStoreService_WriteServer) error {
	first, err := stream.Recv()
	if errors.Is(err, io.EOF) {
		return status.Error(codes.InvalidArgument, "a write needs at least one message")
	} else if err != nil {
		return err
	}
	version := new(tsgrpc.GenerationAndTimestamp)
	if err = s.store(first, stream, version); errors.Is(err, kvstore.ErrConflict) {
		// A client that is still sending would take an early answer for a broken stream.
		version.Timestamp, err = s.clock.stamp(), copyRest(io.Discard, stream)
	}
	if err != nil {
		return statusOf(err)
	}
	return stream.SendAndClose(&tsgrpc.WriteResponse{GenerationAndTimestamp: version})
}

// store sets version if it stores the value.
func (s *service) store(first *tsgrpc.WriteRequest, stream tsgrpc.KvStoreService_WriteServer, version *tsgrpc.GenerationAndTimestamp) error {
	c, err := s.connect(stream.Context(), first.GetKey())
	if err != nil {
		return err
	}
	w, err := c.NewWriter(stream.Context(), string(first.GetKey()), writeCondition(first.GetGenerationIfEqual()))
	if err != nil {
		return err
	}
	defer w.Abort()
	if _, err := w.Write(first.GetValuePart()); err != nil {
		return err
	} else if err := copyRest(w, stream); err != nil {
		return err
	}
	version.Timestamp = s.clock.stamp()
	generation, err := w.Commit()
	if err == nil {
		version.Generation = encodeGeneration(generation)
	}
	return err
}

// copyRest returns nil only at the stream's clean end.
func copyRest(to io.Writer, stream tsgrpc.KvStoreService_WriteServer) error {
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return stream.Context().Err()
		} else if err != nil {
			return err
		}
		if _, err := to.Write(request.GetValuePart()); err != nil {
			return err
		}
	}
}
