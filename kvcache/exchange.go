package kvcache

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

const (
	// An exchange with the nodes may take slowestKey longer for each of its keys, and slowestByte for each byte: 20 MB/s.
	slowestKey, slowestByte = 50 * time.Microsecond, 50 * time.Nanosecond
	// pingPause is how long a transfer runs before it pings its nodes, and between two pings.
	pingPause = 250 * time.Millisecond
)

// exchange returns the context of one exchange with the nodes, which is about so many keys and moves no blocks.
func (a *access) exchange(ctx context.Context, keys int) (context.Context, context.CancelFunc) {
	return context.WithTimeout(a.nodes.WithoutFailover(ctx), a.timeout+time.Duration(keys)*slowestKey)
}

// transfer is an exchange that moves blocks.
type transfer struct {
	keys  int
	bytes int64
	// nodes returns the nodes that take part, each with one of its keys. Only a transfer that lasts long calls it.
	nodes func() map[clustermap.NodeID]string
}

// transferOf returns the transfer of some keys, in which the first so many replicas of each take part.
func transferOf(m *clustermap.Map, keys []string, replicas int, bytes int64) transfer {
	return transfer{len(keys), bytes, func() map[clustermap.NodeID]string {
		someKey := map[clustermap.NodeID]string{}
		for _, key := range keys {
			for _, id := range firstReplicasOf(m, key, replicas) {
				someKey[id] = key
			}
		}
		return someKey
	}}
}

// watch runs a transfer. That may rightly take far longer than the timeout, so a node that has frozen is told from a slow one by
// pings. If one gets no answer, watch starts that node's outage, ends the transfer, and returns why.
func (o *outages) watch(ctx context.Context, t transfer, run func(context.Context)) (silence error) {
	limit := pingPause + 2*o.timeout + time.Duration(t.keys)*slowestKey + time.Duration(t.bytes)*slowestByte
	bounded, cancel := context.WithTimeout(o.nodes.WithoutFailover(ctx), limit)
	watched := make(chan struct{})
	timer := time.AfterFunc(pingPause, func() {
		defer close(watched)
		defer cancel()
		silence = o.pingUntilSilent(bounded, t)
	})
	run(bounded)
	cancel()
	if !timer.Stop() {
		<-watched
	}
	return silence
}

// pingUntilSilent pings the nodes of a transfer until one fails, or ctx ends. It returns the failure, if any.
func (o *outages) pingUntilSilent(ctx context.Context, t transfer) error {
	someKey := t.nodes()
	ids := slices.Collect(maps.Keys(someKey))
	for ctx.Err() == nil {
		failures := make([]error, len(ids))
		parallel.Each(len(ids), func(i int) { failures[i] = o.note(ctx, ids[i], someKey[ids[i]], o.ping(ctx, ids[i])) })
		if failure := cmp.Or(failures...); failure != nil {
			return failure
		}
		_ = retry.Sleep(ctx, pingPause) // the loop notices the end of the context
	}
	return nil
}
