package kvcache

import (
	"context"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// SetLocalNode has a cache with [Options.Near] take one node for its host's, and all others for remote. It must precede any load.
func (c *Cache) SetLocalNode(local clustermap.NodeID) {
	c.near.sharesMemory = func(_ context.Context, id clustermap.NodeID) (bool, error) { return id == local, nil }
}

// HasOutage reports whether the cache is leaving some node out.
func (c *Cache) HasOutage() bool { return len(c.outages.unreachable(new(clustermap.Map))) > 0 }
