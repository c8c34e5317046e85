package clustermap

import "sync"

// EncodingCache shares the work of [Map.Encode] among the many nodes or clients that ask for the same change. Each encoding
// has to look at all partitions. It is safe for concurrent use, and its zero value is ready.
type EncodingCache struct {
	// mu guards the fields below. It is held while a map is encoded, since those who wait mostly want the same bytes.
	mu sync.Mutex
	// bySince has encodings of m.
	m       *Map
	bySince map[uint64][]byte
}

// maxCached bounds the encodings in a cache. Nearly all callers have one of the last few versions.
const maxCached = 16

// Encode returns m.Encode(since). The caller must not change the bytes.
func (c *EncodingCache) Encode(m *Map, since uint64) []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.m != m || len(c.bySince) > maxCached {
		c.m, c.bySince = m, map[uint64][]byte{}
	}
	if c.bySince[since] == nil {
		c.bySince[since] = m.Encode(since)
	}
	return c.bySince[since]
}
