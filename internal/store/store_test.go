package store

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/goleak"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/internal/testutil/seed"
	"github.com/remotedram/remotedram/kvstore"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func eachDurability(t *testing.T, test func(*testing.T, Durability, *rand.Rand)) {
	for durability, name := range Durabilities {
		t.Run(name, func(t *testing.T) { test(t, Durability(durability), rand.New(rand.NewPCG(seed.Of(t), 0))) })
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (b *testStore) checkCounts(t *testing.T, model contents) {
	t.Helper()
	must(t, b.CountKeys(t.Context()))
	for _, use := range b.Counts().PrefixUsage() {
		var want Count
		for key, v := range model {
			if strings.HasPrefix(key, use.Prefix) {
				want.Add(Count{Keys: 1, Bytes: int64(2*len(key) + v.size), Digest: Fingerprint(v.generation)})
			}
		}
		if use.Count != want || b.Stats().Keys != uint64(len(model)) {
			t.Fatalf("prefix %q has %+v of %d keys, want %+v of %d", use.Prefix, use.Count, b.Stats().Keys, want, len(model))
		}
	}
}

func (b *testStore) checkListing(t *testing.T, model contents, q kvstore.Query) {
	t.Helper()
	var got, want []string
	for _, key := range slices.Sorted(maps.Keys(model)) {
		if folder, _, _ := strings.Cut(key, "/"); q.Delimiter != "" {
			key = folder + "/"
		}
		want = append(want, key)
	}
	for more := true; more; more = q.Start != "" {
		page, err := b.page(b.wait(), q, keepAll)
		must(t, err)
		for _, e := range page.Entries {
			got = append(got, e.Key)
		}
		q.Start = page.Next
	}
	if !slices.Equal(got, slices.Compact(want)) {
		t.Fatalf("%+v listed %q, want %q", q, got, want)
	}
}

func TestAStoreAgreesWithAMapAcrossCleanStops(t *testing.T) {
	eachDurability(t, func(t *testing.T, durability Durability, random *rand.Rand) {
		files, model := vfs.NewMem(), contents{}
		b := mustOpen(t, files, durability)
		for range seed.Repeats(500, 1200) {
			key := fmt.Sprint(random.IntN(8), "/", random.IntN(12))
			switch n := random.IntN(200); {
			case n == 0:
				must(t, b.Close())
				b = mustOpen(t, files, durability)
			case n < 4:
				b.setPolicies(clustermap.Policy{Prefix: key[:2]})
			case n < 8:
				b.checkCounts(t, model)
			case n < 16:
				b.checkListing(t, model, kvstore.Query{Limit: 1 + random.IntN(20), Delimiter: []string{"", "/"}[n%2]})
			case n < 100:
				if got, err := b.read(key); err != nil || got != model[key] {
					t.Fatalf("%s is %+v, %v; want %+v", key, got, err, model[key])
				}
			default:
				v := b.newValue(random)
				must(t, b.write(key, v))
				model = model.with(key, v)
			}
		}
		for key := range model {
			must(t, b.write(key, value{}))
		}
		must(t, b.Flush(t.Context()))
		keys, bytes := b.disk.Usage()
		if left, _ := files.List("/data/values/0"); keys != 0 || bytes != 0 || b.Stats().Disk.GetUsedBytes() != 0 || len(left) > 0 {
			t.Errorf("an emptied store has %d keys, %d bytes and files %q", keys, bytes, left)
		}
		await(t, "all memory", func() bool { return b.table.Stats().Pool.Used == 0 })
		await(t, "misses that need no disk", func() bool {
			_, presence := b.table.Stat("0/0")
			return presence == memtable.Absent
		})
		must(t, b.Close())
	})
}

// Each key has one writer, whose ids rise, so a reader must never see one fall. Policies come and go meanwhile.
func TestReadersAndCountsKeepUpWithWriters(t *testing.T) {
	eachDurability(t, func(t *testing.T, durability Durability, random *rand.Rand) {
		b := mustOpen(t, vfs.NewMem(), durability)
		const writers, keys = 3, 20
		name := func(writer, i int) string { return fmt.Sprint(writer, "/", i) }
		model, models := contents{}, make([]contents, writers)
		var group sync.WaitGroup
		for writer := range writers {
			writing, reading := rand.New(rand.NewPCG(random.Uint64(), 0)), rand.New(rand.NewPCG(random.Uint64(), 0))
			group.Go(func() {
				for id := range uint64(300) {
					key, v := name(writer, writing.IntN(keys)), value{id + 1, sizes[writing.IntN(len(sizes))], generations.Next(time.Now())}
					if err := b.write(key, v); err != nil {
						t.Error(err)
					}
					models[writer] = models[writer].with(key, v)
				}
			})
			group.Go(func() {
				seen := contents{}
				for range 400 {
					key := name(reading.IntN(writers), reading.IntN(keys))
					got, err := b.read(key)
					if err != nil || got.id < seen[key].id {
						t.Errorf("%s is write %d, %v; it was write %d", key, got.id, err, seen[key].id)
					}
					seen[key] = got
				}
			})
		}
		for i := range 50 {
			b.setPolicies(clustermap.Policy{Prefix: fmt.Sprint(i % writers)})
			must(t, b.CountKeys(t.Context()))
		}
		group.Wait()
		for _, part := range models {
			maps.Copy(model, part)
		}
		b.checkCounts(t, model)
		must(t, b.Close())
	})
}

func TestAColdValueIsReadInPartsUntilItTurnsHot(t *testing.T) {
	files, v := vfs.NewMem(), value{7, memorySize * 3 / 8, kvstore.Generation{1}}
	b := mustOpen(t, files, Async)
	defer func() { must(t, b.Close()) }()
	must(t, b.write("k", v))
	must(t, b.Flush(t.Context()))
	b.mu.Lock()
	b.dropRecord("k", 0)
	b.mu.Unlock()
	if _, err := b.Pin(Wait{}, "k", ReadSpec{}); !errors.Is(err, ErrWouldWait) {
		t.Fatalf("a read that may not wait gave %v", err)
	}
	whole := pattern.New(v.id, v.size)
	for i := range int64(hotReads) {
		offset := int64(v.size) - 100 - i*40_001
		pinned, err := b.Pin(b.wait(), "k", ReadSpec{Read: request.NewReadOptions(kvstore.Range(offset, 100)), Limit: 100})
		must(t, err)
		if !bytes.Equal(pinned.Value[uint64(offset)-pinned.Offset:][:100], whole[offset:][:100]) || len(pinned.Value) > 32<<10 {
			t.Fatalf("read %d bytes from %d for 100 at %d, or the wrong ones", len(pinned.Value), pinned.Offset, offset)
		}
		pinned.Unpin()
	}
	await(t, "the value's return", func() bool {
		got, presence := b.table.Stat("k")
		return presence == memtable.Resident && got.Generation == v.generation
	})
}

func TestAFolderThatIsNotForTheNodeIsRefusedUntouched(t *testing.T) {
	files := vfs.NewMem()
	refused := func(words string) {
		t.Helper()
		before := files.String()
		if _, err := open(files, Async); err == nil || !strings.Contains(err.Error(), words) || files.String() != before {
			t.Errorf("got %v, want a refusal that says %q and changes nothing", err, words)
		}
	}
	b := mustOpen(t, files, Async)
	must(t, b.Flush(t.Context()))
	refused("another node is using it")
	must(t, b.Close())
	label := readAll(t, files, "/data/FORMAT")
	writeAll(t, files, "/data/FORMAT", bytes.Replace(label, fmt.Append(nil, "format ", disk.Format), fmt.Append(nil, "format ", disk.Format+1), 1))
	refused("upgrade")
	writeAll(t, files, "/data/FORMAT", label)
	must(t, files.RemoveAll("/data/pebble"))
	if _, err := open(files, Async); err == nil || !strings.Contains(err.Error(), "damaged") {
		t.Errorf("a folder without its keys gave %v", err)
	}
	must(t, files.Remove("/data/FORMAT"))
	refused("other files")
}
