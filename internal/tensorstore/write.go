package tensorstore

import (
	"errors"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/engine"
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
	if err := checkKey(first.GetKey()); err != nil {
		return err
	}
	version := new(tsgrpc.GenerationAndTimestamp)
	if err = s.store(first, stream, version); errors.Is(err, kvstore.ErrConflict) {
		// A client that is still sending would take an early answer for a broken stream.
		version.Timestamp, err = s.clock.stamp(), eachPart(stream, func([]byte) error { return nil })
	}
	if err != nil {
		return statusOf(err)
	}
	return stream.SendAndClose(&tsgrpc.WriteResponse{GenerationAndTimestamp: version})
}

// store sets version if it stores the value. The stream does not say how long
// that is, so its reservation grows.
func (s *service) store(first *tsgrpc.WriteRequest, stream tsgrpc.KvStoreService_WriteServer, version *tsgrpc.GenerationAndTimestamp) error {
	room, err := s.engine.Reserve(string(first.GetKey()), uint64(len(first.GetValuePart())), writeTerms(first.GetGenerationIfEqual()))
	if err != nil {
		return err
	}
	size := copy(room.Value, first.GetValuePart())
	err = eachPart(stream, func(part []byte) error {
		if err := s.grow(&room, size+len(part)); err != nil {
			return err
		}
		size += copy(room.Value[size:], part)
		return nil
	})
	if err != nil {
		s.engine.Abort(&room)
		return err
	}
	version.Timestamp = s.clock.stamp()
	generation, err := s.engine.Commit(&room, uint64(size))
	if err == nil {
		version.Generation = encodeGeneration(generation)
	}
	return err
}

// grow doubles the room, which keeps copying in proportion. Near the end of the
// node's memory it asks for less and less, down to size.
func (s *service) grow(room *engine.Reservation, size int) error {
	if size <= len(room.Value) {
		return nil
	}
	for spare := size; spare >= partSize; spare /= 4 {
		if s.engine.Grow(room, uint64(size+spare)) == nil {
			return nil
		}
	}
	return s.engine.Grow(room, uint64(size))
}

// eachPart passes on the rest of the stream, and returns nil only at its clean end.
func eachPart(stream tsgrpc.KvStoreService_WriteServer, take func([]byte) error) error {
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return stream.Context().Err()
		} else if err != nil {
			return err
		}
		if err := take(request.GetValuePart()); err != nil {
			return err
		}
	}
}
