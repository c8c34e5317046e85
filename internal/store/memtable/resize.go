package memtable

import (
	"runtime"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

const (
	// The index starts to double when it has segmentKeys keys for each segment, which makes it three quarters full. It
	// then splits one segment for every splitEvery new keys, so no write waits for more than one split.
	segmentKeys = layout.BucketsPerSegment * layout.SlotsPerBucket * 3 / 4
	splitEvery  = 32
	// mergeKeys is the most keys that a merged segment has, on average. It is half of what makes a segment split, so the
	// keys must double or halve before a resize is undone.
	mergeKeys = segmentKeys / 2
	// mergesPerPause keeps mu held for about as long as a compaction does between its pauses. Yielding after every merge
	// would make a busy node slow to shrink.
	mergesPerPause = 4
)

// resizer decides when the index grows and shrinks, and moves the boundary between the index and the pool to suit.
// The table's mu guards it.
//
// The index takes its memory from the top of the pool, so a pinned block there can keep it from growing. New keys that
// then find no slot are in the tree alone, and their home buckets are marked as Unindexed, until [Table.Maintain] can give
// them slots.
type resizer struct {
	*Table
	// owned counts the segments that lie above the pool, whether or not the index uses them yet.
	owned uint64
	// retryAt is the count of commits before which a growth that failed is not tried again.
	retryAt uint64
	// unindexed counts the keys that have no slot, and marked is whether any bucket may have the Unindexed mark.
	unindexed uint64
	marked    bool
	// markEdits counts the calls of [Table.editMarks] that are under way.
	markEdits int
}

// Maintain shrinks an index that has become too large for its keys, catches up on growth that was held back, and advances
// the clock by which pins age. Call it about once a second.
func (t *Table) Maintain() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pool.SetTime(time.Since(t.started))
	r := &t.resizer
	r.shrinkUnlocking()
	r.retryAt = 0
	for grew := r.growUnlocking(); grew; grew = r.growUnlocking() {
		t.runUnlocking(runtime.Gosched)
	}
	if !r.marked || r.splitDue() {
		return
	}
	for from := r.reindex(""); from != ""; from = r.reindex(from) {
		t.runUnlocking(runtime.Gosched)
	}
	if r.unindexed == 0 {
		r.marked = false
		for segment := range t.index.segments {
			t.index.editMarks(segment, func(m layout.Marks) layout.Marks { return m &^ layout.Unindexed })
		}
	}
}

// splitDue reports whether the keys have outgrown the index.
func (r *resizer) splitDue() bool {
	base := r.index.base()
	return r.keys > base*segmentKeys+(r.index.segments-base)*splitEvery
}

// step returns how many segments the index takes from the pool at a time.
func (r *resizer) step() uint64 { return max(r.index.base()/16, 1) }

// shortfall returns how much more must be free for the index to grow, if it is due to.
func (r *resizer) shortfall() uint64 {
	if !r.splitDue() || r.owned > r.index.segments || r.commits < r.retryAt {
		return 0
	}
	return r.pool.Shortfall(r.step() * layout.SegmentSize)
}

// growUnlocking splits one segment if that is due and there is memory for it. It reports whether it did.
func (r *resizer) growUnlocking() bool {
	if !r.splitDue() {
		return false
	}
	if r.owned == r.index.segments {
		if took := r.takeSegmentsUnlocking(); !took {
			return false
		}
	}
	r.index.split()
	r.segments.Store(r.index.segments)
	return true
}

// takeSegmentsUnlocking has the pool give up memory for more segments, and reports whether it did. It does not wait for
// a compaction that is under way, since a later write can try again.
func (r *resizer) takeSegmentsUnlocking() bool {
	if r.commits < r.retryAt || !r.compactor.TryLock() {
		return false
	}
	defer r.compactor.Unlock()
	n := r.step()
	if err := r.pool.Shrink(n * layout.SegmentSize); err != nil {
		r.retryAt = r.commits + r.index.base()*splitEvery
		return false
	}
	r.owned += n
	return true
}

// leaveUnindexed records that a new key has found no slot.
func (r *resizer) leaveUnindexed(h layout.Hash) {
	r.unindexed++
	r.marked = true
	r.index.addMarks(h, layout.Unindexed)
}

// reindex finds slots for the unindexed keys in one page of the tree. It returns the first key of the next page, or "".
func (r *resizer) reindex(from string) string {
	for at, left := r.tree.seek(from), request.MaxPageSize; at != 0 && r.unindexed > 0; at, left = r.tree.next(at), left-1 {
		if left == 0 {
			return string(r.record(at).Key())
		}
		if found := r.locate(at); !found.slot.exists() {
			if indexed := r.index.insert(found.hash, at); indexed {
				r.unindexed--
			}
		}
	}
	return ""
}

// mergeDue reports whether the index is too large for its keys, and may shrink now.
func (r *resizer) mergeDue() bool {
	return r.index.segments > 1 && r.markEdits == 0 && r.keys <= baseOf(r.index.segments-1)*mergeKeys
}

// shrinkUnlocking merges segments while the index is too large for its keys, and gives their memory back to the pool.
func (r *resizer) shrinkUnlocking() {
	merges := uint64(0)
	// The limit ends the loop even if writers split segments as fast as it merges them.
	for limit := r.index.segments; merges < limit && r.mergeDue(); {
		if merged := r.index.merge(); !merged {
			break
		}
		r.segments.Store(r.index.segments)
		merges++
		if merges%mergesPerPause == 0 {
			r.runUnlocking(runtime.Gosched)
		}
	}
	if merges > 0 {
		r.runUnlocking(r.compactor.Lock)
		defer r.compactor.Unlock()
		r.pool.Extend((r.owned - r.index.segments) * layout.SegmentSize)
		r.owned = r.index.segments
	}
}
