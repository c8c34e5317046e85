package memtable

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

// write is a value with its description.
type write struct {
	info  kvstore.Info
	value []byte
}

func (table *Table) checkWrite(t failer, key string, want write) {
	p, _ := table.Pin(key, false)
	defer p.Unpin()
	got := p.Info
	if got.Generation != want.info.Generation || got.Size != want.info.Size || got.Pinned != want.info.Pinned ||
		!got.Expires.Equal(want.info.Expires) || !bytes.Equal(got.Meta, want.info.Meta) || !bytes.Equal(p.Value, want.value) {
		t.Fatalf("key %.20q has %+v, want %+v, or it has the wrong bytes", key, got, want.info)
	}
}

func randomBytes(rng *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(rng.Uint32())
	}
	return b
}

// The table is often full, so records move, and extras find no room.
func TestEveryFormOfRecordKeepsItsFields(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		table := newSharded(make([]byte, 10*layout.SegmentSize), 2)
		own := request.Generations{Incarnation: table.geometry.Incarnation}
		rarity := rapid.SampledFrom([]int{2, 200}).Draw(t, "rarity of extras")
		length := func(limit int) int { return min(limit, []int{0, 10, 250, 4000, 9000}[rng.IntN(5)]+rng.IntN(12)) }
		model := map[string]write{}
		for range 600 {
			key := strings.Repeat("k", length(kvstore.MaxKeySize))
			w := write{kvstore.Info{Generation: own.Next(time.Now()), Pinned: rng.IntN(2) == 0}, randomBytes(rng, length(1<<20))}
			if rng.IntN(2) == 0 {
				w.info.Meta = randomBytes(rng, length(kvstore.MaxMetaSize))
			}
			if rng.IntN(rarity) == 0 {
				w.info.Generation = generations.Next(time.Now())
			}
			if rng.IntN(rarity) == 0 {
				w.info.Expires = time.UnixMilli(1 + rng.Int64N(1<<46))
			}
			// The reservation may have to grow, and may be cut down.
			r, err := table.Reserve(key, uint64([]int{len(w.value), length(1 << 20)}[rng.IntN(2)]), w.info.Meta, lastAttempt)
			filled := copy(r.Value, w.value)
			if err == nil && filled < len(w.value) {
				err = table.Grow(&r, uint64(len(w.value)), Attempt{})
			}
			if err != nil {
				r.Abort()
				table.Delete(key, false)
				delete(model, key)
				continue
			}
			w.info.Size = int64(filled + copy(r.Value[filled:], w.value[filled:]))
			table.Commit(&r, &w.info, false)
			model[key] = w
			table.checkWrite(t, key, w)
		}
		table.check(t)
		for key, w := range model {
			table.checkWrite(t, key, w)
			table.Delete(key, false)
		}
		if s := table.Stats(); s.Keys+s.PayloadBytes+s.Pool.Used+s.Pool.Pinned != 0 || table.Reserved() != 0 {
			t.Fatalf("after deleting everything: %+v, with %d bytes reserved", s, table.Reserved())
		}
	})
}

func TestExtrasThatFindNoRoomAreKeptAndOnlyFew(t *testing.T) {
	table := newTable(4 * layout.SegmentSize)
	own := request.Generations{Incarnation: table.geometry.Incarnation}
	commit := func(key string, info kvstore.Info) error {
		r, err := table.Reserve(key, 0, nil, lastAttempt)
		if err == nil {
			table.Commit(&r, &info, false)
		}
		return err
	}
	var keys int
	for commit(fmt.Sprintf("%04d", keys), kvstore.Info{Generation: own.Next(time.Now())}) == nil {
		keys++
	}
	table.Delete("0500", false)
	w := write{info: kvstore.Info{Generation: generations.Next(time.Now()), Expires: time.UnixMilli(5000)}}
	if err := commit("rare", w.info); err != nil {
		t.Fatal(err)
	}
	// With every other key gone, a large value makes the record move.
	for i := 1; i < keys; i += 2 {
		table.Delete(fmt.Sprintf("%04d", i), false)
	}
	mustPut(t, table, "large", make([]byte, table.Available()-1000))
	table.check(t)
	table.checkWrite(t, "rare", w)
	table.Delete("large", false)
	if expired, _ := table.Expired(5000); !slices.Equal(expired, []string{"rare"}) {
		t.Errorf("%q have expired", expired)
	}
	for range 3 * forgetAfter {
		_ = commit("0000", kvstore.Info{Generation: own.Next(time.Now())})
	}
	x := &table.shards[0].extras
	if len(x.overflow) != 1 || x.expect() != layout.AllExtras {
		t.Errorf("%d records have overflowed, and reservations have room for %b", len(x.overflow), x.expect())
	}
	table.Delete("rare", false)
	for range 3 * forgetAfter {
		_ = commit("0000", kvstore.Info{Generation: own.Next(time.Now())})
	}
	if len(x.overflow) != 0 || x.expect() != 0 {
		t.Errorf("afterwards %d records have overflowed, and reservations have room for %b", len(x.overflow), x.expect())
	}
}

