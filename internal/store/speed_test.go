package store

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// loadedStore is a store without a disk, whose keys have 16 bytes and whose values have 100.
type loadedStore struct {
	*Store
	keys int
}

func newLoadedStore(b *testing.B, keys int) loadedStore {
	space, err := memory.NewSpace(b.Context(), max(uint64(keys)*256, 256<<20)&^(memory.PageSize-1), memory.NUMAPolicy{})
	must(b, err)
	b.Cleanup(func() { _ = space.Close() })
	s := loadedStore{New(memtable.New(space.Bytes)), keys}
	s.SetMap(1, partitioned())
	c := s.newCaller(0)
	for i := range keys {
		c.put(b, fmt.Sprintf("key%013d", i))
	}
	return s
}

// caller does what a node does for the requests of one session.
type caller struct {
	loadedStore
	// drawn has random keys in a row, as frames do, and next is where the next batch starts.
	drawn       []string
	next        int
	generations request.Generations
	change      Change
	value       [100]byte
}

func (s loadedStore) newCaller(drawn int) *caller { return s.newCallerOf(drawn, 0, 1) }

// newCallerOf returns one of several callers, which have no key in common.
func (s loadedStore) newCallerOf(drawn, number, callers int) *caller {
	c := &caller{loadedStore: s, generations: request.Generations{Incarnation: s.Geometry().Incarnation}}
	for range drawn {
		c.drawn = append(c.drawn, fmt.Sprintf("key%013d", rand.IntN(s.keys/callers)*callers+number))
	}
	return c
}

func (c *caller) batch(n int) []string {
	c.next = (c.next + n) % len(c.drawn)
	return c.drawn[c.next:][:n]
}

func (c *caller) put(b *testing.B, key string) {
	r, err := c.Reserve(Wait{}, key, uint64(len(c.value)), nil)
	if err == nil {
		c.change.Key, c.change.Info.Generation = key, c.generations.Next(time.Time{})
		c.change.SetValue(r, int64(copy(r.Value, c.value[:])))
		c.change.Old, err = c.Stat(Wait{}, key)
	}
	if err == nil {
		err = c.Admit(Wait{}, &c.change, true)
	}
	if err != nil {
		b.Error(err)
		return
	}
	c.Apply(&c.change)
}

func (c *caller) putBatch(b *testing.B) {
	keys := c.batch(PrefetchKeys)
	c.Prefetch(keys, true)
	for _, key := range keys {
		c.put(b, key)
	}
}

func BenchmarkBatches(b *testing.B) {
	c := newLoadedStore(b, 500_000).newCaller(1 << 20)
	b.Run("put", func(b *testing.B) {
		b.ReportAllocs()
		for i := 0; i < b.N; i += PrefetchKeys {
			c.putBatch(b)
		}
	})
	b.Run("get", func(b *testing.B) {
		b.ReportAllocs()
		for i := 0; i < b.N; i += PrefetchKeys {
			keys := c.batch(PrefetchKeys)
			c.Prefetch(keys, false)
			for _, key := range keys {
				pinned, err := c.Pin(Wait{}, key, ReadSpec{Limit: 100})
				if err != nil {
					b.Fatal(err)
				}
				copy(c.value[:], pinned.Value)
				pinned.Unpin()
			}
		}
	})
}

// A session's goroutine gives up its core after each frame, as the writers that yield do. The others keep it until Go takes
// it from them, often while they hold a lock. The wait is the total of Go's mutex profile.
func BenchmarkSixtyFourWriters(b *testing.B) {
	const writers = 64
	s := newLoadedStore(b, 500_000)
	var callers []*caller
	for number := range writers {
		callers = append(callers, s.newCallerOf(1<<13, number, writers))
	}
	defer runtime.SetMutexProfileFraction(runtime.SetMutexProfileFraction(1))
	for _, yields := range []bool{true, false} {
		b.Run(fmt.Sprint("yield=", yields), func(b *testing.B) {
			before := lockWait(b)
			var done atomic.Int64
			var group sync.WaitGroup
			for _, c := range callers {
				group.Go(func() {
					for done.Add(PrefetchKeys) < int64(b.N) {
						c.putBatch(b)
						if yields {
							runtime.Gosched()
						}
					}
				})
			}
			group.Wait()
			b.StopTimer()
			b.ReportMetric(100*(lockWait(b)-before)/(writers*b.Elapsed().Seconds()), "%-waiting")
		})
	}
}

// lockWait returns the seconds in the process's mutex profile.
func lockWait(b *testing.B) float64 {
	var text strings.Builder
	must(b, pprof.Lookup("mutex").WriteTo(&text, 1))
	var perSecond, total float64
	for line := range strings.Lines(text.String()) {
		var cycles, count float64
		_, _ = fmt.Sscanf(line, "cycles/second=%f", &perSecond)
		if _, err := fmt.Sscanf(line, "%f %f @", &cycles, &count); err == nil {
			total += cycles
		}
	}
	return total / perSecond
}

func BenchmarkListing(b *testing.B) {
	s := newLoadedStore(b, 10_000_000)
	c := s.newCaller(1 << 20)
	take := func(kvstore.Entry) bool { return true }
	var q kvstore.Query
	listPage := func() { q.Start, _ = s.List(Wait{}, q, keepAll, take) }
	b.Run("page", func(b *testing.B) {
		for b.Loop() {
			listPage()
		}
	})
	b.Run("ten-keys", func(b *testing.B) {
		for b.Loop() {
			_, _ = s.List(Wait{}, kvstore.Query{Prefix: c.batch(1)[0][:15]}, keepAll, take)
		}
	})
	for _, lists := range []bool{false, true} {
		b.Run(fmt.Sprint("put/listing=", lists), func(b *testing.B) {
			var done atomic.Bool
			var lister sync.WaitGroup
			lister.Go(func() {
				for lists && !done.Load() {
					listPage()
				}
			})
			var times []time.Duration
			for b.Loop() {
				key, start := c.batch(1)[0], time.Now()
				c.put(b, key)
				times = append(times, time.Since(start))
			}
			done.Store(true)
			lister.Wait()
			slices.Sort(times)
			b.ReportMetric(float64(times[len(times)*99/100]), "p99-ns")
			b.ReportMetric(float64(times[len(times)*999/1000]), "p99.9-ns")
		})
	}
}
