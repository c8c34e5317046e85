// Package tensorstore serves a cluster's keys to stock TensorStore, by the protocol
// of its tsgrpc_kvstore driver. It is a client itself, so any node can do so.
//
// A failed condition is an answer, not an error. A write is stored only after
// its stream has ended cleanly.
package tensorstore

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

const (
	// MaxMessage is the most that TensorStore sends or accepts at once.
	MaxMessage = 4 << 20
	// partSize is the most bytes of a value, and about the most of a listing, in one message.
	partSize = 1 << 20
)

// maxStreams bounds those of one connection. gRPC has a caller's further ones wait.
const maxStreams = 256

// ServerOptions returns what a server of the service needs.
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(Codec()), grpc.MaxRecvMsgSize(MaxMessage), grpc.MaxConcurrentStreams(maxStreams), grpc.WaitForHandlers(true),
		grpc.StaticStreamWindowSize(grpcpath.Window), grpc.StaticConnWindowSize(2 * grpcpath.Window),
		grpc.ReadBufferSize(grpcpath.BufferSize), grpc.WriteBufferSize(grpcpath.BufferSize),
	}
}

// Callers knows who makes each call.
type Callers interface {
	Grant(context.Context) *auth.Grant
	// Holds is told how much of a value the call's stream keeps in a node's memory.
	Holds(ctx context.Context, bytes int64)
}

type service struct {
	tsgrpc.UnimplementedKvStoreServiceServer
	client  func(context.Context) (*client.Client, error)
	callers Callers
	clock   clock
}

// NewService returns the service for callers whose clocks are at most skew behind. It needs [ServerOptions].
func NewService(connect func(context.Context) (*client.Client, error), callers Callers, skew time.Duration) tsgrpc.KvStoreServiceServer {
	return &service{client: connect, callers: callers, clock: clock{skew: skew, now: time.Now}}
}

func (s *service) Read(req *tsgrpc.ReadRequest, stream tsgrpc.KvStoreService_ReadServer) error {
	return statusOf(s.read(stream.Context(), req, stream))
}

func (s *service) read(ctx context.Context, req *tsgrpc.ReadRequest, stream tsgrpc.KvStoreService_ReadServer) error {
	opts, err := readOptions(req)
	if err != nil {
		return err
	}
	c, err := s.connect(ctx, auth.ReadOnly, req.GetKey())
	if err != nil {
		return err
	}
	part := parts.Get(partSize)
	version := &tsgrpc.GenerationAndTimestamp{Timestamp: s.clock.stamp()}
	n, info, err := c.GetInto(ctx, string(req.GetKey()), *part, opts...)
	var rest int64
	var long *client.Reader
	if errors.Is(err, io.ErrShortBuffer) {
		if long, info, err = c.NewReader(ctx, string(req.GetKey()), opts...); err == nil {
			defer long.Close()
			s.callers.Holds(ctx, long.Size())
			n, err = io.ReadFull(long, (*part)[:min(long.Size(), partSize)])
			rest = long.Size() - int64(n)
		}
	}
	version.Generation = encodeGeneration(info.Generation)
	// The first message has data too: TensorStore forgets the state of one that has none.
	response := &tsgrpc.ReadResponse{GenerationAndTimestamp: version, State: tsgrpc.ReadResponse_VALUE}
	switch {
	case errors.Is(err, kvstore.ErrNotFound):
		version.Generation, response.State = noValue, tsgrpc.ReadResponse_MISSING
	case errors.Is(err, kvstore.ErrConflict):
		if err := refuseOld(ctx, c, req.GetKey(), req.GetGenerationIfEqual()); err != nil {
			return err
		}
		response.State = tsgrpc.ReadResponse_UNSPECIFIED
	case err != nil:
		return err
	}
	*part = (*part)[:n]
	for err = stream.SendMsg(outgoing{response, part}); err == nil && rest > 0; rest -= int64(n) {
		part = parts.Get(int(min(rest, partSize)))
		if n, err = io.ReadFull(long, *part); err == nil {
			err = stream.SendMsg(outgoing{new(tsgrpc.ReadResponse), part})
		}
	}
	return err
}

// connect returns the client to use for a key, which it checks.
func (s *service) connect(ctx context.Context, role auth.Role, key []byte) (*client.Client, error) {
	if len(key) > kvstore.MaxKeySize {
		return nil, status.Errorf(codes.InvalidArgument, "a key of %d bytes; the limit is %d", len(key), kvstore.MaxKeySize)
	} else if err := s.callers.Grant(ctx).May(role, string(key)); err != nil {
		return nil, err
	}
	return s.client(ctx)
}

// connectAll is connect for a range of keys.
func (s *service) connectAll(ctx context.Context, role auth.Role, keys *tsgrpc.KeyRange) (c *client.Client, q kvstore.Query, err error) {
	q = kvstore.Query{Start: bound(keys.GetInclusiveMin()), End: bound(keys.GetExclusiveMax())}
	if err = s.callers.Grant(ctx).MayAll(role, q); err == nil {
		c, err = s.client(ctx)
	}
	return c, q, err
}

func (s *service) Delete(ctx context.Context, req *tsgrpc.DeleteRequest) (*tsgrpc.DeleteResponse, error) {
	if keys := req.GetRange(); keys != nil {
		c, q, err := s.connectAll(ctx, auth.ReadWrite, keys)
		if err == nil {
			err = c.DeleteRange(ctx, q.Start, q.End)
		}
		return &tsgrpc.DeleteResponse{}, statusOf(err)
	}
	if len(req.GetKey()) == 0 {
		return nil, status.Error(codes.InvalidArgument, "a delete needs a key or a range")
	}
	c, err := s.connect(ctx, auth.ReadWrite, req.GetKey())
	if err != nil {
		return nil, statusOf(err)
	}
	version := &tsgrpc.GenerationAndTimestamp{Timestamp: s.clock.stamp()}
	if err := c.Delete(ctx, string(req.GetKey()), writeCondition(req.GetGenerationIfEqual())); err == nil {
		version.Generation = noValue
	} else if !errors.Is(err, kvstore.ErrConflict) {
		return nil, statusOf(err)
	} else if err := refuseOld(ctx, c, req.GetKey(), req.GetGenerationIfEqual()); err != nil {
		return nil, err
	}
	return &tsgrpc.DeleteResponse{GenerationAndTimestamp: version}, nil
}

func (s *service) List(req *tsgrpc.ListRequest, stream tsgrpc.KvStoreService_ListServer) error {
	c, q, err := s.connectAll(stream.Context(), auth.ReadOnly, req.GetRange())
	for more := true; more && err == nil; {
		var page kvstore.Page
		page, err = c.List(stream.Context(), q)
		for entries := page.Entries; len(entries) > 0 && err == nil; {
			response := new(tsgrpc.ListResponse)
			for size := 0; len(entries) > 0 && size < partSize; entries = entries[1:] {
				key := entries[0].Key[min(req.GetStripPrefixLength(), uint64(len(entries[0].Key))):]
				response.Entry, size = append(response.Entry, &tsgrpc.ListResponse_Entry{Key: []byte(key), Size: entries[0].Info.Size}), size+len(key)+32
			}
			err = stream.Send(response)
		}
		q.Start, more = page.Next, page.Next != ""
	}
	return statusOf(err)
}