// Few pages of the space are ever touched.
func TestRecordsMayLieAnywhereInAHugeSpace(t *testing.T) {
	const size = 40 << 30
	space, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		t.Skip("no address space:", err)
	}
	defer func() { _ = unix.Munmap(space) }()
	table := New(space)
	for part := range 3 {
		putNumbers(t, table, part*3000, (part+1)*3000)
		if _, err := table.Reserve("filler", 17<<30, nil, lastAttempt); err != nil && part < 2 {
			t.Fatal(err)
		}
	}
	deleteNumbers(table, 2000, 4000)
	table.Prefetch([]string{"1", "5000", "8999"}, true)
	table.check(t)
	last, _ := table.Pin("8999", false)
	if keys := table.allKeys(); len(keys) != 7000 || !slices.IsSorted(keys) || last.ValueAddr < 34<<30 {
		t.Errorf("%d keys are listed, and the last lies at %d", len(keys), last.ValueAddr)
	}
}

// sortedKeys is the simplest [request.Cursor].
type sortedKeys struct {
	keys []string
	at   int
}

func (c *sortedKeys) Seek(key string) bool {
	c.at, _ = slices.BinarySearch(c.keys, key)
	return c.at < len(c.keys)
}

func (c *sortedKeys) Next() bool {
	c.at++
	return c.at < len(c.keys)
}

func (c *sortedKeys) Entry() kvstore.Entry {
	return kvstore.Entry{Key: c.keys[c.at], Info: kvstore.Info{Meta: []byte(c.keys[c.at])}}
}

func TestAListingOfShardsIsThatOfOneSortedList(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		table := newSharded(make([]byte, memory.PageSize), rapid.SampledFrom([]int{1, 4, maxShards}).Draw(t, "shards"))
		text := func(longest int) string {
			b := make([]byte, rng.IntN(longest+1))
			for i := range b {
				b[i] = "ab/\xff"[rng.IntN(4)]
			}
			return string(b)
		}
		keys := map[string]bool{}
		for range rng.IntN(1 << rng.IntN(13)) {
			key := text(8)
			r, _ := table.Reserve(key, 0, []byte(key), lastAttempt)
			table.Commit(&r, &kvstore.Info{Generation: generations.Next(time.Now())}, false)
			keys[key] = true
		}
		model := &sortedKeys{keys: slices.Sorted(maps.Keys(keys))}
		keep := func(e kvstore.Entry) bool { return !strings.HasSuffix(e.Key, "ab") }
		into := func(list *[]string) func(kvstore.Entry) bool {
			return func(e kvstore.Entry) bool {
				*list = append(*list, e.Key+"="+string(e.Info.Meta))
				return true
			}
		}
		for range 20 {
			q := kvstore.Query{Prefix: text(2), Start: text(3), End: text(1), Delimiter: text(1), Limit: rng.IntN(1 << rng.IntN(11))}
			var got, want []string
			next, wantNext := table.List(q, keep, into(&got)), request.ListPage(model, q, keep, into(&want))
			if next != wantNext || !slices.Equal(got, want) {
				t.Fatalf("%+v listed %q up to %q, want %q up to %q", q, got, next, want, wantNext)
			}
		}
	})
}

