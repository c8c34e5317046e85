package kvcache

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

// countDelay is for how long the counts of matches gather before they are sent, so that a match itself sends nothing.
const countDelay = 10 * time.Millisecond

// reporter tells the nodes what they cannot see of one-sided reads: which blocks are in use, and how many were found. A report
// that is lost costs only some accuracy, so none is repeated.
type reporter struct {
	*access
	outages *outages

	// mu guards unsent, which has the counts that wait for a report.
	mu     sync.Mutex
	unsent request.BlockCounts
}

// use is one call's use of a prompt.
type use struct {
	// at is when the call began, in nanoseconds since 1970.
	at int64
	// The prompt's first reused blocks were there already. Its block at depth end-1 is of the class Last, unless end is 0.
	reused, end int
}

// priorityOf returns the priority that the use gives the block at a depth. It never rises with the depth.
func (u use) priorityOf(depth int) block.Priority {
	priority := block.Priority{UsedAt: u.at, Depth: uint32(depth), Class: block.Stored}
	switch {
	case depth < u.reused:
		priority.Class = block.Reused
	case depth == u.end-1:
		priority.Class = block.Last
	}
	return priority
}

// report raises the priorities of a prompt's leading blocks on all nodes that have them, and sends the counts that have gathered.
func (r *reporter) report(ctx context.Context, m *clustermap.Map, keys []string, u use) {
	unreachable := r.outages.unreachable(m)
	// A backup needs the priorities to spill by, and to evict by after a failover.
	holders := allReplicas
	if m.Policies.Of(r.namespace).Unreplicated {
		holders = primaryOnly
	}
	uses, someKey := map[clustermap.NodeID][]request.BlockUse{}, map[clustermap.NodeID]string{}
	for depth, key := range keys {
		for _, id := range firstReplicasOf(m, key, holders) {
			if unreachable[id] == nil {
				uses[id], someKey[id] = append(uses[id], request.BlockUse{ID: block.IDOf(key), Priority: u.priorityOf(depth)}), key
			}
		}
	}
	ids := slices.Collect(maps.Keys(uses))
	bounded, cancel := r.exchange(ctx, len(keys))
	defer cancel()
	parallel.Each(len(ids), func(i int) {
		var requests []request.Request
		for some := range slices.Chunk(uses[ids[i]], request.MaxBlockUses) {
			next := &request.UseBlocks{Namespace: r.namespace, Uses: some}
			if i == 0 && len(requests) == 0 {
				next.Counts = r.take()
			}
			requests = append(requests, next)
		}
		err := r.nodes.Call(bounded, ids[i], requests)
		_ = r.outages.note(ctx, ids[i], someKey[ids[i]], err)
	})
}

// countLater adds to the counts. They go with the next report, or by themselves after countDelay.
func (r *reporter) countLater(counts request.BlockCounts) {
	if counts == (request.BlockCounts{}) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unsent == (request.BlockCounts{}) {
		time.AfterFunc(countDelay, r.flush)
	}
	r.unsent.Add(counts)
}

// take returns the counts that have gathered, and starts again from zero.
func (r *reporter) take() request.BlockCounts {
	r.mu.Lock()
	defer r.mu.Unlock()
	counts := r.unsent
	r.unsent = request.BlockCounts{}
	return counts
}

// flush sends the counts that have gathered to any node that is in reach.
func (r *reporter) flush() {
	counts := r.take()
	if counts == (request.BlockCounts{}) {
		return
	}
	ctx, cancel := r.exchange(r.alive, 0)
	defer cancel()
	m, err := r.nodes.Map()
	if err != nil {
		return
	}
	unreachable := r.outages.unreachable(m)
	for _, member := range m.Members {
		if unreachable[member.ID] == nil {
			err := r.nodes.Call(ctx, member.ID, []request.Request{&request.UseBlocks{Namespace: r.namespace, Counts: counts}})
			_ = r.outages.note(r.alive, member.ID, r.namespace, err)
			return
		}
	}
}
