package node

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

const (
	// maxWatchBytes is for the whole node. A watch takes watchBytes beside its key.
	maxWatchBytes        = 64 << 20
	maxSessionWatchBytes = maxWatchBytes / 4
	watchBytes           = 512
)

func (v service) Watch(stream proto.Node_WatchServer) error {
	var secret transport.Secret
	for _, text := range metadata.ValueFromIncomingContext(stream.Context(), grpcpath.SecretHeader) {
		copy(secret[:], text)
	}
	n := v.node
	n.mu.Lock()
	s := n.sessions[secret]
	n.mu.Unlock()
	if s == nil || s.watched.Swap(true) {
		return status.Error(codes.Unauthenticated, "no session is waiting for this stream")
	}
	w := &watches{node: n, session: s, live: map[uint64]*store.Waiter{}, wake: make(chan struct{}, 1)}
	// Only returning interrupts a stream's Recv and Send, so those run apart.
	n.background.Go(func() { s.end(w.receive(stream)) })
	n.background.Go(func() { s.end(w.send(stream)) })
	<-s.alive.Done()
	return status.Error(codes.Aborted, context.Cause(s.alive).Error())
}

// watches is one session's. Each lasts, and counts, until its client cancels it, even after its answer.
type watches struct {
	node *Node
	*session
	// These two are the receiving goroutine's.
	live  map[uint64]*store.Waiter
	bytes int64

	mu sync.Mutex
	// unsent has answers by their ids. A cancel removes its own, so there are no more than watches.
	unsent map[uint64]error
	wake   chan struct{}
}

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

func (w *watches) begin(watch *proto.Watch) error {
	n, id, key := w.node, watch.GetId(), string(watch.GetKey())
	var seen kvstore.Generation
	if w.live[id] != nil || len(w.live) >= request.MaxWatches || len(key) > kvstore.MaxKeySize || copy(seen[:], watch.GetGeneration()) != len(seen) {
		return fmt.Errorf("%w: a watch is wrong, or one too many", wire.ErrMalformed)
	}
	w.live[id] = new(store.Waiter)
	if err := w.grant.May(auth.ReadOnly, key); err != nil {
		w.answer(id, n.refuse(refusedAccess, w.peer, err))
		return nil
	} else if w.bytes+costOf(key) > maxSessionWatchBytes {
		w.answer(id, n.refuse(refusedWaiting, w.peer, fmt.Errorf("%w: this session's waits have reached their limit of %d MiB", kvstore.ErrFull, maxSessionWatchBytes>>20)))
		return nil
	} else if n.watchedBytes.Add(costOf(key)) > maxWatchBytes {
		n.watchedBytes.Add(-costOf(key))
		w.answer(id, n.refuse(refusedWaiting, w.peer, fmt.Errorf("%w: its clients' waits have reached their limit of %d MiB", kvstore.ErrFull, maxWatchBytes>>20)))
		return nil
	}
	w.bytes += costOf(key)
	*w.live[id] = store.Waiter{Key: key, Changed: func() { w.answer(id, nil) }}
	// In this order, no change falls between the look and the watch.
	n.store.AddWaiter(w.live[id])
	pinned, err := n.replicator.Primary.Pin(store.NewWait(w.alive), key, store.ReadSpec{})
	if pinned.Unpin(); err != nil && !errors.Is(err, kvstore.ErrNotFound) || pinned.Info.Generation != seen {
		w.answer(id, nil)
	}
	return nil
}

func costOf(key string) int64 { return watchBytes + int64(len(key)) }

func (w *watches) cancel(id uint64) {
	if waiter := w.live[id]; waiter != nil && waiter.Changed != nil {
		w.node.store.RemoveWaiter(waiter)
		w.bytes -= costOf(waiter.Key)
		w.node.watchedBytes.Add(-costOf(waiter.Key))
	}
	delete(w.live, id)
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.unsent, id)
}

func (w *watches) answer(id uint64, refusal error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unsent == nil {
		w.unsent = map[uint64]error{}
	}
	w.unsent[id] = refusal
	parallel.Wake(w.wake)
}

func (w *watches) send(stream proto.Node_WatchServer) error {
	for {
		select {
		case <-w.wake:
		case <-w.alive.Done():
			return nil
		}
		w.mu.Lock()
		answers := w.unsent
		w.unsent = nil
		w.mu.Unlock()
		for id, refusal := range answers {
			if stream.Send(&proto.WatchResponse{Id: id, Reply: (&request.Reply{Err: refusal}).Append(nil)}) != nil {
				return transport.ErrPeerGone
			}
		}
	}
}