// Other keys come and go, so the index grows and shrinks, and large values make the pool compact.
func TestListingsAndReadsSeeEveryKeyThatStays(t *testing.T) {
	table := newSharded(make([]byte, 2*memory.PageSize), 4)
	var kept []string
	for i := range 1500 {
		kept = append(kept, fmt.Sprintf("%04d kept", i))
		mustPut(t, table, kept[i], []byte(kept[i]))
	}
	var done atomic.Bool
	var others sync.WaitGroup
	repeat := func(seed uint64, step func(*rand.Rand)) {
		others.Go(func() {
			for rng := rand.New(rand.NewPCG(seed, 0)); !done.Load(); {
				step(rng)
			}
		})
	}
	repeat(1, func(rng *rand.Rand) {
		key := kept[rng.IntN(len(kept))]
		table.Prefetch([]string{key}, true)
		_, _ = put(table, key, bytes.Repeat([]byte(key), 1+rng.IntN(40)))
		if value, _, _ := table.get(key); len(value) == 0 || bytes.Count(value, []byte(key))*len(key) != len(value) {
			t.Errorf("key %q has the value %q", key, value)
		}
	})
	for seed := range uint64(2) {
		repeat(seed, func(rng *rand.Rand) {
			_, _ = put(table, fmt.Sprint("large", rng.IntN(6)), bytes.Repeat([]byte{byte(rng.Uint32())}, 1+rng.IntN(900<<10)))
			if value, _, ok := table.get(fmt.Sprint("large", rng.IntN(6))); ok && bytes.Count(value, value[:1]) != len(value) {
				t.Error("a large value is damaged")
			}
			table.Victims(func([]byte, Summary) bool { return true })
		})
	}
	repeat(2, func(*rand.Rand) {
		listed := table.allKeys()
		sorted := slices.IsSorted(listed)
		listed = slices.DeleteFunc(listed, func(key string) bool { return !strings.HasSuffix(key, "kept") })
		if !sorted || !slices.Equal(listed, kept) {
			t.Errorf("a listing is out of order, or does not have each of the %d keys once", len(kept))
		}
	})
	for round := 0; round < 6 || table.Stats().Pool.Moved == 0 && round < 1000; round++ {
		for i := range 8000 {
			_, _ = put(table, fmt.Sprint(i), nil)
		}
		deleteNumbers(table, 0, 8000)
		table.Maintain()
	}
	done.Store(true)
	others.Wait()
	table.check(t)
	table.checkIndex(t)
	if s := table.Stats(); s.Pool.Moved == 0 || s.Pool.Pinned != 0 {
		t.Errorf("want moves and no pins; got %+v", s)
	}
}

func TestAnAttemptThatMayNotWaitDoesNotWaitForPins(t *testing.T) {
	table := newTable(memory.PageSize / 2)
	mustPut(t, table, "first", make([]byte, 500<<10))
	blocker, _ := table.Reserve("blocker", 10, nil, lastAttempt)
	defer blocker.Abort()
	table.Delete("first", false)
	if _, err := table.Reserve("k", 700<<10, nil, Attempt{Last: true}); !errors.Is(err, alloc.ErrWouldWait) {
		t.Errorf("without waiting: %v", err)
	}
	if _, err := table.Reserve("k", 700<<10, nil, lastAttempt); !errors.Is(err, alloc.ErrObstructed) {
		t.Errorf("with waiting: %v", err)
	}
}

func TestASmallRecordTakesFewBytesBeyondItsPayload(t *testing.T) {
	table := newTable(8 * memory.PageSize)
	own := request.Generations{Incarnation: table.geometry.Incarnation}
	rng := rand.New(rand.NewPCG(1, 0))
	const keys = 20_000
	for i := range keys {
		r, err := table.Reserve(fmt.Sprint(i, strings.Repeat("k", rng.IntN(100))), rng.Uint64N(256), nil, lastAttempt)
		if err != nil {
			t.Fatal(err)
		}
		table.Commit(&r, &kvstore.Info{Size: int64(len(r.Value)), Generation: own.Next(time.Now())}, false)
	}
	if s := table.Stats(); s.Pool.Used-s.PayloadBytes > 40*keys {
		t.Errorf("%d keys take %+v", keys, s)
	}
}

func TestASampleOfVictimsFindsTheOnlyKeyOnce(t *testing.T) {
	table := newSharded(make([]byte, memory.PageSize), maxShards)
	for i := range 100 {
		key, seen := fmt.Sprint(i), 0
		mustPut(t, table, key, nil)
		table.usage.victimBucket.Store(uint64(i) * 37 % table.index.buckets())
		victims := table.Victims(func([]byte, Summary) bool {
			seen++
			return true
		})
		if seen != 1 || len(victims) != 1 || victims[0].Key != key {
			t.Fatalf("with only key %q, the sample saw %d keys and gave %+v", key, seen, victims)
		}
		table.Delete(key, false)
	}
}

func TestOnlyPinWaitsForAValueThatIsMoving(t *testing.T) {
	// With one processor, this goroutine runs whenever the compaction yields.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	table, value := newTable(32<<20), bytes.Repeat([]byte("value"), 2<<20)
	mustPut(t, table, "hole", make([]byte, 8<<20))
	mustPut(t, table, "k", value)
	table.Delete("hole", false)
	var done atomic.Bool
	go func() {
		defer done.Store(true)
		_, _ = table.Reserve("large", 20<<20, nil, lastAttempt)
	}()
	for ; !done.Load(); runtime.Gosched() {
		pinned, presence := table.TryPin("k", false)
		pinned.Unpin()
		if presence != Moving {
			continue
		}
		if info, resident := table.Describe("k"); !resident || info.Size != int64(len(value)) {
			t.Errorf("a value that is moving is described as %+v", info)
		}
		if got, _, _ := table.get("k"); !bytes.Equal(got, value) {
			t.Error("a value that was moving has the wrong bytes")
		}
		return
	}
	t.Error("the value was never reported as moving")
}
