package memtable

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/protocol/layout"
)

func mustPut(t failer, e *Table, key string, value []byte) {
	_, err := put(e, key, value)
	if err != nil {
		t.Fatalf("put %q: %v", key, err)
	}
}

// putNumbers puts the numbers from from up to to as keys, with empty values.
func putNumbers(t failer, e *Table, from, to int) {
	for i := from; i < to; i++ {
		mustPut(t, e, fmt.Sprint(i), nil)
	}
}

func deleteNumbers(e *Table, from, to int) {
	for i := from; i < to; i++ {
		e.Delete(fmt.Sprint(i), false)
	}
}

func spill(t failer, e *Table, key string) {
	summary, _ := e.Stat(key)
	e.MarkSaved(key, summary.Generation)
	if !e.Spill(key) {
		t.Fatalf("key %q was not spilled", key)
	}
}

func (e *Table) home(key string) *layout.Bucket {
	return e.index.bucket(e.index.probe(e.geometry.Hash(key), 0))
}

// checkIndex verifies that the index has a slot for each indexed key and no other, and that
// exactly the buckets of its segments are valid.
func (e *Table) checkIndex(t failer) {
	var slots uint64
	for segment := range e.geometry.MaxSegments() {
		for i := range layout.BucketsPerSegment {
			addr := e.geometry.BucketAddr(segment, i)
			inUse := segment < e.index.segments
			if e.geometry.Valid(e.index.bucket(addr), addr) != inUse {
				t.Fatalf("bucket %d of segment %d of %d is valid: %t", i, segment, e.index.segments, !inUse)
			}
		}
	}
	for bucket := range e.index.buckets() {
		for record := range e.index.records(bucket) {
			slots++
			if !e.entryOf(record).slot.exists() {
				t.Fatalf("a search does not reach the slot of key %q", e.record(record).Key())
			}
		}
	}
	if slots != e.keys-e.growth.unindexed {
		t.Fatalf("%d slots are in use for %d keys, of which %d are unindexed", slots, e.keys, e.growth.unindexed)
	}
}

func TestAnEmptiedEngineHasAllItsMemoryAgain(t *testing.T) {
	e := newEngine(t, 2*memory.PageSize)
	fresh := e.Stats()
	for range 2 {
		putNumbers(t, e, 0, 30_000)
		deleteNumbers(e, 0, 30_000)
		grown := e.Stats()
		e.Maintain()
		shrunk := e.Stats()
		if grown.IndexBytes < 32*layout.SegmentSize || shrunk.IndexBytes != fresh.IndexBytes {
			t.Fatalf("the index went from %d to %d and then %d bytes", fresh.IndexBytes, grown.IndexBytes, shrunk.IndexBytes)
		}
		mustPut(t, e, "all", make([]byte, fresh.Pool.Capacity-200))
		e.Delete("all", false)
	}
}

// A user may be able to read what a reservation started with, and store it again.
func TestAMergeLeavesNothingBehind(t *testing.T) {
	e := newEngine(t, memory.PageSize)
	putNumbers(t, e, 0, 5000)
	grown := e.Segments()
	deleteNumbers(e, 100, 5000)
	e.Maintain()
	// The pool keeps one word of its own at the end of this.
	freed := e.space[e.geometry.BucketAddr(grown-1, 0) : e.geometry.BucketAddr(0, 0)-8]
	if !bytes.Equal(freed, make([]byte, len(freed))) {
		t.Error("the freed segments are not zeroed")
	}
}

func TestTheIndexShrinksOnlyOnceItsKeysHaveHalved(t *testing.T) {
	e := newEngine(t, memory.PageSize)
	const full = 4 * segmentKeys
	putNumbers(t, e, 0, full+1)
	for _, step := range []struct {
		keys     int
		segments uint64
	}{{full + 1, 5}, {full, 5}, {full/2 + 1, 5}, {full / 2, 4}, {full/4 + 1, 4}, {full / 4, 2}, {0, 1}} {
		deleteNumbers(e, step.keys, full+1)
		e.Maintain()
		if e.Segments() != step.segments {
			t.Errorf("%d keys have %d segments, want %d", step.keys, e.Segments(), step.segments)
		}
	}
}

func TestKeysMarksAndDeparturesSurviveResizing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		e := newEngine(t, memory.PageSize)
		// The counts of departures start where they will soon wrap around.
		for i := range layout.BucketsPerSegment {
			e.index.change(e.geometry.BucketAddr(0, i), func(b *layout.Bucket) { b.SetDepartures(math.MaxUint32 - 2) })
		}
		departures := map[string]uint32{}
		keys := 0
		for round := range 6 {
			target := rng.IntN(1 << (8 + rng.IntN(6)))
			putNumbers(t, e, keys, target)
			deleteNumbers(e, target, keys)
			keys = target
			for i := range 5 {
				key := fmt.Sprint("cold", round, "/", i)
				mustPut(t, e, key, nil)
				spill(t, e, key)
				departures[key] = e.home(key).Departures()
			}
			// A census may be half done when segments merge.
			e.BeginMarkRebuild()
			depths := map[string]uint8{}
			for key := range departures {
				e.KeepColdMark(key)
				depths[key] = e.home(key).Depth()
			}
			e.Maintain()
			e.EndMarkRebuild()
			e.checkIndex(t)
			for key, before := range departures {
				home := e.home(key)
				rise := int32(home.Departures() - before)
				if home.Complete() || rise < 0 || rise == 0 && home.Depth() < depths[key] {
					t.Fatalf("the home of %q has marks %b, and its departures rose by %d", key, home.Marks(), rise)
				}
				departures[key] = home.Departures()
			}
			if e.Stats().Keys != uint64(keys) {
				t.Fatalf("%d keys, want %d", e.Stats().Keys, keys)
			}
		}
	})
}

