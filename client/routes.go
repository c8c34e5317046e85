package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// router finds the node of each key. It holds the current [routes], which calls load without a lock and which only the
// [mapFollower] replaces.
//
// The routes may be out of date at any time. That is safe, because a node refuses the keys that it does not serve. A
// call that is refused, or that cannot reach its node, asks for a refresh of the map and tries again.
type router struct {
	current atomic.Pointer[routes]
	// alive ends when the client is closed.
	alive context.Context
	// wake asks the follower for a refresh. refreshed is closed at the end of the next refresh that begins.
	wake      chan struct{}
	refreshed atomic.Pointer[chan struct{}]
	// leasedAt is when a node last answered that it has a lease, by [clock.Now]. The cluster had a quorum then.
	leasedAt atomic.Int64
}

// init starts the router with no map.
func (rt *router) init(alive context.Context) {
	rt.alive, rt.wake = alive, make(chan struct{}, 1)
	rt.current.Store(&routes{nodes: map[clustermap.NodeID]*nodeconn.Conn{}, replaced: make(chan struct{})})
	rt.refreshed.Store(new(make(chan struct{})))
}

// publish replaces the routes, and wakes the calls that wait for new ones.
func (rt *router) publish(next *routes) {
	next.replaced = make(chan struct{})
	old := rt.current.Swap(next)
	close(old.replaced)
}

// refresh asks the follower to fetch the map, and returns a channel that is closed once it has tried.
func (rt *router) refresh() <-chan struct{} {
	done := *rt.refreshed.Load()
	parallel.Wake(rt.wake)
	return done
}

// onLease is called with each read lease of any session, and with nil while a node is slow. It asks for a refresh if
// the node has a newer map, is silent, or has lost its own lease.
func (rt *router) onLease(lease *proto.Lease) {
	r := rt.current.Load()
	// The folder is compared because a node that has just left the cluster still renews its leases.
	if r.rollback.watches(lease.GetFolder()) {
		r.rollback.noteSaved(lease.GetSavedChanges())
	}
	if lease.GetNanos() == 0 || r.m == nil || lease.GetMapVersion() > r.m.Version {
		rt.refresh()
	}
}

const (
	// routeTimeout is how long a call waits for a node or a failover, unless its context ends first.
	routeTimeout = 10 * time.Second
	// minPause and maxPause are the first and the longest pause between the tries of a call.
	minPause, maxPause = time.Millisecond, 50 * time.Millisecond
)

// withRoutes calls try with the current routes, again and again, until it has a result that no other session or map
// would change, or has failed for routeTimeout. try must skip any write that may have been applied already.
//
// If ctx ends first, the error also says why the earlier tries failed.
func (rt *router) withRoutes(ctx context.Context, try func(*routes) error) error {
	var failingSince time.Time
	var lastFailure error
	var lossChecked bool
	pauses := retry.NewBackoff(minPause, maxPause)
	for {
		switch {
		case ctx.Err() != nil && lastFailure != nil:
			return fmt.Errorf("%w: %w", lastFailure, ctx.Err())
		case ctx.Err() != nil:
			return ctx.Err()
		case rt.alive.Err() != nil:
			return kvstore.ErrClosed
		}
		r := rt.current.Load()
		err := try(r)
		if err == nil {
			return nil
		}
		if lastFailure != nil && ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			// The earlier failure would tell the caller that nothing was applied, so only its text is kept.
			return fmt.Errorf("%w; the try before failed with: %s", err, lastFailure.Error())
		}
		// Only a fresh map shows that keys are still lost, so the first such error waits for one.
		checkLoss := errors.Is(err, errAllReplicasDown) && !lossChecked
		if !checkLoss && !nodeconn.IsRetryable(err) {
			return err
		}
		if failingSince.IsZero() {
			failingSince = time.Now()
		} else if time.Since(failingSince) > routeTimeout || refusesFailover(ctx, err) {
			return err
		}
		lastFailure = err
		// Every failure asks for a new map. New routes end the pause early.
		refreshed := rt.refresh()
		paused := time.After(pauses.NextBackOff())
		if checkLoss {
			lossChecked, paused = true, nil
		} else {
			refreshed = nil
		}
		select {
		case <-r.replaced:
		case <-refreshed:
		case <-paused:
		case <-rt.alive.Done():
		case <-ctx.Done():
		}
	}
}

// withSession is withRoutes for one key. It calls try with a session of the key's primary.
func (rt *router) withSession(ctx context.Context, key string, try func(*nodeconn.Session) error) error {
	return rt.withRoutes(ctx, func(r *routes) error { return r.onPrimary(ctx, r.partitionOf(key), try) })
}

// routes is one version of the cluster map, with a connection to each node. It does not change once calls can see it.
type routes struct {
	// m is nil until the cluster has formed.
	m *clustermap.Map
	// nodes has a connection for each node that is up.
	nodes map[clustermap.NodeID]*nodeconn.Conn
	// primaries has the connection for each partition, or nil if the partition's primary is down.
	primaries []*nodeconn.Conn
	// onOneNode is whether all partitions have the same primary, which is up.
	onOneNode bool
	// gone is the error of all calls if the cluster of m has ended, and another store has its addresses. While the client is
	// out of range, it is the error of all calls of the private protocol.
	gone error
	// stable is nil unless the client is out of range. m and nodes may then be out of date for good.
	stable *stableView
	// rollback is nil unless the whole cluster is one data folder.
	rollback *rollbackDetector
	// replaced is closed once there are newer routes.
	replaced chan struct{}
}

