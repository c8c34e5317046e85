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
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// watches has a session's waits for keys to change. They travel on a gRPC stream of their own, so that a wait takes none
// of the path's slots, and slows no other call. The stream and its two goroutines start at the first watch.
type watches struct {
	start   sync.Once
	running sync.WaitGroup
	// wake tells the sending goroutine that there is something to send.
	wake chan struct{}

	mu sync.Mutex // guards the fields below
	// answers has a channel for each watch under way, by its ID.
	answers map[uint64]chan error
	// begin and cancel have the new and the ended watches that the node has yet to be told of.
	begin  map[uint64]*proto.Watch
	cancel []uint64
}

// watchesPerMessage keeps a message within gRPC's limit on its size.
const watchesPerMessage = 512

// Watch returns nil once key may no longer have the generation seen, or when stop is closed. The caller must then look
// at the key again.
func (s *Session) Watch(ctx context.Context, key string, seen kvstore.Generation, stop <-chan struct{}) error {
	w, id := &s.watches, s.NewHandle()
	answer, err := w.add(&proto.Watch{Id: id, Key: []byte(key), Generation: seen[:]})
	if err != nil {
		return err
	}
	defer w.end(id)
	w.start.Do(func() { w.running.Go(func() { s.Control.End(s.sendWatches()) }) })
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

// add queues a watch for the node, and returns the channel of its answer.
func (w *watches) add(watch *proto.Watch) (<-chan error, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.answers) >= request.MaxWatches {
		return nil, fmt.Errorf("%w: a client may wait for %d of a node's keys at once", kvstore.ErrFull, request.MaxWatches)
	}
	answer := make(chan error, 1)
	w.answers[watch.GetId()], w.begin[watch.GetId()] = answer, watch
	parallel.Wake(w.wake)
	return answer, nil
}

// end forgets a watch, and cancels it at the node if it has been sent.
func (w *watches) end(id uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.begin[id] == nil {
		w.cancel = append(w.cancel, id)
		parallel.Wake(w.wake)
	}
	delete(w.answers, id)
	delete(w.begin, id)
}

// close waits for the stream's goroutines. The session must have ended, which is what stops them.
func (w *watches) close() {
	w.start.Do(func() {}) // so that no later watch starts them
	w.running.Wait()
}

// sendWatches opens the stream, and sends what is queued until the session ends.
func (s *Session) sendWatches() error {
	w, alive := &s.watches, s.Control.Alive
	stream, err := s.Control.Node.Watch(metadata.AppendToOutgoingContext(alive, grpcpath.SecretHeader, string(s.Control.Secret[:])))
	if err != nil {
		return control.PlainError(err)
	}
	w.running.Go(func() { s.Control.End(w.receive(stream, s.Control.Protocol)) })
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

// receive passes the node's answers to their watches, until the stream fails.
func (w *watches) receive(stream proto.Node_WatchClient, v compat.Version) error {
	for {
		response, err := stream.Recv()
		if err != nil {
			return control.PlainError(err)
		}
		var reply request.Reply
		if _, err := reply.Decode(response.GetReply(), v); err != nil {
			return err
		}
		w.mu.Lock()
		select {
		case w.answers[response.GetId()] <- reply.Err:
		default: // the watch has ended, or has an answer already
		}
		w.mu.Unlock()
	}
}
