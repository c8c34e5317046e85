package memtable

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store/alloc"
)

const (
	segmentSlots = layout.BucketsPerSegment * layout.SlotsPerBucket
	// The index starts to double when it has segmentKeys keys for each segment, which makes it three quarters full. It
	// then splits one segment for every splitEvery new keys, so no write waits for more than one split, and the last
	// segment is six sevenths full when its turn comes.
	segmentKeys = segmentSlots * 3 / 4
	splitEvery  = segmentSlots*6/7 - segmentKeys
	// Once under 1/crowdedDivisor of the space is free, few more keys will fit, and the index would grow at their cost. It
	// then starts to double only when it is six sevenths full, and ends at eight ninths.
	crowdedDivisor    = 4
	crowdedKeys       = segmentSlots * 6 / 7
	crowdedSplitEvery = segmentSlots*8/9 - crowdedKeys
	// mergeKeys is the most keys that a merged segment has, on average. It is half of what makes a segment split, so the
	// keys must double or halve before a resize is undone.
	mergeKeys = segmentKeys / 2
	// retryEvery is how many more keys for each segment there must be before a growth that has failed is tried again.
	retryEvery = 32
	// reindexKeys is how many keys are looked at in one step of the search for those that have no slot.
	reindexKeys = 64
)

// resizer decides when the index grows and shrinks, and moves the boundary between the index and the pool to suit.
//
// The index takes its memory from the top of the pool, so a pinned block there can keep it from growing. New keys that
// then find no slot are in the tree alone, and their home buckets are marked as Unindexed, until [Table.Maintain] can give
// them slots.
type resizer struct {
	table *Table
	// growAbove is the number of keys above which a write tries to grow the index. It changes under mu.
	growAbove atomic.Uint64
	// owned counts the segments that lie above the pool, whether or not the index uses them yet. It changes under mu.
	owned atomic.Uint64

	// mu guards the rest, and is held during a split or a merge.
	mu sync.Mutex
	// markEdits counts the calls of [Table.editMarks] that are under way.
	markEdits int
	// halves is where a split builds its two segments, and a merge its one.
	halves *[2]segment
}

func (r *resizer) init(t *Table) {
	r.table, r.halves = t, new([2]segment)
	r.owned.Store(t.Segments())
	r.growAbove.Store(r.capacity())
}

// Maintain shrinks an index that has become too large for its keys, catches up on growth that was held back, frees the
// shards' spare blocks, and advances the clock by which pins age. Call it about once a second, from one goroutine.
func (t *Table) Maintain() {
	t.pool.SetTime(time.Since(t.started))
	t.pool.CollectSpares()
	t.resizer.shrink()
	if caughtUp := t.resizer.catchUp(); caughtUp {
		for number := range t.shards {
			t.reindex(uint64(number))
		}
	}
}

// capacity returns the most keys for which the index is not due to grow.
func (r *resizer) capacity() uint64 {
	base, split := baseOf(r.table.Segments()), r.table.Segments()-baseOf(r.table.Segments())
	if r.table.Available() < r.table.geometry.Size/crowdedDivisor {
		return base*crowdedKeys + split*crowdedSplitEvery
	}
	return base*segmentKeys + split*splitEvery
}

// step returns how many segments the index takes from the pool at a time.
func (r *resizer) step() uint64 { return max(baseOf(r.table.Segments())/16, 1) }

// growForWrite splits one segment, unless another call is resizing the index. If the attempt is not the last and too
// little is free for that, it returns a [Shortage]. If the attempt may not wait and many records are in the way, it returns
// [alloc.ErrWouldWait]. After any other failure the write goes ahead.
func (r *resizer) growForWrite(keys uint64, attempt Attempt) error {
	if locked := r.mu.TryLock(); !locked {
		return nil
	}
	defer r.mu.Unlock()
	if capacity := max(r.growAbove.Load(), r.capacity()); keys <= capacity {
		r.growAbove.Store(capacity)
		return nil
	}
	if !attempt.Last && r.owned.Load() == r.table.Segments() {
		r.table.pool.CollectSpares()
		if shortfall := r.table.pool.Shortfall(r.step() * layout.SegmentSize); shortfall > 0 {
			return &Shortage{Bytes: shortfall}
		}
	}
	if err := r.grow(keys, attempt.MayWait); errors.Is(err, alloc.ErrWouldWait) {
		return err
	}
	return nil
}

