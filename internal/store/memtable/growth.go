package memtable

import (
	"runtime"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

// The index doubles when it is three quarters full, one segment for every
// splitEvery new keys, so no write waits for more than one split.
const (
	segmentKeys = layout.BucketsPerSegment * layout.SlotsPerBucket * 3 / 4
	splitEvery  = 32
)

// growth is the state of the index's growth. A held block at the top of the pool
// can stop it. Keys that then find no slot live in the tree alone, and their
// home bucket says so, until [Table.Tidy] can index them.
type growth struct {
	// ceded counts the segments that the pool has given up, in use or not.
	ceded uint64
	// retryAt is the count of commits before which a failed growth is not tried again.
	retryAt   uint64
	unindexed uint64
	// incomplete is whether any bucket may be marked so.
	incomplete bool
	// remarking counts the calls of [Table.remark] that are under way.
	remarking int
}

func (e *Table) wantsSplit() bool {
	base := e.index.base()
	return e.keys > base*segmentKeys+(e.index.segments-base)*splitEvery
}

// growIndex splits one segment if that is due, and reports whether it did. It
// is called with mu held, and may let go of it meanwhile.
func (e *Table) growIndex() bool {
	if !e.wantsSplit() || e.growth.ceded == e.index.segments && !e.claimSegments() {
		return false
	}
	e.index.split()
	e.segments.Store(e.index.segments)
	return true
}

func (e *Table) claimSize() uint64 { return max(e.index.base()/16, 1) }

// indexShortfall returns how much more must be free for the index to grow, if it is due to.
func (e *Table) indexShortfall() uint64 {
	if !e.wantsSplit() || e.growth.ceded > e.index.segments || e.commits < e.growth.retryAt {
		return 0
	}
	return e.pool.Shortfall(e.claimSize() * layout.SegmentSize)
}

func (e *Table) claimSegments() bool {
	if e.commits < e.growth.retryAt || !e.compactor.TryLock() {
		return false
	}
	defer e.compactor.Unlock()
	n := e.claimSize()
	if e.pool.Shrink(n*layout.SegmentSize) != nil {
		e.growth.retryAt = e.commits + e.index.base()*splitEvery
		return false
	}
	e.growth.ceded += n
	return true
}

func (e *Table) leaveUnindexed(h layout.Hash) {
	e.growth.unindexed++
	e.growth.incomplete = true
	e.index.addMarks(h, layout.Unindexed)
}

// Maintain shrinks an index that has become too large for its keys, catches up on growth that
// was held back, and lets the pool's holds age. Call it about once a second.
func (e *Table) Maintain() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pool.SetTime(time.Since(e.started))
	e.shrinkIndex()
	e.growth.retryAt = 0
	for e.growIndex() {
		e.unlocked(runtime.Gosched)
	}
	if !e.growth.incomplete || e.wantsSplit() {
		return
	}
	for from := e.reindex(""); from != ""; from = e.reindex(from) {
		e.unlocked(runtime.Gosched)
	}
	if e.growth.unindexed == 0 {
		e.growth.incomplete = false
		for segment := range e.index.segments {
			e.index.remark(segment, func(m layout.Marks) layout.Marks { return m &^ layout.Unindexed })
		}
	}
}

// reindex finds slots for a page of keys and returns the first key of the next, or "".
func (e *Table) reindex(from string) string {
	for at, left := e.tree.seek(from), request.MaxPageSize; at != 0 && e.growth.unindexed > 0; at, left = e.tree.next(at), left-1 {
		if left == 0 {
			return string(e.record(at).Key())
		}
		if found := e.entryOf(at); !found.slot.exists() && e.index.insert(found.hash, at) {
			e.growth.unindexed--
		}
	}
	return ""
}
