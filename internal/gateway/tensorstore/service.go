// Package tensorstore serves a cluster's keys to an unmodified TensorStore, over the protocol of its tsgrpc_kvstore
// driver. It runs on a node's port and in `rdram proxy`. It turns each call into calls of a [client.Client], so any
// node can serve every key.
//
// The package keeps these invariants:
//
//   - A failed condition is a normal response, not a gRPC error.
//   - A write is committed only after its stream has ended cleanly, so a broken stream never stores part of a value.
//   - A success's timestamp is taken before the read or the commit that it reports. TensorStore takes it as a time at
//     which the result was current.
//   - Reads and writes refuse keys that may be evicted or expire, unless their policy allows that for arrays.
//     TensorStore would read a missing chunk as the fill value, without an error.
//
// The only lock is clock.mu, a leaf.
package tensorstore

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/gateway/access"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// MaxMessage is the size of the largest gRPC message that TensorStore sends or accepts.
const MaxMessage = 4 << 20

// maxStreams bounds the concurrent calls on one connection. gRPC makes further calls wait.
const maxStreams = 256

// ServerOptions returns the options with which the service's gRPC server must be created.
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(newCodec()), grpc.MaxRecvMsgSize(MaxMessage), grpc.MaxConcurrentStreams(maxStreams), grpc.WaitForHandlers(true),
		grpc.StaticStreamWindowSize(grpcpath.Window), grpc.StaticConnWindowSize(2 * grpcpath.Window),
		grpc.ReadBufferSize(grpcpath.BufferSize), grpc.WriteBufferSize(grpcpath.BufferSize),
	}
}

// service implements TensorStore's KvStoreService.
type service struct {
	tsgrpc.UnimplementedKvStoreServiceServer
	cluster access.Cluster
	clock   clock
}

// NewService returns the service, whose server needs [ServerOptions]. skew is the most that a caller's clock may lag this
// host's.
func NewService(cluster access.Cluster, skew time.Duration) tsgrpc.KvStoreServiceServer {
	return &service{cluster: cluster, clock: clock{skew: skew, now: time.Now}}
}

func (s *service) Read(req *tsgrpc.ReadRequest, stream tsgrpc.KvStoreService_ReadServer) error {
	return statusOf(s.read(stream.Context(), req, stream))
}

// read sends a value in parts, or else one response that says why there is none.
func (s *service) read(ctx context.Context, req *tsgrpc.ReadRequest, stream tsgrpc.KvStoreService_ReadServer) error {
	opts, err := readOptions(req)
	if err != nil {
		return err
	}
	c, err := s.clientForKey(ctx, auth.ReadOnly, req.GetKey())
	if err != nil {
		return err
	}
	version := &tsgrpc.GenerationAndTimestamp{Timestamp: s.clock.timestamp()}
	// The first message must carry data as well as the state, because TensorStore forgets the state of an empty one.
	response := &tsgrpc.ReadResponse{GenerationAndTimestamp: version, State: tsgrpc.ReadResponse_VALUE}
	var begun bool
	info, err := s.cluster.ReadInParts(ctx, c, string(req.GetKey()), opts, func(info kvstore.Info, part *[]byte) error {
		if begun {
			return stream.SendMsg(pooledResponse{new(tsgrpc.ReadResponse), part})
		}
		begun, version.Generation = true, encodeGeneration(info.Generation)
		return stream.SendMsg(pooledResponse{response, part})
	})
	switch {
	case begun:
		return err
	case errors.Is(err, kvstore.ErrNotFound):
		version.Generation, response.State = noValue, tsgrpc.ReadResponse_MISSING
	case errors.Is(err, kvstore.ErrConflict):
		if err := refuseOldClient(ctx, c, req.GetKey(), req.GetGenerationIfEqual()); err != nil {
			return err
		}
		version.Generation, response.State = encodeGeneration(info.Generation), tsgrpc.ReadResponse_UNSPECIFIED
	default:
		return err
	}
	return stream.Send(response)
}

// clientForKey checks the key's length and the caller's access to it, and returns the client to use.
func (s *service) clientForKey(ctx context.Context, role auth.Role, key []byte) (*client.Client, error) {
	if len(key) > kvstore.MaxKeySize {
		return nil, status.Errorf(codes.InvalidArgument, "a key of %d bytes; the limit is %d", len(key), kvstore.MaxKeySize)
	}
	return s.cluster.ClientForKey(ctx, role, string(key))
}

// clientForRange checks the caller's access to a range of keys, and returns the client to use and the range's query.
func (s *service) clientForRange(ctx context.Context, role auth.Role, keys *tsgrpc.KeyRange) (c *client.Client, q kvstore.Query, err error) {
	q = kvstore.Query{Start: truncateBound(keys.GetInclusiveMin()), End: truncateBound(keys.GetExclusiveMax())}
	c, err = s.cluster.ClientForQuery(ctx, role, q)
	return c, q, err
}

// Delete deletes a range of keys, or one key. A response with an empty generation means that the condition failed.
func (s *service) Delete(ctx context.Context, req *tsgrpc.DeleteRequest) (*tsgrpc.DeleteResponse, error) {
	if keys := req.GetRange(); keys != nil {
		c, q, err := s.clientForRange(ctx, auth.ReadWrite, keys)
		if err == nil {
			err = c.DeleteRange(ctx, q.Start, q.End)
		}
		return &tsgrpc.DeleteResponse{}, statusOf(err)
	}
	if len(req.GetKey()) == 0 {
		return nil, status.Error(codes.InvalidArgument, "a delete needs a key or a range")
	}
	c, err := s.clientForKey(ctx, auth.ReadWrite, req.GetKey())
	if err != nil {
		return nil, statusOf(err)
	}
	version := &tsgrpc.GenerationAndTimestamp{Timestamp: s.clock.timestamp()}
	if err := c.Delete(ctx, string(req.GetKey()), writeCondition(req.GetGenerationIfEqual())); err == nil {
		version.Generation = noValue
	} else if !errors.Is(err, kvstore.ErrConflict) {
		return nil, statusOf(err)
	} else if err := refuseOldClient(ctx, c, req.GetKey(), req.GetGenerationIfEqual()); err != nil {
		return nil, err
	}
	return &tsgrpc.DeleteResponse{GenerationAndTimestamp: version}, nil
}

// List streams the keys of a range, in order. It splits each page into responses of about access.PartSize bytes.
func (s *service) List(req *tsgrpc.ListRequest, stream tsgrpc.KvStoreService_ListServer) error {
	c, q, err := s.clientForRange(stream.Context(), auth.ReadOnly, req.GetRange())
	for more := true; more && err == nil; {
		var page kvstore.Page
		page, err = c.List(stream.Context(), q)
		for entries := page.Entries; len(entries) > 0 && err == nil; {
			response := new(tsgrpc.ListResponse)
			for size := 0; len(entries) > 0 && size < access.PartSize; entries = entries[1:] {
				key := entries[0].Key[min(req.GetStripPrefixLength(), uint64(len(entries[0].Key))):]
				response.Entry = append(response.Entry, &tsgrpc.ListResponse_Entry{Key: []byte(key), Size: entries[0].Info.Size})
				size += len(key) + 32 // The 32 bytes allow for the rest of the entry's encoding.
			}
			err = stream.Send(response)
		}
		q.Start, more = page.Next, page.Next != ""
	}
	return statusOf(err)
}
