package memtable

import (
	"runtime"

	"github.com/remotedram/remotedram/internal/protocol/layout"
)

// mergeKeys is the most keys that a merged segment has, on average. It is half of what
// makes a segment split, so the keys must double or halve before a resize is undone.
const mergeKeys = segmentKeys / 2

// mergesPerPause keeps mu held for about as long as a compaction does between its pauses.
// Yielding after every merge would make a busy node slow to shrink.
const mergesPerPause = 4

func (e *Table) wantsMerge() bool {
	return e.index.segments > 1 && e.growth.remarking == 0 && e.keys <= baseOf(e.index.segments-1)*mergeKeys
}

// shrinkIndex merges segments while the index is too large for its keys, and gives their
// memory back to the pool. It is called with mu held, and lets go of it meanwhile.
func (e *Table) shrinkIndex() {
	merges := uint64(0)
	// The limit ends the loop even if writers split segments as fast as it merges them.
	for limit := e.index.segments; merges < limit && e.wantsMerge(); {
		if !e.index.merge() {
			break
		}
		e.segments.Store(e.index.segments)
		merges++
		if merges%mergesPerPause == 0 {
			e.unlocked(runtime.Gosched)
		}
	}
	if merges > 0 {
		e.releaseSegments()
	}
}

// releaseSegments gives the pool all ceded segments that are not in use. It is called with
// mu held, and lets go of it while it waits for a compaction to end.
func (e *Table) releaseSegments() {
	e.unlocked(e.compactor.Lock)
	defer e.compactor.Unlock()
	e.pool.Extend((e.growth.ceded - e.index.segments) * layout.SegmentSize)
	e.growth.ceded = e.index.segments
}
