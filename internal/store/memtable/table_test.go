package memtable

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

var lastAttempt = Attempt{Last: true, MayWait: true}

func put(table *Table, key string, value []byte) (kvstore.Generation, error) {
	r, err := table.Reserve(key, uint64(len(value)), nil, lastAttempt)
	if err != nil {
		return kvstore.Generation{}, err
	}
	generation := generations.Next(time.Now())
	table.Commit(&r, &kvstore.Info{Size: int64(copy(r.Value, value)), Generation: generation}, false)
	return generation, nil
}

type failer interface{ Fatalf(string, ...any) }

func newTable(size uint64) *Table { return New(make([]byte, size)) }

func (table *Table) get(key string) ([]byte, kvstore.Generation, bool) {
	p, presence := table.Pin(key, false)
	if presence != Resident {
		return nil, kvstore.Generation{}, false
	}
	defer p.Unpin()
	return bytes.Clone(p.Value), p.Info.Generation, true
}

func keepAll(kvstore.Entry) bool { return true }

func (table *Table) allKeys() (keys []string) {
	for q, more := (kvstore.Query{}), true; more; more = q.Start != "" {
		q.Start = table.List(q, keepAll, func(e kvstore.Entry) bool {
			keys = append(keys, e.Key)
			return true
		})
	}
	return keys
}

// check verifies the trees' shapes, and that every record is sealed and has its value aligned.
func (table *Table) check(t failer) {
	for i := range table.shards {
		table.shards[i].check(t, table.shards[i].tree.root, 0)
	}
}

func (s *shard) check(t failer, node, above uint64) (height int) {
	if node == 0 {
		return 0
	}
	l, r := s.check(t, s.tree.get(node, left), node), s.check(t, s.tree.get(node, right), node)
	taller, balanced := map[int]link{1: left, 0: neither, -1: right}[l-r]
	if s.tree.get(node, parent) != above || !balanced || s.tree.taller(node) != taller {
		t.Fatalf("node %q is misplaced or unbalanced", s.tree.key(node))
	}
	if s.table.geometry.Live(s.table.record(node), node) == s.extras.overflows(node) {
		t.Fatalf("record %q is not sealed, or is sealed without its extras", s.tree.key(node))
	}
	offset, size := s.table.record(node).ValueSpan()
	if addr := node + offset; size >= 256 && addr%16 != 0 || size >= layout.SmallRecord && addr%cacheLine != 0 {
		t.Fatalf("the %d bytes of %q lie at %d", size, s.tree.key(node), addr)
	}
	return 1 + max(l, r)
}

func TestATableAgreesWithAMap(t *testing.T) {
	type stored struct {
		value      []byte
		generation kvstore.Generation
	}
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		keySpace := rapid.SampledFrom([]int{5, 100, 5000}).Draw(t, "keys")
		table := newSharded(make([]byte, 32*layout.SegmentSize), rapid.SampledFrom([]int{1, 4}).Draw(t, "shards"))
		model := map[string]stored{}
		seen := map[kvstore.Generation]bool{}
		for i := range 2000 {
			key := fmt.Sprintf("%x", rng.IntN(keySpace))
			if s, _ := table.Stat(key); s.Generation != model[key].generation {
				t.Fatalf("key %q has the wrong generation", key)
			}
			var err error
			switch op := rng.IntN(500); {
			case op == 0 && i > 1000:
				for _, key := range slices.Sorted(maps.Keys(model))[len(model)/8:] {
					table.Delete(key, false)
					delete(model, key)
				}
				table.Maintain()
			case op < 80:
				table.Delete(key, false)
				delete(model, key)
			default:
				value := bytes.Repeat([]byte{byte(i)}, rng.IntN(1+min(1<<rng.IntN(18), 3_000_000/keySpace)))
				var generation kvstore.Generation
				generation, err = put(table, key, value)
				if err == nil {
					if seen[generation] {
						t.Fatalf("generation %v was used before", generation)
					}
					model[key], seen[generation] = stored{value, generation}, true
				}
			}
			if errors.Is(err, alloc.ErrObstructed) {
				t.Fatalf("write to %q: %v", key, err)
			}
		}
		table.check(t)
		if got, want := table.allKeys(), slices.Sorted(maps.Keys(model)); !slices.Equal(got, want) {
			t.Fatalf("listed %q, want %q", got, want)
		}
		for key, want := range model {
			if value, generation, _ := table.get(key); !bytes.Equal(value, want.value) || generation != want.generation {
				t.Fatalf("key %q has the wrong value or generation", key)
			}
		}
		for key := range model {
			table.Delete(key, false)
		}
		if s := table.Stats(); s.Keys+s.PayloadBytes+s.Pool.Used+s.Pool.Pinned != 0 {
			t.Fatalf("after deleting everything: %+v", s)
		}
	})
}