// keysOfSegment returns n keys that belong to one segment at a depth.
func keysOfSegment(e *Table, segment uint64, depth uint8, n int) []string {
	var keys []string
	for i := 0; len(keys) < n; i++ {
		key := fmt.Sprint("skewed", i)
		if e.geometry.Hash(key).SegmentAt(depth) == segment {
			keys = append(keys, key)
		}
	}
	return keys
}

func TestSegmentsWhoseKeysDoNotFitInOneStayApart(t *testing.T) {
	e := newEngine(t, memory.PageSize)
	putNumbers(t, e, 0, 8*segmentKeys)
	deleteNumbers(e, 0, 8*segmentKeys)
	// These all belong to segments 3 and 7, which are the next to merge.
	keys := keysOfSegment(e, 3, 2, layout.BucketsPerSegment*layout.SlotsPerBucket+1)
	for _, key := range keys {
		mustPut(t, e, key, nil)
	}
	for _, want := range []uint64{8, 4} {
		e.Maintain()
		e.checkIndex(t)
		if e.Segments() != want {
			t.Errorf("%d keys have %d segments, want %d", e.Stats().Keys, e.Segments(), want)
		}
		e.Delete(keys[0], false)
	}
}

func TestUnindexedKeysSurviveAMerge(t *testing.T) {
	e := newEngine(t, memory.PageSize)
	putNumbers(t, e, 0, 8*segmentKeys)
	deleteNumbers(e, 0, 8*segmentKeys)
	keys := keysOfSegment(e, 7, 3, 1000)
	for _, key := range keys {
		mustPut(t, e, key, nil)
	}
	e.Maintain()
	stats := e.Stats()
	if e.Segments() != 4 || stats.Unindexed == 0 {
		t.Fatalf("want 4 segments and unindexed keys; got %d and %+v", e.Segments(), stats)
	}
	for _, key := range keys {
		_, presence := e.Stat(key)
		if presence != Resident {
			t.Fatalf("key %q is lost", key)
		}
	}
}

func TestTheIndexDoesNotShrinkWhileItsMarksAreEdited(t *testing.T) {
	e := newEngine(t, memory.PageSize)
	putNumbers(t, e, 0, 5000)
	deleteNumbers(e, 0, 5000)
	grown := e.Segments()
	e.remark(func(m layout.Marks) layout.Marks {
		e.unlocked(e.Maintain)
		return m
	})
	during := e.Segments()
	e.Maintain()
	if during != grown || e.Segments() != 1 {
		t.Errorf("the index had %d segments before, %d during and %d after", grown, during, e.Segments())
	}
}

func TestTheIndexResizesDuringCompactionsAndCensuses(t *testing.T) {
	e := newEngine(t, memory.PageSize)
	var done atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		rng := rand.New(rand.NewPCG(1, 0))
		for i := 0; !done.Load(); i++ {
			key := fmt.Sprint("large", rng.IntN(6))
			// The node is often full, which is what makes it compact.
			_, _ = put(e, key, bytes.Repeat([]byte{byte(i)}, 1+rng.IntN(400<<10)))
			value, _, ok := e.get(key)
			if ok && bytes.Count(value, value[:1]) != len(value) {
				t.Errorf("key %s is damaged", key)
			}
			e.AssumeCold()
			e.BeginMarkRebuild()
			e.EndMarkRebuild()
		}
	})
	for range 20 {
		for i := range 3000 {
			_, _ = put(e, fmt.Sprint(i), nil)
		}
		deleteNumbers(e, 0, 3000)
		e.Maintain()
	}
	done.Store(true)
	wg.Wait()
	e.Maintain()
	e.check(t, e.tree.root, 0)
	e.checkIndex(t)
	stats := e.Stats()
	if stats.IndexBytes != layout.SegmentSize {
		t.Errorf("the index has not given its memory back: %+v", stats)
	}
}

// BenchmarkMerge measures the longest kind of merge, that of the most keys.
func BenchmarkMerge(b *testing.B) {
	e := newEngine(b, memory.PageSize)
	putNumbers(b, e, 0, segmentKeys+1)
	deleteNumbers(e, mergeKeys, segmentKeys+1)
	for b.Loop() {
		e.index.merge()
		b.StopTimer()
		e.index.split()
		b.StartTimer()
	}
}
