package keyvalue

import (
	"errors"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

var errEndedEarly = status.Error(codes.InvalidArgument, "the stream has ended before its last request")

// receive returns a request that a stream must still have.
func receive[Request any](stream interface{ Recv() (*Request, error) }) (*Request, error) {
	req, err := stream.Recv()
	if errors.Is(err, io.EOF) {
		return nil, errEndedEarly
	}
	return req, err
}

func (s *service) Put(stream proto.Store_PutServer) error {
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	first, err := receive(stream)
	if err != nil {
		return err
	}
	c, err := s.clientFor(stream.Context(), auth.ReadWrite, first)
	if err != nil {
		return statusOf(err)
	}
	version := s.node.Map().Version
	generation, err := s.store(c, first, stream)
	if err != nil {
		return statusOf(err)
	}
	return stream.SendAndClose(&proto.WriteResponse{Generation: generation[:], MapVersion: version})
}

// store writes the bytes of req and of the later requests, and commits them after the last.
func (s *service) store(c *client.Client, req *proto.PutRequest, stream proto.Store_PutServer) (none kvstore.Generation, _ error) {
	ctx, key, opts := stream.Context(), string(req.GetKey()), stable.DecodePut(req)
	if req.GetLast() {
		return c.Put(ctx, key, req.GetData(), opts...)
	}
	w, err := c.NewWriter(ctx, key, opts...)
	if err != nil {
		return none, err
	}
	defer w.Abort()
	expected := req.GetExpectedSize()
	for total := int64(0); ; {
		total += int64(len(req.GetData()))
		s.cluster.Callers.ReportUsage(ctx, max(total, expected))
		if _, err := w.Write(req.GetData()); err != nil {
			return none, err
		}
		if req.GetLast() {
			return w.Commit()
		}
		req, err = receive(stream)
		if err != nil {
			return none, err
		}
	}
}

func (s *service) Delete(stream proto.Store_DeleteServer) error {
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	req, err := receive(stream)
	if err != nil {
		return err
	}
	c, err := s.clientFor(stream.Context(), auth.ReadWrite, req)
	if err != nil {
		return statusOf(err)
	}
	version := s.node.Map().Version
	if err := c.Delete(stream.Context(), string(req.GetKey()), stable.DecodeCondition(req.GetCondition())); err != nil {
		return statusOf(err)
	}
	return stream.SendAndClose(&proto.WriteResponse{MapVersion: version})
}
