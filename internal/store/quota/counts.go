package quota

import (
	"math"
	"math/rand/v2"
	"strings"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Counts is the view of a [Ledger] that the layers above the store get. Its methods take the store's lock, so it is safe
// for concurrent use.
type Counts struct {
	mu     *sync.Mutex
	ledger *Ledger
}

// Counts returns the view of a ledger that mu guards.
func (l *Ledger) Counts(mu *sync.Mutex) Counts { return Counts{mu, l} }

// Partition returns what the node has of a partition. After a restart that is too little, until counted is true.
func (c *Counts) Partition(number int) (count Count, counted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ledger.tallies[0].partitions[number], c.ledger.tallies[0].counted
}

// PrimaryFraction returns how many partitions the node is the primary of, and about what part of its keys' space they take.
func (c *Counts) PrimaryFraction() (partitions int, fraction float64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var asPrimary, all int64
	for number, count := range c.ledger.tallies[0].partitions {
		bytes := count.Bytes + count.Keys*keyOverhead
		all += bytes
		if c.ledger.primaryOf.Has(number) {
			asPrimary += bytes
			partitions++
		}
	}
	return partitions, float64(asPrimary) / float64(max(all, 1))
}

// BytesByPrimary returns the bytes of the node's keys, by their primaries.
func (c *Counts) BytesByPrimary() map[clustermap.NodeID]int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	bytes := map[clustermap.NodeID]int64{}
	for number, count := range c.ledger.tallies[0].partitions {
		if count.Keys > 0 {
			bytes[c.ledger.Map.Partitions[number].Primary()] += count.Bytes
		}
	}
	return bytes
}

// Usage is what a node has under a policy's prefix, as a primary.
type Usage struct {
	clustermap.Policy
	Count
	// Counted is whether the count is complete. Usable is also true if it has been waited for long enough.
	Counted, Usable bool
}

// PrefixUsage returns the usage of each policy, that of the empty prefix first. It returns none before the first map.
func (c *Counts) PrefixUsage() (uses []Usage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.ledger.tallies {
		uses = append(uses, Usage{t.Policy, t.asPrimary, t.counted, t.usable()})
	}
	return uses
}

// SetRemoteUsage takes the leader's report of what the other nodes have under the prefix of a quota.
func (c *Counts) SetRemoteUsage(prefix string, bytes int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.ledger.find(prefix); t != nil {
		t.setRemote(bytes)
	}
}

// Evictable is [Ledger.Evictable] for a caller that does not hold the store's lock.
func (c *Counts) Evictable(prefix string) int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ledger.Evictable(prefix)
}

// Evictable returns about how many bytes eviction could free under the prefix of a policy. While a cache there is still
// being counted, the answer is larger than any node.
func (l *Ledger) Evictable(prefix string) (bytes int64) {
	// Prefixes nest, and a tally includes those within it. So a cache adds its keys unless it lies directly within another
	// cache, and a store that lies directly within a cache takes its keys back.
	for i, t := range l.tallies {
		if !strings.HasPrefix(t.Prefix, prefix) {
			continue
		} else if t.Cache && !t.counted {
			return math.MaxInt64 / 2
		}
		var inCache bool
		for _, outer := range l.tallies[:i] {
			if len(outer.Prefix) >= len(prefix) && strings.HasPrefix(t.Prefix, outer.Prefix) {
				inCache = outer.Cache
			}
		}
		if t.Cache && !inCache {
			bytes += t.unpinnedBytes
		} else if !t.Cache && inCache {
			bytes -= t.unpinnedBytes
		}
	}
	return bytes
}

// Caches returns the tallies of the cache policies that may have evictable keys with a prefix. The first is chosen at
// random, in proportion to its bytes.
func (l *Ledger) Caches(prefix string) (found []*Tally) {
	var total int64
	enclosing := l.Map.Policies.Of(prefix).Prefix
	for _, t := range l.tallies {
		if t.Cache && (strings.HasPrefix(t.Prefix, prefix) || t.Prefix == enclosing) && (t.unpinnedBytes > 0 || !t.counted) {
			found = append(found, t)
			total += t.unpinnedBytes + 1
			if last := len(found) - 1; last > 0 && rand.Int64N(total) <= t.unpinnedBytes {
				found[0], found[last] = found[last], found[0]
			}
		}
	}
	return found
}
