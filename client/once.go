package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Each write is applied once, whichever nodes fail meanwhile. It carries an identity, which its
// replicas record with it. If no answer comes, the client asks the key's primary whether the write
// was applied. A primary that says no also refuses the earlier attempts from then on, so the
// write can be sent again.

const (
	// doubtPatience is how long a write in doubt waits for its partition, as long as the cluster has a quorum.
	doubtPatience = 2 * time.Minute
	// resultLife is how long after it was sent a write's result is surely remembered. The nodes keep it for five minutes.
	resultLife = 4 * time.Minute
)

// lane carries one call at a time, so that a node need only remember the results of its latest.
type lane struct{ id, calls uint64 }

// lanes has those of a client that are idle.
type lanes struct {
	mu   sync.Mutex
	idle []lane
}

// take returns a lane whose count includes the caller's call.
func (l *lanes) take() (taken lane) {
	l.mu.Lock()
	if n := len(l.idle); n > 0 {
		taken, l.idle = l.idle[n-1], l.idle[:n-1]
	}
	l.mu.Unlock()
	if taken.id == 0 {
		taken.id = rand.Uint64() | 1
	}
	taken.calls++
	return taken
}

func (l *lanes) giveBack(taken lane) {
	l.mu.Lock()
	l.idle = append(l.idle, taken)
	l.mu.Unlock()
}

// attempt is one try at the writes of a call.
type attempt struct {
	// stamp lacks each write's index.
	stamp request.Attempt
	m     *clustermap.Map
	began time.Duration
}

func (a *attempt) stampOf(w *write) request.Attempt {
	stamp := a.stamp
	stamp.Index = w.index
	return stamp
}

// call runs attempts until each write has its result, and returns an error that cut them short.
func (c *Client) call(ctx context.Context, writes []write, try func(*routes, attempt) error) error {
	lane := c.lanes.take()
	stamp := request.Attempt{WriteID: request.WriteID{Lane: lane.id, Call: lane.calls}}
	for i := range writes {
		writes[i].index = uint32(i)
	}
	once := func(r *routes) error {
		if r.m == nil {
			return errForming
		}
		stamp.MapVersion = r.m.Version
		err := try(r, attempt{stamp, r.m, clock.Now()})
		stamp.Number++
		return err
	}
	failure := c.retry(ctx, once)
	for failure != nil && c.awaitsFailover(ctx, writes, failure) {
		failure = c.retry(ctx, once)
	}
	settled := true
	for i := range writes {
		w := &writes[i]
		if !w.done && w.doubt != nil {
			w.fail(nodeconn.OutcomeUnknown(cmp.Or(ctx.Err(), failure)))
		} else if !w.done {
			w.fail(failure)
		}
		settled = settled && w.doubt == nil
		w.doubt = nil
	}
	// A write that is still in doubt may yet arrive, and must not meet a later call on its lane.
	if settled {
		c.lanes.giveBack(lane)
	}
	return failure
}

// awaitsFailover reports, after a pause, whether a write in doubt is worth more patience than other calls have.
func (c *Client) awaitsFailover(ctx context.Context, writes []write, failure error) bool {
	m := c.routes.Load().m
	mayBeResolved := func(w write) bool {
		if w.done || w.doubt == nil || clock.Now()-w.doubt.began > doubtPatience {
			return false
		}
		return slices.ContainsFunc(m.Partitions[m.PartitionOf(w.Key)].Replicas, func(id clustermap.NodeID) bool { return m.Up(id) || m.Member(id).Durable })
	}
	hasQuorum := clock.Now()-time.Duration(c.leasedAt.Load()) < patience/2
	// A node that has too many sessions refuses a new one as full.
	mayPass := nodeconn.IsRetryable(failure) || errors.Is(failure, errLost) || errors.Is(failure, kvstore.ErrFull)
	if !hasQuorum || !mayPass || !slices.ContainsFunc(writes, mayBeResolved) {
		return false
	}
	select {
	case <-time.After(maxPause):
		return true
	case <-ctx.Done():
		return false
	case <-c.alive.Done():
		return false
	}
}

var (
	errRewound = fmt.Errorf("%w: a crash has lost some recent writes, and this may be one", kvstore.ErrOutcomeUnknown)
	errTooLate = fmt.Errorf("%w: the write was sent so long ago that the nodes may have forgotten it", kvstore.ErrOutcomeUnknown)
	errInDoubt = request.RetryError("the key's node lost its partition during the write")
)

// resolve asks a primary about those of the writes that are in doubt. Each is then done, or may be sent again, or has a refusal.
func (c *Client) resolve(ctx context.Context, s *nodeconn.Session, a attempt, writes []*write) error {
	var requests []request.Request
	var doubted []*write
	for _, w := range writes {
		if w.doubt != nil {
			requests = append(requests, &request.Resolve{Key: w.Key, Attempt: a.stampOf(w)})
			doubted = append(doubted, w)
		}
	}
	_, _, err := s.Call(ctx, requests, func(i int, reply request.Reply) error {
		w := doubted[i]
		switch {
		case reply.Err == nil:
			c.wrote(w.doubt.m.Version)
			w.done, w.err, w.generation, w.doubt = true, nil, reply.Info.Generation, nil
		case errors.Is(reply.Err, kvstore.ErrNotFound):
			w.clearDoubt(a.m)
		case nodeconn.IsRetryable(reply.Err):
			w.refusal = reply.Err
		case errors.Is(reply.Err, kvstore.ErrOutcomeUnknown):
			w.fail(reply.Err)
		default:
			w.fail(nodeconn.OutcomeUnknown(reply.Err))
		}
		return nil
	})
	return err
}

// clearDoubt is for a write of which its primary under m has no result. That proves nothing if results have been lost.
func (w *write) clearDoubt(m *clustermap.Map) {
	sentUnder := w.doubt.m
	startedAfresh := m.Cluster != sentUnder.Cluster || m.Partitions[m.PartitionOf(w.Key)].CreatedVersion > sentUnder.Version
	switch {
	case startedAfresh:
		w.doubt = nil
	case m.LastLossVersion > sentUnder.Version:
		w.fail(errRewound)
	case clock.Now()-w.doubt.began > resultLife:
		w.fail(errTooLate)
	default:
		w.doubt = nil
	}
}

// forward makes the one attempt at a put that another client's stamp names, for a node that has that client's value.
func (c *Client) forward(ctx context.Context, w write, stamp request.Attempt) (kvstore.Generation, error) {
	r := c.routes.Load()
	w.index = stamp.Index
	var err error
	if !w.done {
		err = r.onPrimary(ctx, r.partitionOf(w.Key), func(s *nodeconn.Session) error {
			return c.writeTo(ctx, s, attempt{stamp: stamp, m: r.m}, []*write{&w})
		})
	}
	switch {
	case w.done:
		return w.generation, w.err
	case w.doubt != nil:
		return kvstore.Generation{}, nodeconn.OutcomeUnknown(err)
	case nodeconn.IsRetryable(err), errors.Is(err, errLost):
		c.refresh()
		return kvstore.Generation{}, request.ErrMoved
	default:
		return kvstore.Generation{}, err
	}
}
