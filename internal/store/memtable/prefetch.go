package memtable

import "github.com/remotedram/remotedram/internal/protocol/layout"

// PrefetchKeys is the most keys that [Table.Prefetch] takes. The cache lines of so many all fit in the CPU's nearest
// cache.
const PrefetchKeys = 32

const cacheLine = 64

// Prefetch has the CPU load the memory that reads of these keys, or writes, will touch. It changes nothing.
func (t *Table) Prefetch(keys []string, writes bool) {
	var hashes [PrefetchKeys]layout.Hash
	for i, key := range keys {
		hashes[i] = t.geometry.Hash(key)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.prefetch(hashes[:len(keys)], writes)
}

// prefetch loads the home buckets of all keys, then their records, and for writes then the records' neighbours in the
// tree. The loads within each step do not depend on each other, so their cache misses overlap.
func (t *Table) prefetch(hashes []layout.Hash, writes bool) {
	for _, h := range hashes {
		t.load(t.index.probe(h, 0), layout.BucketSize)
	}
	slots := make([]layout.Slot, 0, PrefetchKeys)
	for _, h := range hashes {
		if at, record := t.index.find(h, anyRecord); record != 0 {
			slots = append(slots, t.index.bucket(at.bucket).Slot(at.slot))
		}
	}
	for _, slot := range slots {
		// The range includes the pool's block headers on both sides of a small record.
		t.load(blockOf(slot.Record)-linksSize, uint64(min(slot.Sealed, 4*cacheLine))+3*linksSize)
	}
	for i := 0; i < len(slots) && writes; i++ {
		for _, l := range []link{left, right, parent} {
			if neighbour := t.tree.get(slots[i].Record, l); neighbour != 0 {
				t.load(blockOf(neighbour), 1)
			}
		}
	}
}

// load touches each cache line of a range. Nothing depends on what it reads, which may be a value that is being filled.
//
//go:norace
func (t *Table) load(addr, length uint64) {
	for at, end := addr&^(cacheLine-1), min(addr+length, t.geometry.Size); at < end; at += cacheLine {
		t.prefetched += t.space[at]
	}
}
