package keyvalue

import (
	"errors"
	"fmt"
	"io"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/gateway/access"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

func (s *service) Get(req *proto.GetRequest, stream proto.Store_GetServer) error {
	ctx := stream.Context()
	c, err := s.clientFor(ctx, auth.ReadOnly, req)
	if err != nil {
		return statusOf(err)
	}
	key, opts := string(req.GetKey()), stable.DecodeGet(req)
	if req.GetInfoOnly() {
		info, err := c.Stat(ctx, key, opts...)
		if err != nil {
			return stable.EncodeError(err, info)
		}
		return stream.Send(&proto.GetResponse{Info: stable.EncodeInfo(info)})
	}
	var begun bool
	info, err := s.cluster.ReadInParts(ctx, c, key, opts, func(info kvstore.Info, part *[]byte) error {
		defer access.Parts.Put(part)
		response := &proto.GetResponse{Data: *part}
		if !begun {
			begun, response.Info = true, stable.EncodeInfo(info)
		}
		return stream.Send(response)
	})
	return stable.EncodeError(err, info)
}

func (s *service) Open(stream proto.Store_OpenServer) error {
	ctx := stream.Context()
	first, err := receive(stream)
	if err != nil {
		return err
	}
	req := first.GetGet()
	c, err := s.clientFor(ctx, auth.ReadOnly, req)
	if err != nil {
		return statusOf(err)
	}
	reader, info, err := s.cluster.Open(ctx, c, string(req.GetKey()), stable.DecodeGet(req))
	if err != nil {
		return stable.EncodeError(err, info)
	}
	defer reader.Close()
	if err := stream.Send(&proto.GetResponse{Info: stable.EncodeInfo(info)}); err != nil {
		return err
	}
	return statusOf(serveRanges(stream, reader))
}

// serveRanges answers the later requests of an Open, until the caller ends the stream.
func serveRanges(stream proto.Store_OpenServer, reader *client.Reader) error {
	send := func(part *[]byte) error {
		defer access.Parts.Put(part)
		return stream.Send(&proto.GetResponse{Data: *part})
	}
	for {
		req, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for _, wanted := range req.GetRanges() {
			offset, length := wanted.GetOffset(), wanted.GetLength()
			if offset < 0 || length < 0 || length > reader.Size()-offset {
				return fmt.Errorf("%w: %d bytes at offset %d of the %d that are open", kvstore.ErrOutOfRange, length, offset, reader.Size())
			}
			if err := access.SendParts(io.NewSectionReader(reader, offset, length), length, send); err != nil {
				return err
			}
		}
	}
}
