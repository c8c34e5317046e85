package memtable

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/protocol/layout"
)

func mustPut(t failer, table *Table, key string, value []byte) {
	_, err := put(table, key, value)
	if err != nil {
		t.Fatalf("put %q: %v", key, err)
	}
}

// putNumbers puts the numbers from from up to to as keys, with empty values.
func putNumbers(t failer, table *Table, from, to int) {
	for i := from; i < to; i++ {
		mustPut(t, table, fmt.Sprint(i), nil)
	}
}

func deleteNumbers(table *Table, from, to int) {
	for i := from; i < to; i++ {
		table.Delete(fmt.Sprint(i), false)
	}
}

func spill(t failer, table *Table, key string) {
	summary, _ := table.Stat(key)
	table.MarkSaved(key, summary.Generation)
	if !table.Spill(key) {
		t.Fatalf("key %q was not spilled", key)
	}
}

func (table *Table) home(key string) *layout.Bucket {
	return table.index.bucket(table.index.probe(table.geometry.Hash(key), 0))
}

// checkIndex verifies that the index has a slot for each indexed key and no other, and that
// exactly the buckets of its segments are valid.
func (table *Table) checkIndex(t failer) {
	var slots uint64
	for segment := range table.geometry.MaxSegments() {
		for i := range layout.BucketsPerSegment {
			addr := table.geometry.BucketAddr(segment, i)
			inUse := segment < table.Segments()
			if table.geometry.Valid(table.index.bucket(addr), addr) != inUse {
				t.Fatalf("bucket %d of segment %d of %d is valid: %t", i, segment, table.Segments(), !inUse)
			}
		}
	}
	for bucket := range table.index.buckets() {
		for record := range table.index.records(bucket) {
			slots++
			if !table.shardOf(bucket / layout.BucketsPerSegment).locate(record).slot.exists() {
				t.Fatalf("a search does not reach the slot of key %q", table.record(record).Key())
			}
		}
	}
	if stats := table.Stats(); slots != stats.Keys-stats.Unindexed {
		t.Fatalf("%d slots are in use for %d keys, of which %d are unindexed", slots, stats.Keys, stats.Unindexed)
	}
}

func TestAnEmptiedTableHasAllItsMemoryAgain(t *testing.T) {
	table := newTable(2 * memory.PageSize)
	fresh := table.Stats()
	for range 2 {
		putNumbers(t, table, 0, 30_000)
		deleteNumbers(table, 0, 30_000)
		grown := table.Stats()
		table.Maintain()
		shrunk := table.Stats()
		if grown.IndexBytes < 16*layout.SegmentSize || shrunk.IndexBytes != fresh.IndexBytes {
			t.Fatalf("the index went from %d to %d and then %d bytes", fresh.IndexBytes, grown.IndexBytes, shrunk.IndexBytes)
		}
		mustPut(t, table, "all", make([]byte, fresh.Pool.Capacity-200))
		table.Delete("all", false)
	}
}

// A user may be able to read what a reservation started with, and store it again.
func TestAMergeLeavesNothingBehind(t *testing.T) {
	table := newTable(memory.PageSize)
	putNumbers(t, table, 0, 5000)
	grown := table.Segments()
	deleteNumbers(table, 100, 5000)
	table.Maintain()
	// The pool keeps a few bytes of its own at the end of this.
	freed := table.space[table.geometry.BucketAddr(grown-1, 0) : table.geometry.BucketAddr(0, 0)-24]
	if !bytes.Equal(freed, make([]byte, len(freed))) {
		t.Error("the freed segments are not zeroed")
	}
}

func TestTheIndexShrinksOnlyOnceItsKeysHaveHalved(t *testing.T) {
	table := newTable(memory.PageSize)
	const full = 4 * segmentKeys
	putNumbers(t, table, 0, full+1)
	for _, step := range []struct {
		keys     int
		segments uint64
	}{{full + 1, 5}, {full, 5}, {full/2 + 1, 5}, {full / 2, 4}, {full/4 + 1, 4}, {full / 4, 2}, {0, 1}} {
		deleteNumbers(table, step.keys, full+1)
		table.Maintain()
		if table.Segments() != step.segments {
			t.Errorf("%d keys have %d segments, want %d", step.keys, table.Segments(), step.segments)
		}
	}
}

func TestKeysMarksAndVersionsSurviveResizing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		table := newTable(memory.PageSize)
		// The versions start where they will soon wrap around.
		for i := range layout.BucketsPerSegment {
			table.index.change(table.geometry.BucketAddr(0, i), func(b *layout.Bucket) { b.SetVersion(1<<layout.BucketVersionBits - 5) })
		}
		versions := map[string]uint64{}
		keys := 0
		for round := range 6 {
			target := rng.IntN(1 << (8 + rng.IntN(6)))
			putNumbers(t, table, keys, target)
			deleteNumbers(table, target, keys)
			keys = target
			for i := range 5 {
				key := fmt.Sprint("cold", round, "/", i)
				mustPut(t, table, key, nil)
				spill(t, table, key)
				versions[key] = table.home(key).Version()
			}
			// A rebuild of the marks may be half done when segments merge.
			table.BeginMarkRebuild()
			depths := map[string]uint8{}
			for key := range versions {
				table.KeepColdMark(key)
				depths[key] = table.home(key).Depth()
			}
			table.Maintain()
			table.EndMarkRebuild()
			table.checkIndex(t)
			for key, before := range versions {
				const unusedBits = 64 - layout.BucketVersionBits
				home := table.home(key)
				rise := int64((home.Version()-before)<<unusedBits) >> unusedBits
				if home.Complete() || rise < 0 || rise == 0 && home.Depth() < depths[key] {
					t.Fatalf("the home of %q has marks %b, and its versions rose by %d", key, home.Marks(), rise)
				}
				versions[key] = home.Version()
			}
			if table.Stats().Keys != uint64(keys) {
				t.Fatalf("%d keys, want %d", table.Stats().Keys, keys)
			}
		}
	})
}

