package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// routes is one version of the map, with the way to each node. It never changes.
type routes struct {
	// m is nil until the cluster has formed.
	m     *clustermap.Map
	nodes map[clustermap.NodeID]*nodeconn.Conn
	// primaries is nil for a partition whose primary is down.
	primaries []*nodeconn.Conn
	// onOneNode is whether all partitions have the same primary, which is up.
	onOneNode bool
	// gone is set if the store of the map has ended, and another has its address.
	gone error
	// witness is nil unless the whole cluster is one data folder.
	witness *witness
	// replaced is closed once there are newer routes.
	replaced chan struct{}
}

const errForming = request.RetryError("the node has not joined a cluster yet; see `rdram status`")

var (
	errLost       = fmt.Errorf("%w: every node that had these keys is down; see `rdram status`", kvstore.ErrDataLost)
	errGone       = fmt.Errorf("%w: every node has been restarted, as a new and empty cluster; connect again to use it", kvstore.ErrDataLost)
	errRolledBack = fmt.Errorf("%w: the node has been restarted on an older copy of its data folder; connect again to use that", kvstore.ErrDataLost)
)

func (r *routes) partitionOf(key string) int {
	if r.m == nil {
		return 0
	}
	return r.m.PartitionOf(key)
}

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

func (r *routes) primary(number int) (*nodeconn.Conn, error) {
	switch {
	case r.m == nil:
		return nil, errForming
	case r.gone != nil:
		return nil, r.gone
	case r.primaries[number] != nil:
		return r.primaries[number], nil
	case r.m.Live(&r.m.Partitions[number]) == 0:
		return nil, errLost
	default:
		return nil, request.RetryError("the key's node is down, and its backup has not taken over")
	}
}

// onPrimary runs work with a session of a partition's primary.
func (r *routes) onPrimary(ctx context.Context, number int, work func(*nodeconn.Session) error) error {
	keeper, err := r.primary(number)
	if err != nil {
		return err
	}
	return onNode(ctx, keeper, work)
}

func onNode(ctx context.Context, keeper *nodeconn.Conn, work func(*nodeconn.Session) error) error {
	s, err := keeper.Session(ctx)
	if err != nil {
		return err
	}
	defer s.Release()
	return work(s)
}

const (
	// patience is how long a call waits for a node or a failover, unless its context ends first.
	patience = 10 * time.Second
	// A failed try pauses, twice as long as the one before, within these bounds.
	minPause, maxPause = time.Millisecond, 50 * time.Millisecond
)

// retry runs try until it has a result that no other session or map would change. So
// try must skip whatever may have been applied already.
func (c *Client) retry(ctx context.Context, try func(*routes) error) error {
	var failingSince time.Time
	for pause, believeLoss := minPause, false; ; pause = min(2*pause, maxPause) {
		if err := ctx.Err(); err != nil {
			return err
		} else if c.alive.Err() != nil {
			return kvstore.ErrClosed
		}
		r := c.routes.Load()
		err := try(r)
		if err == nil {
			return nil
		}
		lost := errors.Is(err, errLost) && !believeLoss
		if !lost && !nodeconn.IsRetryable(err) {
			return err
		}
		if failingSince.IsZero() {
			failingSince = time.Now()
		} else if time.Since(failingSince) > patience {
			return err
		}
		refreshed, paused := c.refresh(), time.After(pause)
		if lost {
			// Only a fresh map shows that the keys are still lost.
			believeLoss, paused = true, nil
		} else {
			refreshed = nil
		}
		select {
		case <-r.replaced:
		case <-refreshed:
		case <-paused:
		case <-c.alive.Done():
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}

// withSession is retry for one key.
func (c *Client) withSession(ctx context.Context, key string, try func(*nodeconn.Session) error) error {
	return c.retry(ctx, func(r *routes) error { return r.onPrimary(ctx, r.partitionOf(key), try) })
}

// fanOut runs items on their primaries, all at once.
func fanOut[T any](ctx context.Context, r *routes, items []T, partitionOf func(T) int, run func(*nodeconn.Session, []T) error) error {
	if len(items) == 1 || len(items) > 1 && r.onOneNode {
		return r.onPrimary(ctx, partitionOf(items[0]), func(s *nodeconn.Session) error { return run(s, items) })
	}
	var unrouted error
	var keepers []*nodeconn.Conn
	shares := map[*nodeconn.Conn][]T{}
	for _, item := range items {
		keeper, err := r.primary(partitionOf(item))
		if err != nil {
			unrouted = worse(unrouted, err)
			continue
		} else if shares[keeper] == nil {
			keepers = append(keepers, keeper)
		}
		shares[keeper] = append(shares[keeper], item)
	}
	return worse(unrouted, onEach(ctx, keepers, func(i int, s *nodeconn.Session) error { return run(s, shares[keepers[i]]) }))
}

// onEach runs work with a session of each node, all at once.
func onEach(ctx context.Context, keepers []*nodeconn.Conn, work func(i int, s *nodeconn.Session) error) (failure error) {
	errs := make([]error, len(keepers))
	parallel.Each(len(keepers), func(i int) {
		errs[i] = onNode(ctx, keepers[i], func(s *nodeconn.Session) error { return work(i, s) })
	})
	for _, err := range errs {
		failure = worse(failure, err)
	}
	return failure
}

// worse returns the error that decides what a call does next. Lost keys count last, so that the others are finished first.
func worse(a, b error) error {
	if a == nil || b != nil && (errors.Is(a, errLost) || nodeconn.IsRetryable(a) && !errors.Is(b, errLost)) {
		return cmp.Or(b, a)
	}
	return a
}

// endsBatch returns the error of one group, if later groups would only wait for it again.
func endsBatch(err error) error {
	if errors.Is(err, errLost) {
		return nil
	}
	return err
}
