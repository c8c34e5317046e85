package nodeconn

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc/metadata"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/request"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// watches has a stream of its own, so that a wait takes none of the path's slots, and slows no other call.
type watches struct {
	mu sync.Mutex
	// wake is nil until the stream is needed.
	wake    chan struct{}
	answers map[uint64]chan error
	// These two are yet to be sent.
	begin   map[uint64]*proto.Watch
	cancel  []uint64
	running sync.WaitGroup
}

// watchesPerMessage keeps one within gRPC's limit.
const watchesPerMessage = 512

// Watch returns nil once key may no longer have the generation seen, or when stop is closed.
func (s *Session) Watch(ctx context.Context, key string, seen kvstore.Generation, stop <-chan struct{}) error {
	id := s.NewHandle()
	answer, err := s.beginWatch(&proto.Watch{Id: id, Key: []byte(key), Generation: seen[:]})
	if err != nil {
		return err
	}
	defer s.watches.end(id)
	select {
	case err := <-answer:
		return err
	case <-stop:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-s.Control.Alive.Done():
		return s.Fail(ctx, context.Cause(s.Control.Alive))
	}
}

func (s *Session) beginWatch(watch *proto.Watch) (<-chan error, error) {
	w := &s.watches
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.answers) >= request.MaxWatches {
		return nil, fmt.Errorf("%w: a client may wait for %d of a node's keys at once", kvstore.ErrFull, request.MaxWatches)
	} else if w.wake == nil && s.Control.Alive.Err() == nil {
		w.wake, w.answers, w.begin = make(chan struct{}, 1), map[uint64]chan error{}, map[uint64]*proto.Watch{}
		w.running.Go(func() { s.Control.End(s.sendWatches()) })
	} else if w.wake == nil {
		return nil, nil
	}
	answer := make(chan error, 1)
	w.answers[watch.GetId()], w.begin[watch.GetId()] = answer, watch
	w.nudge()
	return answer, nil
}

func (w *watches) end(id uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.begin[id] == nil {
		w.cancel = append(w.cancel, id)
		w.nudge()
	}
	delete(w.answers, id)
	delete(w.begin, id)
}

func (w *watches) nudge() {
	parallel.Wake(w.wake)
}

// close follows the session's end.
func (w *watches) close() {
	w.mu.Lock()
	started := w.wake != nil
	w.mu.Unlock()
	if started {
		w.running.Wait()
	}
}

func (s *Session) sendWatches() error {
	w, alive := &s.watches, s.Control.Alive
	stream, err := s.Control.Node.Watch(metadata.AppendToOutgoingContext(alive, grpcpath.SecretHeader, string(s.Control.Secret[:])))
	if err != nil {
		return control.PlainError(err)
	}
	w.running.Go(func() { s.Control.End(w.receive(stream)) })
	for {
		select {
		case <-w.wake:
		case <-alive.Done():
			return nil
		}
		w.mu.Lock()
		begin, cancel := slices.Collect(maps.Values(w.begin)), w.cancel
		clear(w.begin)
		w.cancel = nil
		w.mu.Unlock()
		for ; len(begin)+len(cancel) > 0; cancel = nil {
			n := min(len(begin), watchesPerMessage)
			_ = stream.Send(&proto.WatchRequest{Cancel: cancel, Begin: begin[:n]}) // Recv reports the reason for a failure
			begin = begin[n:]
		}
	}
}

func (w *watches) receive(stream proto.Node_WatchClient) error {
	for {
		response, err := stream.Recv()
		if err != nil {
			return control.PlainError(err)
		}
		var reply request.Reply
		if _, err := reply.Decode(response.GetReply()); err != nil {
			return err
		}
		w.mu.Lock()
		select {
		case w.answers[response.GetId()] <- reply.Err:
		default:
		}
		w.mu.Unlock()
	}
}