const errForming = request.RetryError("the node has not joined a cluster yet; see `rdram status`")

var errAllReplicasDown = fmt.Errorf("%w: every node that had these keys is down; see `rdram status`", kvstore.ErrDataLost)

// clusterMap returns the map, or the reason why the client has none that it may use.
func (r *routes) clusterMap() (*clustermap.Map, error) {
	switch {
	case r.stable != nil:
		return nil, r.gone
	case r.m == nil:
		return nil, errForming
	default:
		return r.m, nil
	}
}

// partitionOf returns 0 if there is no map yet, and leaves it to primary to report that.
func (r *routes) partitionOf(key string) int {
	if r.m == nil {
		return 0
	}
	return r.m.PartitionOf(key)
}

// policyOf returns a key's policy, or the zero policy if there is no map yet.
func (r *routes) policyOf(key string) clustermap.Policy {
	if r.m == nil {
		return clustermap.Policy{}
	}
	return r.m.Policies.Of(key)
}

func (r *routes) refusesArrays(key string) bool {
	p := r.policyOf(key)
	return p.RefusesArrays()
}

// primary returns the connection to a partition's primary, or the reason why there is none.
func (r *routes) primary(partition int) (*nodeconn.Conn, error) {
	switch {
	case r.gone != nil:
		return nil, r.gone
	case r.m == nil:
		return nil, errForming
	case r.primaries[partition] != nil:
		return r.primaries[partition], nil
	case r.m.Live(&r.m.Partitions[partition]) == 0:
		return nil, errAllReplicasDown
	default:
		return nil, request.RetryError("the key's node is down, and its backup has not taken over")
	}
}

// allPrimaries returns each node that is a primary, once. It fails if any partition has none.
func (r *routes) allPrimaries() (conns []*nodeconn.Conn, err error) {
	seen := map[*nodeconn.Conn]bool{}
	// Routes with no partitions ask for partition 0, to get the error that says why.
	for partition := range max(len(r.primaries), 1) {
		conn, err := r.primary(partition)
		if err != nil {
			return nil, err
		} else if !seen[conn] {
			seen[conn], conns = true, append(conns, conn)
		}
	}
	return conns, nil
}

// onPrimary runs work with a session of a partition's primary.
func (r *routes) onPrimary(ctx context.Context, partition int, work func(*nodeconn.Session) error) error {
	conn, err := r.primary(partition)
	if err != nil {
		return err
	}
	return onNode(ctx, conn, work)
}

// onNode runs work with a session of one node. To keep the session afterwards, work must retain it.
func onNode(ctx context.Context, conn *nodeconn.Conn, work func(*nodeconn.Session) error) error {
	s, err := conn.Session(ctx)
	if err != nil {
		return err
	}
	defer s.Release()
	return work(s)
}

// onEach runs work with a session of each node, all at once. It returns the worst of the errors.
func onEach(ctx context.Context, conns []*nodeconn.Conn, work func(i int, s *nodeconn.Session) error) error {
	errs := make([]error, len(conns))
	parallel.Each(len(conns), func(i int) {
		errs[i] = onNode(ctx, conns[i], func(s *nodeconn.Session) error { return work(i, s) })
	})
	return worst(errs)
}

// fanOut groups items by their primaries, and runs all the groups at once. An item whose partition has no primary does
// not keep the others from running. It returns the worst of the errors.
func fanOut[T any](ctx context.Context, r *routes, items []T, partitionOf func(T) int, run func(*nodeconn.Session, []T) error) error {
	if len(items) == 1 || len(items) > 1 && r.onOneNode {
		return r.onPrimary(ctx, partitionOf(items[0]), func(s *nodeconn.Session) error { return run(s, items) })
	}
	var unrouted error
	var conns []*nodeconn.Conn
	groups := map[*nodeconn.Conn][]T{}
	for _, item := range items {
		conn, err := r.primary(partitionOf(item))
		if err != nil {
			unrouted = worse(unrouted, err)
			continue
		} else if groups[conn] == nil {
			conns = append(conns, conn)
		}
		groups[conn] = append(groups[conn], item)
	}
	return worse(unrouted, onEach(ctx, conns, func(i int, s *nodeconn.Session) error { return run(s, groups[conns[i]]) }))
}

// worse returns the error that decides what a call does next. A final error wins over one that is worth a retry.
// errAllReplicasDown loses to both, so that the call first finishes the keys that can still be reached.
func worse(a, b error) error {
	if a == nil || errors.Is(a, errAllReplicasDown) || nodeconn.IsRetryable(a) && !errors.Is(b, errAllReplicasDown) {
		return cmp.Or(b, a)
	}
	return a
}

// worst is worse for any number of errors.
func worst(errs []error) (failure error) {
	for _, err := range errs {
		failure = worse(failure, err)
	}
	return failure
}

// endsBatch returns the error of one group of a batch, if the later groups would only wait for the same error again.
// Lost keys take no waiting, and the later groups may have other keys.
func endsBatch(err error) error {
	if errors.Is(err, errAllReplicasDown) {
		return nil
	}
	return err
}

// mayPassWithNewMap reports whether an error comes from the routes or the session, and so may end with newer ones.
func mayPassWithNewMap(err error) bool {
	return nodeconn.IsRetryable(err) || errors.Is(err, errAllReplicasDown)
}