// catchUp splits segments for as long as that is due, and reports whether there was memory for all.
func (r *resizer) catchUp() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.growAbove.Store(r.capacity())
	for keys := r.table.Keys(); keys > r.capacity(); runtime.Gosched() {
		if err := r.grow(keys, true); err != nil {
			return false
		}
	}
	return true
}

// grow splits one segment, or returns why [alloc.Pool.Shrink] had no memory for it. It does not wait for a compaction that
// is under way, since a later write can try again. It needs mu.
func (r *resizer) grow(keys uint64, mayWait bool) error {
	t, segments := r.table, r.table.Segments()
	if r.owned.Load() == segments {
		err := t.pool.Shrink(r.step()*layout.SegmentSize, mayWait)
		if errors.Is(err, alloc.ErrNoMemory) || errors.Is(err, alloc.ErrObstructed) {
			r.growAbove.Store(keys + baseOf(segments)*retryEvery)
		}
		if err != nil {
			return err
		}
		r.owned.Add(r.step())
	}
	t.prefetchRecords(segments - baseOf(segments))
	s := t.shardOf(segments)
	s.Lock()
	t.index.split(r.halves)
	s.Unlock()
	r.growAbove.Store(r.capacity())
	return nil
}

// addMarkEdits changes markEdits, once no merge is under way.
func (r *resizer) addMarkEdits(n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.markEdits += n
}

// mergeDue reports whether the index is too large for its keys, and may shrink now. It needs mu.
func (r *resizer) mergeDue() bool {
	t, segments := r.table, r.table.Segments()
	return segments > uint64(len(t.shards)) && r.markEdits == 0 && t.Keys() <= baseOf(segments-1)*mergeKeys
}

// shrink merges segments while the index is too large for its keys, and gives their memory back to the pool.
func (r *resizer) shrink() {
	r.mu.Lock()
	defer r.mu.Unlock()
	t, before := r.table, r.table.Segments()
	for merged := true; merged && r.mergeDue(); {
		s := t.shardOf(t.Segments() - 1)
		s.Lock()
		merged = t.index.merge(&r.halves[0])
		s.Unlock()
	}
	if segments := t.Segments(); segments < before {
		t.pool.Extend((r.owned.Load() - segments) * layout.SegmentSize)
		r.owned.Store(segments)
	}
}

// leaveUnindexed records that a new key has found no slot.
func (s *shard) leaveUnindexed(h layout.Hash) {
	s.unindexed++
	s.marked = true
	s.table.index.addMarks(h, layout.Unindexed)
}

// reindex finds slots for the unindexed keys of a shard. If all have one, it removes the shard's Unindexed marks.
func (t *Table) reindex(number uint64) {
	s := t.shardOf(number)
	s.Lock()
	defer s.Unlock()
	if !s.marked {
		return
	}
	for from := s.reindexFrom(""); from != ""; from = s.reindexFrom(from) {
		s.pauseUnlocking()
	}
	// A split during a pause copies marks only to a later segment. A key that is left unindexed meanwhile sets marked again.
	s.marked = false
	for segment := number; segment < t.Segments() && s.unindexed == 0; segment += uint64(len(t.shards)) {
		t.index.editMarks(segment, func(m layout.Marks) layout.Marks { return m &^ layout.Unindexed })
		s.pauseUnlocking()
	}
	s.marked = s.marked || s.unindexed > 0
}

// reindexFrom finds slots for the unindexed keys among the next few. It returns the key at which to go on, or "".
func (s *shard) reindexFrom(key string) string {
	for at, left := s.tree.seek(key), reindexKeys; at != 0 && s.unindexed > 0; at, left = s.tree.next(at), left-1 {
		if left == 0 {
			return string(s.tree.key(at))
		}
		if found := s.locate(at); !found.slot.exists() {
			if indexed := s.table.index.insert(found.hash, at); indexed {
				s.unindexed--
			}
		}
	}
	return ""
}

// pauseUnlocking lets others use the shard.
func (s *shard) pauseUnlocking() {
	s.Unlock()
	runtime.Gosched()
	s.Lock()
}
