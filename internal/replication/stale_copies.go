package replication

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/kvstore"
)

// staleLeases is for how many leases a node that has room keeps a stale copy. Placement may yet give the partition back
// to a node that has just returned.
const staleLeases = 2

// StaleCopies drops the copies that nobody can need any more, and deletes their keys. It goes in two steps. First the
// copy's note says that it is dropped, and the disk syncs that. Only then are the keys deleted. In the other order, a crash
// could leave a part of the copy that passes for the whole.
type StaleCopies struct {
	*nodeState
	// leaving is whether the latest report said that the node is leaving the cluster.
	leaving atomic.Bool
	// staleSince has when each stale copy was first found to be so. Only Drop uses it.
	staleSince map[int]time.Duration
}

// Drop drops the stale copies whose time has come, and deletes the keys that belong to no copy, and a backup's
// unreplicated values. It reports whether any work may be left, in which case it should be called again soon. Only one
// goroutine may call it.
func (c *StaleCopies) Drop(ctx context.Context) (again bool) {
	m := c.Map()
	if m == nil {
		return false
	}
	again = c.dropUnreplicated(ctx, m)
	used, free := c.store.SpaceUsage()
	shortOfRoom := free < used/7
	unwanted := make([]bool, len(m.Partitions))
	for number := range m.Partitions {
		s := &c.partitions[number]
		again = c.dropIfDue(m, s, shortOfRoom) || again
		if !s.loadPersisted().HasCopy {
			count, _ := c.counts.Partition(number)
			unwanted[number] = count.Keys > 0
		}
	}
	if !slices.Contains(unwanted, true) {
		return again
	}
	// The disk must know that the copies are dropped before it loses any of their keys.
	if err := c.store.Flush(ctx); err == nil {
		// After an error, the next call finds the keys that are left.
		_ = c.store.Walk(ctx, func(key string) bool { return unwanted[m.PartitionOf(key)] }, func(page []kvstore.Entry) bool {
			return !slices.ContainsFunc(page, func(e kvstore.Entry) bool { return c.deleteKey(ctx, m, e.Key) != nil })
		})
	}
	return true
}

// dropIfDue drops a copy that is void, or has been stale for long enough. It reports whether it should look again soon.
func (c *StaleCopies) dropIfDue(m *clustermap.Map, s *partitionState, shortOfRoom bool) (soon bool) {
	// Most copies are in use, so the first look is without the partition's lock. It is repeated under the lock.
	state := s.loadPersisted()
	if state.CreatedVersion == m.Partitions[s.number].CreatedVersion && !c.isStale(m, s.number, state, shortOfRoom) {
		delete(c.staleSince, s.number)
		return false
	}
	if !s.lock.TryLock() {
		return true
	}
	defer s.lock.Unlock()
	s.followMap() // this drops a void copy
	if !c.isStale(c.Map(), s.number, s.persisted, shortOfRoom) {
		return false
	}
	c.staleSince[s.number] = cmp.Or(c.staleSince[s.number], c.env.Now())
	if !shortOfRoom && c.env.Now()-c.staleSince[s.number] < staleLeases*m.Lease {
		return true
	}
	delete(c.staleSince, s.number)
	s.setPersisted(persistedState{CreatedVersion: s.persisted.CreatedVersion})
	return false
}

// isStale reports whether the node has a copy that nobody can need.
func (c *StaleCopies) isStale(m *clustermap.Map, number int, state persistedState, shortOfRoom bool) bool {
	switch p := &m.Partitions[number]; {
	case !state.HasCopy || p.Involves(c.id) || c.mayResume(m, p):
		return false
	case c.LeaseLeft() <= 0:
		return false // the map may be out of date
	case c.leaving.Load() && c.recovered.Folder != 0:
		return false // a node that stops leaves its keys in its data folder
	case m.FullyReplicated(p):
		return true
	default:
		// A copy that has never been complete is worth less than its room, as long as a replica is left.
		return shortOfRoom && !state.WasComplete && m.Live(p) > 0 && p.Loss == clustermap.NoLoss
	}
}

// deleteKey deletes a key of a dropped copy, unless the partition is locked or the node has begun a new copy of it.
func (c *StaleCopies) deleteKey(ctx context.Context, m *clustermap.Map, key string) error {
	s := &c.partitions[m.PartitionOf(key)]
	if !s.lock.TryLock() {
		return nil
	}
	defer s.lock.Unlock()
	if s.persisted.HasCopy {
		return nil
	}
	return c.applyLocally(ctx, newLocalDelete(key))
}
