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

// Write stores a value that arrives in parts. The first message also has the key and the condition. A response with an
// empty generation means that the condition failed.
func (s *service) Write(stream tsgrpc.KvStoreService_WriteServer) error {
	req := new(pooledRequest)
	defer req.free()
	err := stream.RecvMsg(req)
	if errors.Is(err, io.EOF) {
		return status.Error(codes.InvalidArgument, "a write needs at least one message")
	} else if err != nil {
		return err
	}
	// Keep these, because later messages are received into the same request.
	key, condition := req.GetKey(), req.GetGenerationIfEqual()
	c, err := s.clientForKey(stream.Context(), auth.ReadWrite, key)
	if err != nil {
		return statusOf(err)
	}
	version := new(tsgrpc.GenerationAndTimestamp)
	err = s.store(c, req, stream, version)
	if errors.Is(err, kvstore.ErrConflict) {
		version.Timestamp = s.clock.timestamp()
		// Read the stream to its end, because a client that is still sending would take an early answer for a failure.
		err = cmp.Or(writeParts(stream, req, io.Discard.Write), refuseOldClient(stream.Context(), c, key, condition))
	}
	if err != nil {
		return statusOf(err)
	}
	return stream.SendAndClose(&tsgrpc.WriteResponse{GenerationAndTimestamp: version})
}

// store writes the parts of first and of the rest of the stream, and commits the value. On success it fills in version.
func (s *service) store(c *client.Client, first *pooledRequest, stream tsgrpc.KvStoreService_WriteServer, version *tsgrpc.GenerationAndTimestamp) error {
	w, err := c.NewWriter(stream.Context(), string(first.GetKey()), writeCondition(first.GetGenerationIfEqual()), request.NonEvictableWrite)
	if err != nil {
		return err
	}
	defer w.Abort()
	var total int64
	write := func(part []byte) (int, error) {
		total += int64(len(part))
		s.cluster.Callers.ReportUsage(stream.Context(), total)
		return w.Write(part)
	}
	if err := writeParts(stream, first, write); err != nil {
		return err
	}
	version.Timestamp = s.clock.timestamp()
	generation, err := w.Commit()
	if err == nil {
		version.Generation = encodeGeneration(generation)
	}
	return err
}

// writeParts passes the part in req to write, and then the part of each remaining message, which it receives into req.
// It returns nil only if the stream has ended cleanly and has not been cancelled.
func writeParts(stream tsgrpc.KvStoreService_WriteServer, req *pooledRequest, write func([]byte) (int, error)) error {
	for {
		if _, err := write(req.GetValuePart()); err != nil {
			return err
		}
		err := stream.RecvMsg(req)
		if errors.Is(err, io.EOF) {
			return stream.Context().Err()
		} else if err != nil {
			return err
		}
	}
}
