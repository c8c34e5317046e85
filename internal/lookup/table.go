// Package lookup finds a key in a node's memory with reads alone. It is a state
// machine with no I/O: it says what to read next and judges what came back, so
// one driver can run many lookups per round trip. It trusts no byte that it is given.
package lookup

import (
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/layout"
)

// Table is a client's knowledge of one node's index. It is safe for concurrent use.
type Table struct {
	geometry layout.Geometry
	// segments is never more than the node has, so a lookup reads only index.
	segments atomic.Uint64
	cache    *locationCache
}

// NewTable returns a table of at least so many segments. If remember is set, it
// saves round trips, for where those are dear: it keeps records' locations, and reads ahead.
func NewTable(geometry layout.Geometry, segments uint64, remember bool) *Table {
	t := &Table{geometry: geometry}
	t.segments.Store(1)
	t.Learn(segments)
	if remember {
		t.cache = new(locationCache)
	}
	return t
}

// Learn notes that the index has at least so many segments.
func (t *Table) Learn(segments uint64) {
	if segments > t.geometry.MaxSegments() {
		return
	}
	for known := t.segments.Load(); known < segments && !t.segments.CompareAndSwap(known, segments); {
		known = t.segments.Load()
	}
}

// location is a slot as it was once read.
type location struct {
	slotAddr uint64
	slot     layout.Slot
}

// locationCache keeps one location for each value of the hash's low bits. What
// it returns is only a guess: the record's seal and key decide.
type locationCache struct {
	mu      sync.Mutex
	entries [1 << 16]location
}

func (c *locationCache) get(h layout.Hash) (location, bool) {
	if c == nil {
		return location{}, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	at := c.entries[uint16(h)]
	return at, at.slot.Version != 0 && at.slot.Tag == h.Tag()
}

func (c *locationCache) put(h layout.Hash, at location) {
	if c != nil {
		c.mu.Lock()
		c.entries[uint16(h)] = at
		c.mu.Unlock()
	}
}
