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
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

const (
	// MaxMessage is the most that TensorStore sends or accepts at once.
	MaxMessage = 4 << 20
	// partSize is the most bytes of a value, and about the most of a listing, in one message.
	partSize = 1 << 20
)

type service struct {
	tsgrpc.UnimplementedKvStoreServiceServer
	client func(context.Context) (*client.Client, error)
	clock  clock
}

// NewService returns the service for callers whose clocks are at most skew behind.
func NewService(connect func(context.Context) (*client.Client, error), skew time.Duration) tsgrpc.KvStoreServiceServer {
	return &service{client: connect, clock: clock{skew: skew, now: time.Now}}
}

var parts = sync.Pool{New: func() any { return new([partSize]byte) }}

func (s *service) Read(request *tsgrpc.ReadRequest, stream tsgrpc.KvStoreService_ReadServer) error {
	return statusOf(s.read(stream.Context(), request, stream))
}

func (s *service) read(ctx context.Context, request *tsgrpc.ReadRequest, stream tsgrpc.KvStoreService_ReadServer) error {
	opts, err := readOptions(request)
	if err != nil {
		return err
	}
	c, err := s.connect(ctx, request.GetKey())
	if err != nil {
		return err
	}
	// Send has made its copy when it returns.
	part := parts.Get().(*[partSize]byte)
	defer parts.Put(part)
	version := &tsgrpc.GenerationAndTimestamp{Timestamp: s.clock.stamp()}
	n, info, err := c.GetInto(ctx, string(request.GetKey()), part[:], opts...)
	var rest int64
	var long *client.Reader
	if errors.Is(err, io.ErrShortBuffer) {
		if long, info, err = c.NewReader(ctx, string(request.GetKey()), opts...); err == nil {
			defer long.Close()
			n, err = io.ReadFull(long, part[:min(long.Size(), partSize)])
			rest = long.Size() - int64(n)
		}
	}
	version.Generation = encodeGeneration(info.Generation)
	// The first message has data too: TensorStore forgets the state of one that has none.
	response := &tsgrpc.ReadResponse{GenerationAndTimestamp: version, State: tsgrpc.ReadResponse_VALUE, ValuePart: part[:n]}
	switch {
	case errors.Is(err, kvstore.ErrNotFound):
		version.Generation, response.State = noValue, tsgrpc.ReadResponse_MISSING
	case errors.Is(err, kvstore.ErrConflict):
		response.State = tsgrpc.ReadResponse_UNSPECIFIED
	case err != nil:
		return err
	}
	for err = stream.Send(response); err == nil && rest > 0; rest -= int64(n) {
		if n, err = io.ReadFull(long, part[:min(rest, partSize)]); err == nil {
			err = stream.Send(&tsgrpc.ReadResponse{ValuePart: part[:n]})
		}
	}
	return err
}

// connect returns the client to use for a key, which it checks.
func (s *service) connect(ctx context.Context, key []byte) (*client.Client, error) {
	if len(key) > kvstore.MaxKeySize {
		return nil, status.Errorf(codes.InvalidArgument, "a key of %d bytes; the limit is %d", len(key), kvstore.MaxKeySize)
	}
	return s.client(ctx)
}

func (s *service) Delete(ctx context.Context, request *tsgrpc.DeleteRequest) (*tsgrpc.DeleteResponse, error) {
	c, err := s.connect(ctx, request.GetKey())
	if err != nil {
		return nil, statusOf(err)
	}
	if keys := request.GetRange(); keys != nil {
		return &tsgrpc.DeleteResponse{}, statusOf(c.DeleteRange(ctx, bound(keys.GetInclusiveMin()), bound(keys.GetExclusiveMax())))
	}
	if len(request.GetKey()) == 0 {
		return nil, status.Error(codes.InvalidArgument, "a delete needs a key or a range")
	}
	version := &tsgrpc.GenerationAndTimestamp{Timestamp: s.clock.stamp()}
	if err := c.Delete(ctx, string(request.GetKey()), writeCondition(request.GetGenerationIfEqual())); err == nil {
		version.Generation = noValue
	} else if !errors.Is(err, kvstore.ErrConflict) {
		return nil, statusOf(err)
	}
	return &tsgrpc.DeleteResponse{GenerationAndTimestamp: version}, nil
}

func (s *service) List(request *tsgrpc.ListRequest, stream tsgrpc.KvStoreService_ListServer) error {
	c, err := s.client(stream.Context())
	q := kvstore.Query{Start: bound(request.GetRange().GetInclusiveMin()), End: bound(request.GetRange().GetExclusiveMax())}
	for more := true; more && err == nil; {
		var page kvstore.Page
		page, err = c.List(stream.Context(), q)
		for entries := page.Entries; len(entries) > 0 && err == nil; {
			response := new(tsgrpc.ListResponse)
			for size := 0; len(entries) > 0 && size < partSize; entries = entries[1:] {
				key := entries[0].Key[min(request.GetStripPrefixLength(), uint64(len(entries[0].Key))):]
				response.Entry, size = append(response.Entry, &tsgrpc.ListResponse_Entry{Key: []byte(key), Size: entries[0].Info.Size}), size+len(key)+32
			}
			err = stream.Send(response)
		}
		q.Start, more = page.Next, page.Next != ""
	}
	return statusOf(err)
}
