package store

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// partitioned returns the map of a single node with many partitions.
func partitioned(policies ...clustermap.Policy) *clustermap.Map {
	return &clustermap.Map{
		Cluster: 1, Version: uint64(time.Now().UnixNano()), Replicas: 1, Policies: policies, Members: []clustermap.Member{{ID: 1}},
		Partitions: slices.Repeat([]clustermap.Partition{{Replicas: []clustermap.NodeID{1}}}, 4096),
	}
}

// newSharded returns a store without a disk that is large enough for several shards.
func newSharded(policies ...clustermap.Policy) *testStore {
	b := &testStore{Store: New(memtable.New(make([]byte, 32<<20))), timeout: time.Minute}
	b.SetMap(1, partitioned(policies...))
	return b
}

func TestCountsKeepUpWithWritersOfAllPartitions(t *testing.T) {
	b := newSharded()
	const writers, keys = 4, 700
	models := make([]contents, writers)
	var done atomic.Bool
	var group sync.WaitGroup
	for writer := range writers {
		models[writer] = contents{}
		group.Go(func() {
			for random := rand.New(rand.NewPCG(uint64(writer), 0)); !done.Load(); {
				key, v := fmt.Sprint("p", writer, "/", random.IntN(keys)), value{}
				delete(models[writer], key)
				if random.IntN(5) > 0 {
					v = value{1, pattern.MinSize + random.IntN(300), generations.Next(time.Now())}
					models[writer][key] = v
				}
				if err := b.write(key, v); err != nil {
					t.Error(err)
				}
			}
		})
	}
	await(t, "more than a page of keys", func() bool { return b.Stats().Keys > 2000 })
	for i := range 21 {
		b.SetMap(1, partitioned(clustermap.Policy{Prefix: []string{"p", "p1"}[i%2]}))
		must(t, b.CountKeys(t.Context()))
	}
	done.Store(true)
	group.Wait()
	for _, part := range models[1:] {
		maps.Copy(models[0], part)
	}
	b.checkCounts(t, models[0])
}

func TestConcurrentWritersFillAQuotaExactly(t *testing.T) {
	const size, fit = 100, 5000
	const payload = size + 2*len("q/0/0000")
	b := newSharded(clustermap.Policy{Prefix: "q/", Quota: int64(fit * payload)})
	var group sync.WaitGroup
	for writer := range 8 {
		group.Go(func() {
			for i := range fit + 1 {
				err := b.write(fmt.Sprintf("q/%d/%04d", writer, i), value{1, size, generations.Next(time.Now())})
				if _, refused := errors.AsType[*LimitError](err); refused {
					return
				} else if err != nil {
					t.Error(err)
				}
			}
		})
	}
	group.Wait()
	if keys := b.Stats().Keys; keys != fit {
		t.Errorf("%d keys were written, and %d fit", keys, fit)
	}
}

// The values do not fit in memory, so each write and each read spills another.
func TestAListingHasTheKeysThatMoveBetweenMemoryAndDisk(t *testing.T) {
	eachDurability(t, func(t *testing.T, durability Durability, random *rand.Rand) {
		b := mustOpen(t, vfs.NewMem(), durability)
		model := contents{}
		for i := range 150 {
			key := fmt.Sprint(i%3, "/", i)
			model[key] = value{1, 20_000, generations.Next(time.Now())}
			must(t, b.write(key, model[key]))
		}
		keys := slices.Sorted(maps.Keys(model))
		for range 20 {
			var listed []string
			// keep runs in the middle of the listing's look at memory. Another goroutine uses the store meanwhile.
			disturb := func(kvstore.Entry) bool {
				if random.IntN(10) == 0 {
					key, failed := keys[random.IntN(len(keys))], make(chan error)
					go func() { failed <- b.write(key, value{1, 20_000, generations.Next(time.Now())}) }()
					must(t, <-failed)
				}
				return true
			}
			page, err := b.page(b.wait(), kvstore.Query{}, disturb)
			must(t, err)
			for _, e := range page.Entries {
				listed = append(listed, e.Key)
			}
			if !slices.Equal(listed, keys) {
				t.Fatalf("listed %q, want %q", listed, keys)
			}
		}
		must(t, b.Close())
	})
}

func TestAWaiterIsToldOfOneChangeUnlessItHasStopped(t *testing.T) {
	b := newSharded()
	var told [3]int
	stopFirst := b.OnChange("k", func() { told[0]++ })
	b.OnChange("k", func() { told[1]++ })()
	stopOther := b.OnChange("other", func() { told[2]++ })
	for range 2 {
		must(t, b.write("k", value{1, 100, generations.Next(time.Now())}))
	}
	stopFirst()
	stopOther()
	if left := b.waiters.keys.Load(); told != [3]int{1, 0, 0} || left != 0 {
		t.Errorf("the waiters were told %d times, and %d keys still have some", told, left)
	}
}
