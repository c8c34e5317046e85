package kvcache

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/kvstore"
)

// lookup is what one round of stats has found of a prompt's blocks.
type lookup struct {
	// m is the map that the stats were routed by. It is nil only if stats is empty.
	m *clustermap.Map
	// stats has the results of the leading keys that a node has answered for. Each error is nil or [kvstore.ErrNotFound].
	stats []client.Presence
	// err says why there is no answer for the next key.
	err error
	// all has stats, and then the results of the other keys that were asked for.
	all []client.Presence
	// indexes has, after [Cache.lookUpEach], the place that each key of all had among the caller's.
	indexes []int
}

var lookups = sync.Pool{New: func() any { return new(lookup) }}

// lookUp stats keys on all nodes at once. It leaves out the first key whose node is known to have failed, and all after that. The
// caller must recycle the result.
func (c *Cache) lookUp(ctx context.Context, keys []string) *lookup {
	return c.stat(ctx, func(l *lookup) []string {
		var reachable int
		reachable, l.err = c.outages.leadingReachable(l.m, keys, primaryOnly)
		return keys[:reachable]
	})
}

// lookUpEach is lookUp for keys that need not be a chain. It leaves out only those whose nodes have failed, and sets indexes.
func (c *Cache) lookUpEach(ctx context.Context, keys []string) *lookup {
	return c.stat(ctx, func(l *lookup) (reachable []string) {
		unreachable := c.outages.unreachable(l.m)
		for i, key := range keys {
			if err := unreachable[primaryOf(l.m, key)]; err != nil {
				l.err = err
			} else {
				reachable, l.indexes = append(reachable, key), append(l.indexes, i)
			}
		}
		return reachable
	})
}

// stat makes a lookup of the keys that choose returns. choose is given the lookup once that has its map.
func (c *Cache) stat(ctx context.Context, choose func(*lookup) []string) *lookup {
	l := lookups.Get().(*lookup)
	if c.alive.Err() != nil {
		l.err = kvstore.ErrClosed
		return l
	}
	l.m, l.err = c.nodes.Map()
	if l.err != nil {
		return l
	}
	keys := choose(l)
	l.all = slices.Grow(l.all, len(keys))[:len(keys)]
	l.stats = l.all
	bounded, cancel := c.exchange(ctx, len(keys))
	defer cancel()
	c.nodes.Find(bounded, keys, l.all)
	for i := range l.all {
		if err := l.all[i].Err; err != nil && !errors.Is(err, kvstore.ErrNotFound) {
			_ = c.outages.note(ctx, primaryOf(l.m, keys[i]), keys[i], err)
			if i < len(l.stats) {
				l.stats, l.err = l.all[:i], err
			}
		}
	}
	return l
}

// recycle returns the lookup to its pool.
func (l *lookup) recycle() {
	*l = lookup{all: l.all[:0]}
	lookups.Put(l)
}

// has reports whether block i is there, with that size.
func (l *lookup) has(i int, size int64) bool {
	return l.stats[i].Err == nil && l.stats[i].Size == size
}

// leading returns how many leading blocks are there and suit the caller. If a failure has ended them, it returns that too.
func (l *lookup) leading(suits func(i int) bool) (int, error) {
	for i := range l.stats {
		if l.stats[i].Err != nil || !suits(i) {
			return i, nil
		}
	}
	return len(l.stats), l.err
}

// leadingOf is leading for blocks that must have the sizes of a chain's buffers.
func (l *lookup) leadingOf(ch *chain) (int, error) {
	return l.leading(func(i int) bool { return l.has(i, ch.sizes[i]) })
}

// firstReplicasOf returns up to count of a key's replicas, from the primary on.
func firstReplicasOf(m *clustermap.Map, key string, count int) []clustermap.NodeID {
	replicas := m.Partitions[m.PartitionOf(key)].Replicas
	return replicas[:min(count, len(replicas))]
}

func primaryOf(m *clustermap.Map, key string) clustermap.NodeID {
	return m.Partitions[m.PartitionOf(key)].Primary()
}
