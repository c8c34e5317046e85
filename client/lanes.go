package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/random"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// A write through a failover
//
// If a primary dies after a write was sent to it, the client cannot tell whether the write was applied. Sending it
// again blindly could apply it twice, and so undo another client's later write. Giving up would leave that question to
// the user. This file answers it instead, much as RAMCloud's RIFL does.
//
// Every write has an identity: a lane, the number of a call on that lane, and the write's index in the call. A lane is
// a random number on which the client makes one call at a time. Each replica records a write's result together with the
// write, and keeps the results of each lane's latest call. So a backup that takes over knows the result of every write
// that it has.
//
// A call is a series of numbered attempts, each routed by the map that is current at its start:
//
//  1. The client sends the write to the key's primary. An answer normally ends the write. A refusal such as "moved" had
//     no effect, so the next attempt simply sends the write again.
//  2. If the session is lost before the answer comes, or the primary answers that it lost the partition meanwhile, the
//     write is in doubt. It is not sent again while it is.
//  3. The next attempt sends a Resolve request to whichever node is the primary by then. If that node has a result for
//     the identity, the write was applied, and that is its result.
//  4. If the node has none, it also promises that no earlier attempt will ever be applied, although one may still be
//     on its way. It keeps that promise by refusing lower attempt numbers. A later primary does not know those numbers,
//     and refuses every attempt that was routed by a map older than its own epoch.
//  5. The write is then out of doubt, and the same attempt sends it again.
//
// "No result" proves nothing if results may have been lost, to a crash or to age. The write then ends with
// [kvstore.ErrOutcomeUnknown], as it does if the call ends while it is in doubt. The lane of such a call is never used
// again, because the write may yet arrive, and must not meet a later call there.

const (
	// doubtTimeout is how long a write in doubt waits for its partition, as long as the cluster has a quorum.
	doubtTimeout = 2 * time.Minute
	// resultLifetime is how long after a write was sent its result is surely remembered. Nodes keep it for five minutes.
	resultLifetime = 4 * time.Minute
)

var (
	errLostInCrash = fmt.Errorf("%w: a crash has lost some recent writes, and this may be one", kvstore.ErrOutcomeUnknown)
	errTooLate     = fmt.Errorf("%w: the write was sent so long ago that the nodes may have forgotten it", kvstore.ErrOutcomeUnknown)
	errInDoubt     = request.RetryError("the key's node lost its partition during the write")
)

// lane carries one call at a time, so that a node need only remember the results of its latest.
type lane struct{ id, calls uint64 }

// lanePool has a client's idle lanes. A client has about as many lanes as it has ever had concurrent writing calls.
type lanePool struct {
	mu   sync.Mutex // guards idle
	idle []lane
}

// take returns an idle lane or a new one. Its count of calls includes the caller's.
func (l *lanePool) take() (taken lane) {
	l.mu.Lock()
	if n := len(l.idle); n > 0 {
		taken, l.idle = l.idle[n-1], l.idle[:n-1]
	}
	l.mu.Unlock()
	if taken.id == 0 {
		taken.id = random.ID()
	}
	taken.calls++
	return taken
}

// giveBack is only for a lane whose call has left no write in doubt.
func (l *lanePool) giveBack(taken lane) {
	l.mu.Lock()
	l.idle = append(l.idle, taken)
	l.mu.Unlock()
}

// attempt is one try at the writes of a call.
type attempt struct {
	// id is what the nodes are told, except for each write's own index.
	id request.Attempt
	// m is the map by which the attempt is routed, and began is its start by [clock.Now].
	m     *clustermap.Map
	began time.Duration
}

func (a *attempt) idOf(w *write) request.Attempt {
	id := a.id
	id.Index = w.index
	return id
}

// callOnLane runs attempts at writes as one call on a lane. Afterwards every write has its result. It returns the error
// that cut the attempts short, if any.
func (p *writeProtocol) callOnLane(ctx context.Context, writes []write, try func(*routes, attempt) error) error {
	lane := p.lanes.take()
	id := request.Attempt{WriteID: request.WriteID{Lane: lane.id, Call: lane.calls}}
	for i := range writes {
		writes[i].index = uint32(i)
	}
	nextAttempt := func(r *routes) error {
		if r.m == nil {
			return cmp.Or[error](r.gone, errForming)
		}
		id.MapVersion = r.m.Version
		err := try(r, attempt{id, r.m, clock.Now()})
		id.Number++
		return err
	}
	failure := p.router.withRoutes(ctx, nextAttempt)
	for failure != nil && p.pauseForFailover(ctx, writes, failure) {
		failure = p.router.withRoutes(ctx, nextAttempt)
	}
	anyInDoubt := false
	for i := range writes {
		w := &writes[i]
		if !w.done && w.doubt != nil {
			w.finish(nodeconn.OutcomeUnknown(cmp.Or(ctx.Err(), failure)))
		} else if !w.done {
			w.finish(failure)
		}
		anyInDoubt = anyInDoubt || w.doubt != nil
		w.doubt = nil
	}
	if !anyInDoubt {
		p.lanes.giveBack(lane)
	}
	return failure
}

