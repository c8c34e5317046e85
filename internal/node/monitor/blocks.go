package monitor

import (
	"maps"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

// BlockCounters sums up what clients' caches of blocks have reported to this node, by the prefix of their policy. It is safe for
// concurrent use.
type BlockCounters struct {
	// mu guards byPrefix.
	mu       sync.Mutex
	byPrefix map[string]request.BlockCounts
}

// Add counts a report about a namespace.
func (c *BlockCounters) Add(policies clustermap.Policies, namespace string, counts request.BlockCounts) {
	prefix := policies.Of(namespace).Prefix
	c.mu.Lock()
	defer c.mu.Unlock()
	sum, known := c.byPrefix[prefix]
	if c.byPrefix == nil {
		c.byPrefix = map[string]request.BlockCounts{}
	} else if !known {
		// Forgetting the policies that have been removed bounds the table.
		maps.DeleteFunc(c.byPrefix, func(prefix string, _ request.BlockCounts) bool {
			_, found := policies.Find(prefix)
			return !found
		})
	}
	sum.Add(counts)
	c.byPrefix[prefix] = sum
}

// Of returns the counts of a policy's prefix.
func (c *BlockCounters) Of(prefix string) request.BlockCounts {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byPrefix[prefix]
}
