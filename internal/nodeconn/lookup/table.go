// Package lookup finds a key in a node's memory with reads alone. It is a state machine with no I/O: a [Lookup] says
// what to read next and checks what came back, so its caller can run many lookups in each round trip.
//
// The node changes its memory during a lookup, and the bytes of one read may arrive in any order. So a lookup trusts no
// byte that it has not validated, and checks every address before it asks for a read. Package layout describes the bytes.
//
// A lookup takes these steps:
//
//  1. It reads the key's home bucket. The bucket's checksum shows that the read was whole, and its depth shows that the
//     key belongs in this segment of the index. If the segment has split, the lookup corrects its [Table] and starts over.
//  2. For each slot with the key's tag, it reads the record. A valid seal shows that the record was current, and the key
//     in it shows whether it is the right one.
//  3. If keys have overflowed from the bucket, it goes on to the next one.
//  4. If the caller reads the value by itself, as it must when the seal does not cover it, the lookup then proves that the
//     record stayed in place. It reads a long record's seal and version again, since versions never repeat. A shorter
//     record has no version, so the proof is that its bucket's stamp is unchanged.
//
// A miss needs proof too. The home bucket must be complete, which means that none of its keys is on the disk or outside
// the index. A search that went past the home bucket also reads that again, to see that no key has left it meanwhile.
//
// A lookup that meets a change starts over, and after a few tries leaves the question to the node. Its result is true of
// the memory that it read. Whether that memory was still current is for the caller to check, by its read lease.
//
// The only lock is locationCache.mu, which is a leaf.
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
	// cache is nil unless the table saves round trips.
	cache *locationCache
}

// NewTable returns the table of an index of so many segments. saveRoundTrips is for paths on which a read is slow:
// lookups then cache the locations of records, and read several buckets at once.
func NewTable(geometry layout.Geometry, segments uint64, saveRoundTrips bool) *Table {
	t := &Table{geometry: geometry}
	t.segments.Store(1)
	t.Resize(segments)
	if saveRoundTrips {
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

// noteShrunk notes that a segment seems to have left the index. If the table still counts that
// segment, it starts over from segment 0, which always exists. The depths that lookups
// meet from there lead them to any key's segment in at most two more reads.
func (t *Table) noteShrunk(segment uint64) {
	if segment > 0 && segment < t.segments.Load() {
		t.segments.Store(1)
	}
}

// noteGrown notes that the index has at least so many segments.
func (t *Table) noteGrown(segments uint64) {
	for segments <= t.geometry.MaxSegments() {
		known := t.segments.Load()
		if known >= segments || t.segments.CompareAndSwap(known, segments) {
			return
		}
	}
}

// location is a slot as it was once read, and the bucket that it was in.
type location struct {
	bucketAddr uint64
	stamp      layout.Stamp
	slot       layout.Slot
}

// locationCache keeps one location for each value of the hash's low bits. What
// it returns is only a guess: the record's seal and key decide. A nil cache keeps nothing.
type locationCache struct {
	mu      sync.Mutex // guards entries
	entries [1 << 16]location
}

func (c *locationCache) get(h layout.Hash) (location, bool) {
	if c == nil {
		return location{}, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	at := c.entries[uint16(h)]
	return at, at.slot != 0 && at.slot.Tag() == h.Tag()
}

func (c *locationCache) put(h layout.Hash, at location) {
	if c != nil {
		c.mu.Lock()
		c.entries[uint16(h)] = at
		c.mu.Unlock()
	}
}
