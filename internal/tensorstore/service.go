// Package tensorstore serves a node's keys to stock TensorStore, by the protocol
// of its tsgrpc_kvstore driver.
//
// A failed condition is an answer, not an error. A write is stored only after
// its stream has ended cleanly. No client touches the node's memory itself, so
// what a call holds is freed as soon as the call ends.
package tensorstore

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/engine"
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
	engine *engine.Engine
	clock  clock
}

// NewService returns the service for clients whose clocks are at most skew behind.
func NewService(e *engine.Engine, skew time.Duration) tsgrpc.KvStoreServiceServer {
	return &service{engine: e, clock: clock{skew: skew, now: time.Now}}
}

func (s *service) Read(request *tsgrpc.ReadRequest, stream tsgrpc.KvStoreService_ReadServer) error {
	terms, err := readTerms(request)
	if err != nil {
		return err
	}
	if err := checkKey(request.GetKey()); err != nil {
		return err
	}
	version := &tsgrpc.GenerationAndTimestamp{Generation: noValue, Timestamp: s.clock.stamp()}
	response := &tsgrpc.ReadResponse{GenerationAndTimestamp: version, State: tsgrpc.ReadResponse_MISSING}
	pinned, found := s.engine.Pin(string(request.GetKey()))
	if !found {
		return stream.Send(response)
	}
	// Send has made its copy when it returns.
	defer s.engine.Unpin(pinned)
	version.Generation, response.State = encodeGeneration(pinned.Info.Generation), tsgrpc.ReadResponse_VALUE
	offset, length, err := terms.Select(pinned.Info.Size, pinned.Info.Generation)
	if errors.Is(err, kvstore.ErrConflict) {
		response.State = tsgrpc.ReadResponse_UNSPECIFIED
	} else if err != nil {
		return statusOf(err)
	}
	// The first message has data too: TensorStore forgets the state of one that has none.
	for rest := pinned.Value[offset:][:length]; ; response = new(tsgrpc.ReadResponse) {
		n := min(len(rest), partSize)
		response.ValuePart, rest = rest[:n], rest[n:]
		if err := stream.Send(response); err != nil || len(rest) == 0 {
			return err
		}
	}
}

func (s *service) Delete(ctx context.Context, request *tsgrpc.DeleteRequest) (*tsgrpc.DeleteResponse, error) {
	if keys := request.GetRange(); keys != nil {
		return &tsgrpc.DeleteResponse{}, s.deleteRange(ctx, string(keys.GetInclusiveMin()), string(keys.GetExclusiveMax()))
	}
	if len(request.GetKey()) == 0 {
		return nil, status.Error(codes.InvalidArgument, "a delete needs a key or a range")
	}
	if err := checkKey(request.GetKey()); err != nil {
		return nil, err
	}
	version := &tsgrpc.GenerationAndTimestamp{Timestamp: s.clock.stamp()}
	if err := s.engine.Delete(string(request.GetKey()), writeTerms(request.GetGenerationIfEqual())); err == nil {
		version.Generation = noValue
	} else if !errors.Is(err, kvstore.ErrConflict) {
		return nil, statusOf(err)
	}
	return &tsgrpc.DeleteResponse{GenerationAndTimestamp: version}, nil
}

func (s *service) deleteRange(ctx context.Context, start, end string) error {
	for ctx.Err() == nil {
		if start = s.engine.DeleteRange(start, end); start == "" {
			return nil
		}
	}
	return statusOf(ctx.Err())
}

func (s *service) List(request *tsgrpc.ListRequest, stream tsgrpc.KvStoreService_ListServer) error {
	q := kvstore.Query{Start: string(request.GetRange().GetInclusiveMin()), End: string(request.GetRange().GetExclusiveMax())}
	for {
		response, size := new(tsgrpc.ListResponse), 0
		q.Start = s.engine.List(q, func(entry kvstore.Entry) bool {
			if size += len(entry.Key); size > partSize {
				return false
			}
			key := entry.Key[min(request.GetStripPrefixLength(), uint64(len(entry.Key))):]
			response.Entry = append(response.Entry, &tsgrpc.ListResponse_Entry{Key: []byte(key), Size: entry.Info.Size})
			return true
		})
		if err := stream.Send(response); err != nil || q.Start == "" {
			return err
		}
	}
}