func TestConcurrentWritersAndReadersWhileCompacting(t *testing.T) {
	table := newSharded(make([]byte, memory.PageSize), 2)
	var wg sync.WaitGroup
	for worker := range 4 {
		wg.Go(func() {
			rng := rand.New(rand.NewPCG(uint64(worker), 0))
			for i := range 1500 {
				key := fmt.Sprint(rng.IntN(14))
				_, _ = put(table, fmt.Sprint(worker, "/", i), nil)
				_, err := put(table, key, bytes.Repeat([]byte{byte(i)}, 1+rng.IntN(200<<10)))
				if err != nil && !errors.Is(err, kvstore.ErrFull) {
					t.Error(err)
				}
				if value, _, ok := table.get(key); ok && bytes.Count(value, value[:1]) != len(value) {
					t.Errorf("key %s holds a mix of writes", key)
				}
			}
		})
	}
	wg.Wait()
	table.check(t)
	if s := table.Stats(); s.Pool.Moved == 0 || table.Segments() <= 2 || s.Pool.Pinned != 0 {
		t.Errorf("want moves, growth and no pins; got %+v", s)
	}
}

func TestKeysOutgrowABlockedIndexAndAreIndexedLater(t *testing.T) {
	table := newTable(memory.PageSize)
	filler, _ := table.Reserve("filler", table.Stats().Pool.Capacity-1000, nil, lastAttempt)
	blocker, err := table.Reserve("blocker", 10, nil, lastAttempt)
	if err != nil {
		t.Fatal(err)
	}
	filler.Abort()
	const keys = 5000
	for i := range keys {
		if _, err := put(table, fmt.Sprint(i), []byte("old")); err != nil {
			t.Fatal(err)
		}
	}
	if table.Stats().Unindexed == 0 || table.index.marks(table.geometry.Hash(fmt.Sprint(keys-1))) == 0 {
		t.Fatalf("the index was not blocked: %+v", table.Stats())
	}
	_, _ = put(table, fmt.Sprint(keys-1), []byte("new"))
	table.Delete(fmt.Sprint(keys-2), false)
	verify := func() {
		for i, want := range map[int]string{0: "old", keys - 3: "old", keys - 2: "", keys - 1: "new"} {
			if value, _, _ := table.get(fmt.Sprint(i)); string(value) != want {
				t.Errorf("key %d = %q, want %q", i, value, want)
			}
		}
	}
	verify()
	blocker.Abort()
	table.Maintain()
	verify()
	if s := table.Stats(); s.Unindexed != 0 || s.Keys != keys-1 || table.index.marks(table.geometry.Hash(fmt.Sprint(keys-1))) != 0 {
		t.Errorf("after maintenance: %+v", s)
	}
}

func TestAPinOutlivesItsKey(t *testing.T) {
	table := newTable(memory.PageSize)
	want := bytes.Repeat([]byte("old"), 100_000)
	_, _ = put(table, "k", want)
	pinned, _ := table.Pin("k", false)
	for i := range 50 {
		if _, err := put(table, "k", bytes.Repeat([]byte{byte(i)}, 300_000+i*5000)); err != nil {
			t.Fatal(err)
		}
	}
	if !bytes.Equal(pinned.Value, want) {
		t.Error("the pinned bytes changed")
	}
	pinned.Unpin()
	if blocks := table.Stats().Pool.Blocks; blocks != 1 {
		t.Errorf("%d blocks remain, want 1", blocks)
	}
}

var generations = request.Generations{Incarnation: 1}
