package memtable

import "github.com/remotedram/remotedram/internal/protocol/layout"

// PrefetchKeys is the most keys that [Table.Prefetch] takes. Their cache lines all fit the nearest cache.
const PrefetchKeys = 32

const cacheLine = 64

// Prefetch has the CPU load what reads of these keys, or writes, will touch. The loads of each step
// do not depend on each other, so they overlap.
func (e *Table) Prefetch(keys []string, writes bool) {
	var hashes [PrefetchKeys]layout.Hash
	for i, key := range keys {
		hashes[i] = e.geometry.Hash(key)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.prefetch(hashes[:len(keys)], writes)
}

func (e *Table) prefetch(hashes []layout.Hash, writes bool) {
	for _, h := range hashes {
		e.load(e.index.probe(h, 0), layout.BucketSize)
	}
	slots := make([]layout.Slot, 0, PrefetchKeys)
	for _, h := range hashes {
		if at, record := e.index.find(h, func(record uint64) bool { return record != 0 }); record != 0 {
			slots = append(slots, e.index.bucket(at.bucket).Slot(at.slot))
		}
	}
	for _, slot := range slots {
		// This takes in the pool's tags on both sides.
		e.load(blockOf(slot.Record)-linksSize, uint64(min(slot.Sealed, 4*cacheLine))+3*linksSize)
	}
	for i := 0; i < len(slots) && writes; i++ {
		for _, l := range []link{left, right, parent} {
			if neighbour := e.tree.get(slots[i].Record, l); neighbour != 0 {
				e.load(blockOf(neighbour), 1)
			}
		}
	}
}

// load touches each cache line of a range. Nothing depends on what it reads, which may be a value that is being filled.
//
//go:norace
func (e *Table) load(addr, length uint64) {
	for at, end := addr&^(cacheLine-1), min(addr+length, e.geometry.Size); at < end; at += cacheLine {
		e.loaded += e.space[at]
	}
}
