package memtable

import (
	"encoding/binary"

	"github.com/remotedram/remotedram/internal/protocol/layout"
)

// PrefetchKeys is the most keys that [Table.Prefetch] takes. The cache lines of so many all fit in the CPU's nearest
// cache.
const PrefetchKeys = 32

const cacheLine = 64

// Prefetch has the CPU load the memory that reads of these keys, or writes, will touch. It changes nothing, and takes no
// lock.
func (t *Table) Prefetch(keys []string, writes bool) {
	var hashes [PrefetchKeys]layout.Hash
	for i, key := range keys {
		hashes[i] = t.geometry.Hash(key)
	}
	t.prefetch(hashes[:len(keys)], writes)
}

// prefetch loads the home buckets of all keys, then their records, and for writes then the records' neighbours in the
// tree. The loads within each step do not depend on each other, so their cache misses overlap. What it reads may be
// changing, and is only a guess at an address.
func (t *Table) prefetch(hashes []layout.Hash, writes bool) {
	var buckets, records [PrefetchKeys]uint64
	for i, h := range hashes {
		buckets[i] = t.index.probe(h, 0)
		t.load(buckets[i], layout.BucketSize)
	}
	for i, h := range hashes {
		slot := t.guessSlot(buckets[i], h.Tag())
		if slot == 0 {
			t.load(t.index.probe(h, 1), layout.BucketSize)
		} else if record := slot.Record(); record > maxLinksSize && record < t.geometry.Size {
			// The range starts at the block's header.
			records[i] = record
			t.load(record-maxLinksSize, maxLinksSize+uint64(min(slot.Sealed(), 4*cacheLine)))
		}
	}
	for i := 0; i < len(hashes) && writes; i++ {
		if records[i] == 0 {
			continue
		}
		// All shards' trees have the same form.
		for _, neighbour := range t.shards[0].tree.guessNeighbours(records[i]) {
			if neighbour > maxLinksSize {
				t.load(neighbour-t.linksSize, t.linksSize)
			}
		}
	}
}

// guessSlot returns the first slot with a tag in a bucket, or 0. It needs no lock.
//
//go:norace
func (t *Table) guessSlot(bucket uint64, tag uint16) layout.Slot {
	b := (*layout.Bucket)(t.space[bucket:])
	for i := range layout.SlotsPerBucket {
		if slot := layout.Slot(binary.LittleEndian.Uint64(b[layout.SlotAddr(0, i):])); slot.Tag() == tag {
			return slot
		}
	}
	return 0
}

// prefetchRecords has the CPU load the keys of a segment, so that its split holds the shard's lock for less long.
//
//go:norace
func (t *Table) prefetchRecords(segment uint64) {
	for bucket := range layout.BucketsPerSegment {
		for i := range layout.SlotsPerBucket {
			at := layout.SlotAddr(t.geometry.BucketAddr(segment, bucket), i)
			t.load(layout.Slot(binary.LittleEndian.Uint64(t.space[at:])).Record(), cacheLine)
		}
	}
}

// load has the CPU fetch each cache line of a range, if that starts within the space.
func (t *Table) load(addr, length uint64) {
	if addr < t.geometry.Size {
		prefetchLines(&t.space[addr], (addr%cacheLine+length+cacheLine-1)/cacheLine)
	}
}

// prefetchLines starts to load one or more consecutive cache lines. It does not wait for them, and never faults.
//
//go:noescape
func prefetchLines(first *byte, count uint64)
