package client

import (
	"context"
	"fmt"
	"slices"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Flush returns once every write and delete that was acknowledged before the call, to any
// client, is synced on all its replicas. It promises nothing of a node that has no data
// folder, or whose durability is "none". It waits for a slow or full disk until ctx ends.
//
// It returns [kvstore.ErrDataLost], once, if a crash may have undone writes that this
// client has made since its last flush. Make them again, and flush again.
func (c *Client) Flush(ctx context.Context) error {
	since, end := c.beginFlush()
	defer end()
	if err := c.flush(ctx); err != nil {
		c.wrote(since)
		return err
	} else if m := c.routes.Load().m; since != 0 && m.LastLossVersion > since {
		return fmt.Errorf("%w: a node has crashed, and may have lost writes that were not flushed", kvstore.ErrDataLost)
	}
	return nil
}

// beginFlush returns the version of the first write that the flush answers for, or 0. Flushes that overlap share their writes.
func (c *Client) beginFlush() (since uint64, end func()) {
	c.flushMu.Lock()
	defer c.flushMu.Unlock()
	own := c.unflushed.Swap(0)
	if own != 0 {
		c.flushing = append(c.flushing, own)
	}
	if len(c.flushing) > 0 {
		since = slices.Min(c.flushing)
	}
	return since, func() {
		c.flushMu.Lock()
		defer c.flushMu.Unlock()
		if i := slices.Index(c.flushing, own); i >= 0 {
			c.flushing = slices.Delete(c.flushing, i, i+1)
		}
	}
}

// wrote notes a write under a version of the map.
func (c *Client) wrote(version uint64) {
	for old := c.unflushed.Load(); version != 0 && (old == 0 || version < old) && !c.unflushed.CompareAndSwap(old, version); {
		old = c.unflushed.Load()
	}
}

func (c *Client) flush(ctx context.Context) error {
	// needed is a version of the map that names every node which had such a write.
	var needed uint64
	return c.retry(ctx, func(r *routes) error {
		// A primary that is down has writes that nobody else may have.
		if _, err := r.allPrimaries(); err != nil {
			return err
		} else if r.m.Version < needed {
			return request.ErrMoved
		}
		var keepers []*nodeconn.Conn
		for _, keeper := range r.nodes {
			keepers = append(keepers, keeper)
		}
		versions := make([]uint64, len(keepers))
		if err := onEach(ctx, keepers, func(i int, s *nodeconn.Session) error {
			reply, err := s.Do(ctx, new(request.Flush), 0)
			versions[i] = reply.MapVersion
			r.witness.saw(reply.SavedChanges)
			return err
		}); err != nil || needed != 0 {
			return err
		}
		if needed = slices.Max(versions); needed > r.m.Version {
			return request.ErrMoved
		}
		return nil
	})
}
