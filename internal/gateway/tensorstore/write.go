package tensorstore

import (
	"cmp"
	"errors"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

func (s *service) Write(stream tsgrpc.KvStoreService_WriteServer) error {
	req := new(incoming)
	defer req.free()
	err := stream.RecvMsg(req)
	if errors.Is(err, io.EOF) {
		return status.Error(codes.InvalidArgument, "a write needs at least one message")
	} else if err != nil {
		return err
	}
	// Later messages are received into the same request.
	key, condition := req.GetKey(), req.GetGenerationIfEqual()
	c, err := s.connect(stream.Context(), auth.ReadWrite, key)
	if err != nil {
		return statusOf(err)
	}
	version := new(tsgrpc.GenerationAndTimestamp)
	if err = s.store(c, req, stream, version); errors.Is(err, kvstore.ErrConflict) {
		version.Timestamp = s.clock.stamp()
		// A client that is still sending would take an early answer for a broken stream.
		err = cmp.Or(copyRest(io.Discard, stream, req), refuseOld(stream.Context(), c, key, condition))
	}
	if err != nil {
		return statusOf(err)
	}
	return stream.SendAndClose(&tsgrpc.WriteResponse{GenerationAndTimestamp: version})
}

// store sets version if it stores the value.
func (s *service) store(c *client.Client, first *incoming, stream tsgrpc.KvStoreService_WriteServer, version *tsgrpc.GenerationAndTimestamp) error {
	w, err := c.NewWriter(stream.Context(), string(first.GetKey()), writeCondition(first.GetGenerationIfEqual()), request.NonEvictableWrite)
	if err != nil {
		return err
	}
	defer w.Abort()
	to := &tally{Writer: w, tell: func(bytes int64) { s.callers.Holds(stream.Context(), bytes) }}
	if _, err := to.Write(first.GetValuePart()); err != nil {
		return err
	} else if err := copyRest(to, stream, first); err != nil {
		return err
	}
	version.Timestamp = s.clock.stamp()
	generation, err := w.Commit()
	if err == nil {
		version.Generation = encodeGeneration(generation)
	}
	return err
}

// tally tells how much has been written so far.
type tally struct {
	io.Writer
	tell  func(int64)
	bytes int64
}

func (t *tally) Write(p []byte) (int, error) {
	t.bytes += int64(len(p))
	t.tell(t.bytes)
	return t.Writer.Write(p)
}

// copyRest returns nil only at the stream's clean end.
func copyRest(to io.Writer, stream tsgrpc.KvStoreService_WriteServer, req *incoming) error {
	for {
		err := stream.RecvMsg(req)
		if errors.Is(err, io.EOF) {
			return stream.Context().Err()
		} else if err != nil {
			return err
		}
		if _, err := to.Write(req.GetValuePart()); err != nil {
			return err
		}
	}
}
