package node

import (
	"errors"
	"fmt"
	"sync"

	"google.golang.org/grpc/metadata"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

const (
	// These bound the cost of the watches of the whole node, and of one session.
	maxWatchBytes        = 64 << 20
	maxSessionWatchBytes = maxWatchBytes / 4
)

// watchCost is about how much memory the watch of a key takes.
func watchCost(key string) int64 { return 512 + int64(len(key)) }

// Watch serves a session's stream of watches. They have a stream of their own so that they take no slot of the link.
func (v service) Watch(stream proto.Node_WatchServer) error {
	var secret transport.Secret
	for _, text := range metadata.ValueFromIncomingContext(stream.Context(), grpcpath.SecretHeader) {
		copy(secret[:], text)
	}
	s := v.node.sessions.find(secret)
	if s == nil || !s.hasWatches.CompareAndSwap(false, true) {
		return errNoSession
	}
	w := &watches{node: v.node, session: s, live: map[uint64]func(){}, unsent: map[uint64]error{}, wake: make(chan struct{}, 1)}
	v.node.background.Go(func() { s.end(w.receive(stream)) })
	v.node.background.Go(func() { s.end(w.send(stream, s.protocol)) })
	return awaitEnd(s)
}

// watches has one session's watches. A watch asks to be told when a key no longer has a given generation. Its answer only tells
// the client to look again, so a needless answer does no harm. A watch lasts, and counts toward the limits, until the client
// cancels it, even after its answer.
type watches struct {
	node    *Node
	session *session
	// Only the receiving goroutine uses these two. live has, by ID, the function that ends each watch.
	live  map[uint64]func()
	bytes int64
	// wake tells the sending goroutine that there are answers.
	wake chan struct{}

	// mu guards unsent, which has for each ID nil or the reason for its refusal. A cancel removes the watch's answer, so there are
	// never more answers than watches.
	mu     sync.Mutex
	unsent map[uint64]error
}

// receive begins and cancels watches until the stream ends, and then cancels all.
func (w *watches) receive(stream proto.Node_WatchServer) error {
	defer func() {
		for id := range w.live {
			w.cancel(id)
		}
	}()
	for {
		req, err := stream.Recv()
		if err != nil {
			return transport.ErrPeerGone
		}
		for _, id := range req.GetCancel() {
			w.cancel(id)
		}
		for _, watch := range req.GetBegin() {
			if err := w.begin(watch); err != nil {
				return err
			}
		}
	}
}

// begin starts a watch, or answers it with a refusal. Its error ends the session.
func (w *watches) begin(watch *proto.Watch) error {
	id, key, seen := watch.GetId(), string(watch.GetKey()), watch.GetGeneration()
	if w.live[id] != nil || len(w.live) >= request.MaxWatches || len(key) > kvstore.MaxKeySize || len(seen) < len(kvstore.Generation{}) {
		return fmt.Errorf("%w: a watch is wrong, or one too many", wire.ErrMalformed)
	}
	if refusal := w.admit(key); refusal != nil {
		w.live[id] = func() {} // A watch that was refused keeps its ID, but has nothing to undo.
		w.answer(id, refusal)
		return nil
	}
	// The waiter is registered before the key is read, so that no change falls between the two.
	stop := w.node.store.OnChange(key, func() { w.answer(id, nil) })
	w.live[id] = func() {
		stop()
		w.bytes -= watchCost(key)
		w.node.watchedBytes.Add(-watchCost(key))
	}
	pinned, err := w.node.replicator.Primary.Pin(store.NewWait(w.session.alive), key, store.ReadSpec{})
	pinned.Unpin()
	if err != nil && !errors.Is(err, kvstore.ErrNotFound) || !request.SameWrite(pinned.Info.Generation, kvstore.Generation(seen)) {
		w.answer(id, nil)
	}
	return nil
}

// admit checks that the session may watch a key, and counts the watch toward the limits.
func (w *watches) admit(key string) error {
	if err := w.session.grant.May(auth.ReadOnly, key); err != nil {
		return w.session.refuse(monitor.RefusedAccess, err)
	}
	const format = "%w: %s waits have reached their limit of %d MiB"
	cost := watchCost(key)
	if w.bytes+cost > maxSessionWatchBytes {
		return w.session.refuse(monitor.RefusedWaiting, fmt.Errorf(format, kvstore.ErrFull, "this session's", maxSessionWatchBytes>>20))
	}
	if total := w.node.watchedBytes.Add(cost); total > maxWatchBytes {
		w.node.watchedBytes.Add(-cost)
		return w.session.refuse(monitor.RefusedWaiting, fmt.Errorf(format, kvstore.ErrFull, "its clients'", maxWatchBytes>>20))
	}
	w.bytes += cost
	return nil
}

// cancel ends a watch, if there is one with that ID.
func (w *watches) cancel(id uint64) {
	if end := w.live[id]; end != nil {
		end()
	}
	delete(w.live, id)
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.unsent, id)
}

// answer queues a watch's answer. It never blocks, because the store calls it during a write.
func (w *watches) answer(id uint64, refusal error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unsent[id] = refusal
	parallel.Wake(w.wake)
}

// send sends the queued answers until the session ends.
func (w *watches) send(stream proto.Node_WatchServer, v compat.Version) error {
	for {
		select {
		case <-w.wake:
		case <-w.session.alive.Done():
			return nil
		}
		w.mu.Lock()
		answers := w.unsent
		w.unsent = map[uint64]error{}
		w.mu.Unlock()
		for id, refusal := range answers {
			reply := (&request.Reply{Err: refusal}).Append(nil, v)
			if err := stream.Send(&proto.WatchResponse{Id: id, Reply: reply}); err != nil {
				return transport.ErrPeerGone
			}
		}
	}
}