// pauseForFailover reports whether a call that has failed should go on all the same, and pauses first if so. A write in
// doubt waits longer than other calls, while the cluster has a quorum and a replica of its key is up or may come back.
func (p *writeProtocol) pauseForFailover(ctx context.Context, writes []write, failure error) (goOn bool) {
	m := p.router.current.Load().m
	mayAnswer := func(id clustermap.NodeID) bool { return m.Up(id) || m.Member(id).Durable }
	mayBeResolved := func(w write) bool {
		return !w.done && w.doubt != nil && clock.Now()-w.doubt.began <= doubtTimeout &&
			slices.ContainsFunc(m.Partitions[m.PartitionOf(w.Key)].Replicas, mayAnswer)
	}
	hasQuorum := clock.Now()-time.Duration(p.router.leasedAt.Load()) < routeTimeout/2
	// A node that has too many sessions refuses a new one as full.
	mayPass := mayPassWithNewMap(failure) || errors.Is(failure, kvstore.ErrFull)
	if !hasQuorum || !mayPass || !slices.ContainsFunc(writes, mayBeResolved) {
		return false
	}
	select {
	case <-time.After(maxPause):
		return true
	case <-ctx.Done():
	case <-p.router.alive.Done():
	}
	return false
}

// resolveDoubts asks a primary about those of the writes that are in doubt. Unless it returns an error, each of them is
// then done, or may be sent again, or has a refusal and stays in doubt.
func (p *writeProtocol) resolveDoubts(ctx context.Context, s *nodeconn.Session, a attempt, writes []*write) error {
	var requests []request.Request
	var inDoubt []*write
	for _, w := range writes {
		if w.doubt != nil {
			requests = append(requests, &request.Resolve{Key: w.Key, Attempt: a.idOf(w)})
			inDoubt = append(inDoubt, w)
		}
	}
	_, _, err := s.Call(ctx, requests, func(i int, reply request.Reply) error {
		w := inDoubt[i]
		switch {
		case reply.Err == nil:
			p.unflushed.noteWrite(w.doubt.m.Version)
			w.generation, w.doubt = reply.Info.Generation, nil
			w.finish(nil)
		case errors.Is(reply.Err, kvstore.ErrNotFound):
			w.clearDoubt(a.m)
		case nodeconn.IsRetryable(reply.Err), errors.Is(reply.Err, kvstore.ErrOutcomeUnknown):
			w.answer(reply.Err)
		default:
			w.finish(nodeconn.OutcomeUnknown(reply.Err))
		}
		return nil
	})
	return err
}

// clearDoubt handles a write for which the primary under m has no result. The write may be sent again, unless its
// result may have been lost.
func (w *write) clearDoubt(m *clustermap.Map) {
	sentUnder := w.doubt.m
	// If the partition has since started empty, nothing is left of the earlier attempt, even if it was applied.
	startedEmpty := m.Cluster != sentUnder.Cluster || m.Partitions[m.PartitionOf(w.Key)].CreatedVersion > sentUnder.Version
	switch {
	case !startedEmpty && m.LastLossVersion > sentUnder.Version:
		w.finish(errLostInCrash)
	case !startedEmpty && clock.Now()-w.doubt.began > resultLifetime:
		w.finish(errTooLate)
	default:
		w.doubt = nil
	}
}

// forward makes a single attempt at a put, under another client's identity for it. A node calls this when it has that
// client's only copy of a value, and the key's partition has moved. Any retry is left to that client.
func (p *writeProtocol) forward(ctx context.Context, w write, id request.Attempt) (kvstore.Generation, error) {
	r := p.router.current.Load()
	w.index = id.Index
	var err error
	if !w.done {
		err = r.onPrimary(ctx, r.partitionOf(w.Key), func(s *nodeconn.Session) error {
			return p.writeTo(ctx, s, attempt{id: id, m: r.m}, []*write{&w})
		})
	}
	switch {
	case w.done:
		return w.generation, w.err
	case w.doubt != nil:
		err = nodeconn.OutcomeUnknown(err)
	case mayPassWithNewMap(err):
		p.router.refresh()
		err = request.ErrMoved
	}
	return kvstore.Generation{}, err
}
