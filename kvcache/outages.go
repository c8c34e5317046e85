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

// note takes the error of a call about a key, and starts to probe the node if the error is the node's. ctx is the user's.
func (o *outages) note(ctx context.Context, id clustermap.NodeID, key string, err error) {
	outOfReach := errors.Is(err, kvstore.ErrUnavailable) || errors.Is(err, kvstore.ErrOutcomeUnknown) ||
		errors.Is(err, context.DeadlineExceeded)
	if !outOfReach || ctx.Err() != nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.failed[id] == nil {
		o.failed[id] = fmt.Errorf("%w: a block's node has failed lately: %s", kvstore.ErrUnavailable, err.Error())
		go o.probe(id, strings.Clone(key))
	}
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

// isInTheWay reports whether the map has a node as up, although it does not answer or nobody serves the key that it failed for.
func (o *outages) isInTheWay(id clustermap.NodeID, key string) bool {
	ctx, cancel := o.exchange(o.alive, 0)
	defer cancel()
	if m, err := o.stored.Map(ctx); err == nil && !m.Up(id) {
		return false
	}
	// The stat comes first, since its failure has the client fetch the map.
	err := o.stored.Read(ctx, []compound.Read{{Key: key, InfoOnly: true}})
	if err == nil || errors.Is(err, kvstore.ErrNotFound) || errors.Is(err, kvstore.ErrDataLost) {
		err = o.nodes.Call(ctx, id, []request.Request{&request.UseBlocks{Namespace: o.namespace}})
	}
	return err != nil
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
		replicas := replicasOf(m, key)
		replicas = replicas[:min(needed, len(replicas))]
		if at := slices.IndexFunc(replicas, isUnreachable); at >= 0 {
			return i, unreachable[replicas[at]]
		}
	}
	return len(keys), nil
}