// keysOfSegment returns n keys that belong to one segment at a depth.
func keysOfSegment(table *Table, segment uint64, depth uint8, n int) []string {
	var keys []string
	for i := 0; len(keys) < n; i++ {
		key := fmt.Sprint("skewed", i)
		if table.geometry.Hash(key).SegmentAt(depth) == segment {
			keys = append(keys, key)
		}
	}
	return keys
}

func TestSegmentsWhoseKeysDoNotFitInOneStayApart(t *testing.T) {
	table := newTable(memory.PageSize)
	putNumbers(t, table, 0, 8*segmentKeys)
	deleteNumbers(table, 0, 8*segmentKeys)
	// These all belong to segments 3 and 7, which are the next to merge.
	keys := keysOfSegment(table, 3, 2, layout.BucketsPerSegment*layout.SlotsPerBucket+1)
	for _, key := range keys {
		mustPut(t, table, key, nil)
	}
	for _, want := range []uint64{8, 4} {
		table.Maintain()
		table.checkIndex(t)
		if table.Segments() != want {
			t.Errorf("%d keys have %d segments, want %d", table.Stats().Keys, table.Segments(), want)
		}
		table.Delete(keys[0], false)
	}
}

func TestUnindexedKeysSurviveAMerge(t *testing.T) {
	table := newTable(memory.PageSize)
	putNumbers(t, table, 0, 8*segmentKeys)
	deleteNumbers(table, 0, 8*segmentKeys)
	keys := keysOfSegment(table, 7, 3, segmentSlots+100)
	for _, key := range keys {
		mustPut(t, table, key, nil)
	}
	table.Maintain()
	stats := table.Stats()
	if table.Segments() != 4 || stats.Unindexed == 0 {
		t.Fatalf("want 4 segments and unindexed keys; got %d and %+v", table.Segments(), stats)
	}
	for _, key := range keys {
		_, presence := table.Stat(key)
		if presence != Resident {
			t.Fatalf("key %q is lost", key)
		}
	}
}

func TestTheIndexDoesNotShrinkWhileItsMarksAreEdited(t *testing.T) {
	table := newTable(memory.PageSize)
	putNumbers(t, table, 0, 5000)
	deleteNumbers(table, 0, 5000)
	grown := table.Segments()
	table.editMarks(func(m layout.Marks) layout.Marks {
		table.shards[0].Unlock()
		defer table.shards[0].Lock()
		table.Maintain()
		return m
	})
	during := table.Segments()
	table.Maintain()
	if during != grown || table.Segments() != 1 {
		t.Errorf("the index had %d segments before, %d during and %d after", grown, during, table.Segments())
	}
}

func TestTheIndexResizesDuringCompactionsAndMarkRebuilds(t *testing.T) {
	const shards = 2
	table := newSharded(make([]byte, memory.PageSize), shards)
	var done atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		rng := rand.New(rand.NewPCG(1, 0))
		for i := 0; !done.Load(); i++ {
			key := fmt.Sprint("large", rng.IntN(6))
			// The node is often full, which is what makes it compact.
			_, _ = put(table, key, bytes.Repeat([]byte{byte(i)}, 1+rng.IntN(400<<10)))
			value, _, ok := table.get(key)
			if ok && bytes.Count(value, value[:1]) != len(value) {
				t.Errorf("key %s is damaged", key)
			}
			table.AssumeCold()
			table.BeginMarkRebuild()
			table.EndMarkRebuild()
		}
	})
	for range 20 {
		for i := range 6000 {
			_, _ = put(table, fmt.Sprint(i), nil)
		}
		deleteNumbers(table, 0, 6000)
		table.Maintain()
	}
	done.Store(true)
	wg.Wait()
	table.Maintain()
	table.check(t)
	table.checkIndex(t)
	stats := table.Stats()
	if stats.IndexBytes != shards*layout.SegmentSize {
		t.Errorf("the index has not given its memory back: %+v", stats)
	}
}

// BenchmarkMerge measures the longest kind of merge, that of the most keys.
func BenchmarkMerge(b *testing.B) {
	table := newTable(memory.PageSize)
	putNumbers(b, table, 0, segmentKeys+1)
	deleteNumbers(table, mergeKeys, segmentKeys+1)
	for b.Loop() {
		table.index.merge(&table.resizer.halves[0])
		b.StopTimer()
		table.index.split(table.resizer.halves)
		b.StartTimer()
	}
}

func TestTheIndexOfANearlyFullTableGetsFullerBeforeItGrows(t *testing.T) {
	table := newTable(memory.PageSize)
	mustPut(t, table, "large", make([]byte, memory.PageSize*3/4))
	putNumbers(t, table, 1, crowdedKeys)
	table.Maintain()
	crowded := table.Segments()
	table.Delete("large", false)
	table.Maintain()
	if crowded != 1 || table.Segments() != 2 {
		t.Errorf("the index had %d segments in a full table, and then %d", crowded, table.Segments())
	}
}
