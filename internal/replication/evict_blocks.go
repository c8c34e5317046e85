package replication

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Evicting the blocks of a KV cache
//
// A prompt's blocks lie on many nodes, and each is of use only with all blocks before it. Package block gives them priorities, by which
// the later blocks of a prompt always come first in the order of eviction. Two steps make the cluster keep to that order:
//
//  1. A sample of the keys decides, as for any victim, whether a block or another key goes, and from which namespace. If it is a
//     block, the namespace's lowest block goes in its place.
//  2. Nodes fill at different moments, so the blocks that followed a victim may still be on other nodes. The node therefore
//     announces the victims' horizon, and every node evicts its blocks below that. This runs in the background, and no write waits
//     for it. An announcement that is lost only leaves useless blocks until the next.

// idleRoomFactor limits how far a node follows another's evictions: only while its free room is less than so many times its
// blocks. Otherwise one node that other keys have filled would empty the caches of all.
const idleRoomFactor = 3

// horizons has evictions that wait for a background task, merged by namespace.
type horizons struct {
	// mu guards byNamespace.
	mu          sync.Mutex
	byNamespace map[string]*request.FollowEviction
}

func (h *horizons) add(r request.FollowEviction) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if waiting := h.byNamespace[r.Namespace]; waiting != nil {
		waiting.Horizon.Merge(r.Horizon)
		waiting.ForQuota = waiting.ForQuota || r.ForQuota
		return
	}
	if h.byNamespace == nil {
		h.byNamespace = map[string]*request.FollowEviction{}
	}
	h.byNamespace[r.Namespace] = &r
}

// take empties the table, and returns what it had in the order of the namespaces.
func (h *horizons) take() (all []*request.FollowEviction) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(h.byNamespace)) {
		all = append(all, h.byNamespace[name])
	}
	h.byNamespace = nil
	return all
}

// lowestBlockFor returns the block that goes in place of a sampled one: the lowest of its namespace that accept takes. It finds
// none if the sampled key is no block, or has no priority.
func (e *Evictor) lowestBlockFor(sampled store.Victim, accept func(key string, g kvstore.Generation) bool) (store.Victim, bool) {
	if !sampled.IsBlock {
		return store.Victim{}, false
	}
	if _, ordered := e.store.Blocks().PriorityOf(sampled.Key); !ordered {
		return store.Victim{}, false
	}
	lowest, found := e.store.Blocks().Lowest(block.Namespace(sampled.Key), e.env.Clock(), func(b *store.Block) bool {
		return accept(b.Key, b.Generation)
	})
	v := store.Victim{Key: lowest.Key}
	v.Generation, v.Payload, v.IsBlock, v.Priority = lowest.Generation, lowest.Payload, true, lowest.Priority
	return v, found
}

// noteEvictedBlock has all nodes evict the blocks that may have followed a victim. This node does so too, since it may have
// passed over some whose partitions were locked.
func (e *Evictor) noteEvictedBlock(key string, priority block.Priority, forQuota bool) {
	r := request.FollowEviction{Namespace: block.Namespace(key), ForQuota: forQuota}
	r.Horizon.Add(priority)
	e.unannounced.add(r)
	e.HandleFollowEviction(&r)
}

// HandleFollowEviction takes a node's announcement, and leaves the work to [Evictor.Follow].
func (e *Evictor) HandleFollowEviction(r *request.FollowEviction) {
	e.unfollowed.add(*r)
	e.env.EvictBlocksSoon()
}

// Announce tells the other nodes of the blocks that have been evicted since its last call. Only one goroutine may call it.
func (e *Evictor) Announce(ctx context.Context) {
	var requests []request.Request
	for _, r := range e.unannounced.take() {
		requests = append(requests, r)
	}
	if len(requests) == 0 {
		return
	}
	m := e.Map()
	var batches []*Batch
	for _, member := range m.UpMembers() {
		if member.ID != e.id {
			batches = append(batches, &Batch{To: member.ID, Requests: requests, Results: slices.Repeat([]error{ErrNoAnswer}, len(requests))})
		}
	}
	e.env.Send(ctx, batches, m.Lease)
}

// Follow evicts the blocks below the horizons that have been announced since its last call. Only one goroutine may call it.
func (e *Evictor) Follow(ctx context.Context) {
	for _, r := range e.unfollowed.take() {
		for more := e.Map() != nil; more && ctx.Err() == nil; {
			more = (r.ForQuota || !e.hasIdleRoom()) && e.evictCovered(ctx, r) > 0
		}
	}
}

// hasIdleRoom reports whether the node has so much free room that useless blocks are in nobody's way.
func (e *Evictor) hasIdleRoom() bool {
	_, freeOrEvictable := e.store.SpaceUsage()
	free := freeOrEvictable - e.counts.Evictable("")
	return free > idleRoomFactor*e.store.Blocks().Bytes()
}

// evictCovered evicts one round of the blocks below a horizon, and returns how many.
func (e *Evictor) evictCovered(ctx context.Context, r *request.FollowEviction) int {
	m := e.Map()
	covered := e.store.Blocks().Covered(r.Namespace, r.Horizon, maxRoundVictims, func(b *store.Block) bool {
		return e.mayEvict(m, demand{}, b.Key, b.Generation)
	})
	deletes := make([]*Write, len(covered))
	for i, b := range covered {
		deletes[i] = newDelete(b.Key, byEviction, kvstore.IfGeneration(b.Generation))
	}
	return len(e.runDeletes(store.NewWait(ctx), deletes, true))
}
