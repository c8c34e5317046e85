// Package lookup finds a key in a node's memory with reads alone. It is a state
// machine with no I/O: it says what to read next and judges what came back, so
// one driver can run many lookups per round trip. It trusts no byte that it is given.
package lookup

import (
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/layout"
)

// Table is a client's knowledge of one node's index. It is safe for concurrent use.
type Table struct {
	geometry layout.Geometry
	// segments is a guess at the size of the index. A wrong one costs reads but never
	// gives a wrong result, because each bucket proves which keys it stands for.
	segments atomic.Uint64
	cache    *locationCache
}

// NewTable returns the table of an index of so many segments. If remember is set, it
// saves round trips, for where those are dear: it keeps records' locations, and reads ahead.
func NewTable(geometry layout.Geometry, segments uint64, remember bool) *Table {
	t := &Table{geometry: geometry}
	t.segments.Store(1)
	t.Resize(segments)
	if remember {
		t.cache = new(locationCache)
	}
	return t
}

// Resize notes the size that the node has reported for its index, which may be smaller
// than before. It ignores a size that the index cannot have.
func (t *Table) Resize(segments uint64) {
	if segments >= 1 && segments <= t.geometry.MaxSegments() {
		t.segments.Store(segments)
	}
}

// doubt notes that a segment seems to have left the index. If the table still counts that
// segment, it starts over from segment 0, which always exists. The depths that lookups
// meet from there lead them to any key's segment in at most two more reads.
func (t *Table) doubt(segment uint64) {
	if segment > 0 && segment < t.segments.Load() {
		t.segments.Store(1)
	}
}

// learn notes that the index has at least so many segments.
func (t *Table) learn(segments uint64) {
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
