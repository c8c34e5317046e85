package client

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Flush returns once every write and delete that was acknowledged before the call, to any
// client, is synced on all its replicas. It promises nothing of a node that has no data
// folder, or whose durability is "none". It waits for a slow or full disk until ctx ends.
//
// Under a prefix that a bucket backs, it also waits until the bucket has those writes. It fails with
// [kvstore.ErrUnavailable] if the bucket keeps refusing one, which the node then goes on trying.
//
// It returns [kvstore.ErrDataLost], once, if a crash may have undone writes that this
// client has made since its last flush. Make them again, and flush again.
func (c *Client) Flush(ctx context.Context) error { return c.FlushPrefix(ctx, "") }

// FlushPrefix is [Client.Flush] for a caller that cares only for the keys with a prefix. It waits for the
// data folders in the same way, but for buckets only to have those keys.
func (c *Client) FlushPrefix(ctx context.Context, prefix string) error {
	if err := request.CheckRead(prefix, new(request.ReadOptions)); err != nil {
		return err
	}
	since, end := c.writes.unflushed.beginFlush()
	defer end()
	lastLoss, err := flushCluster(ctx, &c.router, prefix)
	if c.fallback.takes(err) {
		lastLoss, err = c.fallback.flush(ctx, prefix)
	}
	if err != nil {
		// The next flush has to answer for these writes.
		c.writes.unflushed.noteWrite(since)
		return err
	} else if since != 0 && lastLoss > since {
		return fmt.Errorf("%w: a node has crashed, and may have lost writes that were not flushed", kvstore.ErrDataLost)
	}
	return nil
}

// flushCluster flushes the data folders, and the buckets of some prefixes. It returns the version of the map at which a crash
// last lost writes.
func flushCluster(ctx context.Context, rt *router, prefixes ...string) (lastLoss uint64, _ error) {
	if err := flushAllNodes(ctx, rt); err != nil {
		return 0, err
	}
	for _, prefix := range prefixes {
		if err := flushBuckets(ctx, rt, prefix); err != nil {
			return 0, err
		}
	}
	return rt.current.Load().m.LastLossVersion, nil
}

// flushTracker knows the version of the map under which a client made its oldest write that is not flushed. The map
// records the version at which a crash last lost writes, so comparing the two shows whether that write may be among them.
type flushTracker struct {
	// oldest is the least version of any write since the last flush began, or 0 if there was none.
	oldest atomic.Uint64

	mu sync.Mutex // guards flushing
	// flushing has the version that each flush under way has taken from oldest.
	flushing []uint64
}

// noteWrite records a write under a version of the map. It ignores version 0.
func (t *flushTracker) noteWrite(version uint64) {
	for version != 0 {
		old := t.oldest.Load()
		if old != 0 && old <= version || t.oldest.CompareAndSwap(old, version) {
			return
		}
	}
}

// beginFlush returns the version of the oldest write that a new flush answers for, or 0. That includes the writes of
// flushes that are still under way, since those may fail. The caller must call end when its flush is over.
func (t *flushTracker) beginFlush() (since uint64, end func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	own := t.oldest.Swap(0)
	if own != 0 {
		t.flushing = append(t.flushing, own)
	}
	if len(t.flushing) > 0 {
		since = slices.Min(t.flushing)
	}
	return since, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if i := slices.Index(t.flushing, own); i >= 0 {
			t.flushing = slices.Delete(t.flushing, i, i+1)
		}
	}
}

// flushAllNodes has every node sync its earlier writes. The client's map may lack a node that has such writes. So if
// any node reports a newer map, it waits for that map and flushes once more.
func flushAllNodes(ctx context.Context, rt *router) error {
	// needed is the newest version that the nodes reported in their first flush. That map names every node that matters.
	var needed uint64
	return rt.withRoutes(ctx, func(r *routes) error {
		// A primary that is down may have writes that no other node has.
		if _, err := r.allPrimaries(); err != nil {
			return err
		} else if r.m.Version < needed {
			return request.ErrMoved
		}
		versions := make([]uint64, len(r.nodes))
		err := onEach(ctx, slices.Collect(maps.Values(r.nodes)), func(i int, s *nodeconn.Session) error {
			reply, err := s.Do(ctx, new(request.Flush), 0)
			versions[i] = reply.MapVersion
			r.rollback.noteSaved(reply.SavedChanges)
			return err
		})
		if err != nil || needed != 0 {
			return err
		}
		needed = slices.Max(versions)
		if needed > r.m.Version {
			return request.ErrMoved
		}
		return nil
	})
}
