package kvcache

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// probePause is the pause between two probes of a node that has failed.
const probePause = 50 * time.Millisecond

var errNodeDown = fmt.Errorf("%w: a block's node is down; see `rdram status`", kvstore.ErrUnavailable)

// outages is a circuit breaker for each node. The cluster takes more than a lease to mark a node as down, and every call
// meanwhile would wait for it. So once one call has found a node out of reach, the others leave it out, and a goroutine probes it.
type outages struct {
	*access

	// mu guards failed, which has the error of each node that is being probed.
	mu     sync.Mutex
	failed map[clustermap.NodeID]error
}

// isOutOfReach reports whether an error says that a node does not answer, or does not serve.
func isOutOfReach(err error) bool {
	return errors.Is(err, kvstore.ErrUnavailable) || errors.Is(err, kvstore.ErrOutcomeUnknown) || errors.Is(err, context.DeadlineExceeded)
}

// note takes the result of a call to a node about a key. If that shows the node to be out of reach, and the end of ctx is not to
// blame, note starts to probe the node and returns the error of its outage.
func (o *outages) note(ctx context.Context, id clustermap.NodeID, key string, result error) error {
	if !isOutOfReach(result) || ctx.Err() != nil {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.failed[id] == nil {
		o.failed[id] = fmt.Errorf("%w: a block's node is out of reach: %s", kvstore.ErrUnavailable, result.Error())
		go o.probe(id, strings.Clone(key))
	}
	return o.failed[id]
}

// probe ends a node's outage once calls need not wait for it any more, or the cache is closed.
func (o *outages) probe(id clustermap.NodeID, key string) {
	for o.alive.Err() == nil && o.isInTheWay(id, key) {
		_ = retry.Sleep(o.alive, probePause) // the loop notices the end of the context
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.failed, id)
}

// isInTheWay reports whether the map has a node as up, although it does not answer, or is the primary of a key and does not serve it.
func (o *outages) isInTheWay(id clustermap.NodeID, key string) bool {
	m, err := o.nodes.Map()
	if err != nil || !m.Up(id) {
		return false
	}
	if err := o.ping(o.alive, id); isOutOfReach(err) || primaryOf(m, key) != id {
		return isOutOfReach(err)
	}
	ctx, cancel := o.exchange(o.alive, 1)
	defer cancel()
	return isOutOfReach(o.stored.Read(ctx, []compound.Read{{Key: key, InfoOnly: true}}))
}

// ping returns nil if a node answers within the timeout, and has its lease.
func (o *outages) ping(ctx context.Context, id clustermap.NodeID) error {
	ctx, cancel := o.exchange(ctx, 0)
	defer cancel()
	return o.nodes.Call(ctx, id, []request.Request{&request.UseBlocks{Namespace: o.namespace}})
}

// unreachable returns the nodes that have failed or are down, each with the reason. It is empty in a healthy cluster.
func (o *outages) unreachable(m *clustermap.Map) map[clustermap.NodeID]error {
	o.mu.Lock()
	all := maps.Clone(o.failed)
	o.mu.Unlock()
	for i := range m.Members {
		if m.Members[i].Down {
			all[m.Members[i].ID] = errNodeDown
		}
	}
	return all
}

// These say how many of a key's replicas a call needs.
const (
	primaryOnly = 1
	allReplicas = clustermap.MaxReplicas
)

// leadingReachable returns how many leading keys have their first so many replicas in reach, and why the next key has not.
func (o *outages) leadingReachable(m *clustermap.Map, keys []string, needed int) (int, error) {
	unreachable := o.unreachable(m)
	if len(unreachable) == 0 {
		return len(keys), nil
	}
	isUnreachable := func(id clustermap.NodeID) bool { return unreachable[id] != nil }
	for i, key := range keys {
		replicas := firstReplicasOf(m, key, needed)
		if at := slices.IndexFunc(replicas, isUnreachable); at >= 0 {
			return i, unreachable[replicas[at]]
		}
	}
	return len(keys), nil
}
