package store

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/testutil/seed"
	"github.com/remotedram/remotedram/kvstore"
)

func readAll(t *testing.T, files vfs.FS, path string) []byte {
	t.Helper()
	f, err := files.Open(path)
	must(t, err)
	defer f.Close()
	b, err := io.ReadAll(f)
	must(t, err)
	return b
}

func writeAll(t *testing.T, files vfs.FS, path string, b []byte) {
	t.Helper()
	f, err := files.Create(path, vfs.WriteCategoryUnspecified)
	must(t, err)
	_, err = f.WriteAt(b, 0)
	must(t, errors.Join(err, f.Sync(), f.Close()))
}

// crashingFS is a file system that loses power at one of its operations, and may fail others before that.
type crashingFS struct {
	memory *vfs.MemFS
	// promised is the first of the states that a crash may still leave.
	promised atomic.Int64

	mu          sync.Mutex
	random      *rand.Rand
	left        int
	failureOdds int
	// These are set by the crash.
	remains  *vfs.MemFS
	earliest int64
}

func (d *crashingFS) MaybeError(op errorfs.Op) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.left--
	if d.left == 0 {
		d.crash()
	}
	if d.left < 0 || d.failureOdds == 0 || d.random.IntN(d.failureOdds) != 0 || op.Kind == errorfs.OpFileClose {
		return nil
	}
	return []error{syscall.ENOSPC, syscall.EIO}[d.random.IntN(2)]
}

func (d *crashingFS) String() string { return "crashingFS" }

func (d *crashingFS) crash() {
	if d.remains == nil {
		d.earliest = d.promised.Load()
		d.remains = d.memory.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: []int{0, 50, 100}[d.random.IntN(3)], RNG: d.random})
	}
}

func (d *crashingFS) crashed() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.remains != nil
}

// run writes until the crash or the disk's failure, and returns each state that the keys have had.
func (d *crashingFS) run(t *testing.T, b *testStore, random *rand.Rand, start contents) []contents {
	states := []contents{start}
	for step := 0; step < 300 && !d.crashed() && b.disk.Err() == nil; step++ {
		key, v, now := fmt.Sprint(random.IntN(40)), b.newValue(random), states[len(states)-1]
		if got, err := b.read(key); errors.Is(err, errWrongBytes) || err == nil && got != now[key] {
			t.Fatalf("%s is %+v, %v; want %+v", key, got, err, now[key])
		}
		err := b.write(key, v)
		if err == nil || errors.Is(err, errUnsure) {
			states = append(states, now.with(key, v))
		}
		if err == nil && (b.syncs() || random.IntN(20) == 0 && b.Flush(t.Context()) == nil) {
			d.promised.Store(int64(len(states) - 1))
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.crash()
	d.left = 0
	return states
}

func TestCrashesAndErrorsKeepThePromises(t *testing.T) {
	eachDurability(t, func(t *testing.T, durability Durability, random *rand.Rand) {
		files, state := vfs.NewCrashableMem(), contents{}
		for range seed.Repeats(8, 20) * seed.Runs() {
			// Some crashes come while the last is being recovered from.
			d := &crashingFS{memory: files, random: rand.New(rand.NewPCG(random.Uint64(), 0)), left: 1 + random.IntN(1<<(6+random.IntN(6))), failureOdds: random.IntN(2) * 200}
			states := []contents{state}
			if b, err := open(errorfs.Wrap(files, d), durability); err == nil {
				states = d.run(t, b, random, state)
				_ = b.Close()
			}
			d.crash()
			files = d.remains
			b := mustOpen(t, files, durability)
			got, err := b.contents()
			must(t, err)
			allowed := states[d.earliest:]
			if durability == None {
				// It keeps what a clean stop left only if the next incarnation had not begun.
				allowed = append(states[:min(len(states), 1):1], contents{})
				if len(states) > 2 {
					allowed = allowed[1:]
				}
			}
			if !slices.ContainsFunc(allowed, func(c contents) bool { return maps.Equal(c, got) }) {
				t.Fatalf("the crash left %v, which is none of the last %d of %d states", got, len(allowed), len(states))
			}
			b.checkCounts(t, got)
			must(t, b.Close())
			names, _ := files.List("/data/values/0")
			if large := slices.DeleteFunc(slices.Collect(maps.Values(got)), func(v value) bool { return v.size < disk.MinFile }); len(names) != len(large) {
				t.Fatalf("%d files are left for %d large values", len(names), len(large))
			}
			state = got
		}
	})
}

func filesUnder(files vfs.FS, dir string) (paths []string) {
	names, _ := files.List(dir)
	for _, name := range slices.Sorted(slices.Values(names)) {
		if info, err := files.Stat(dir + "/" + name); err == nil && info.IsDir() {
			paths = append(paths, filesUnder(files, dir+"/"+name)...)
		} else if err == nil && info.Size() > 0 {
			paths = append(paths, dir+"/"+name)
		}
	}
	return paths
}

// A key that is missing, or has an older value, is as wrong as a changed byte.
func TestAFlippedBitIsAnErrorOrNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(seed.Of(t), 0))
	files, model := vfs.NewCrashableMem(), contents{}
	var images []*vfs.MemFS
	for round := range 2 {
		b := mustOpen(t, files, Sync)
		for range 30 {
			key, v := fmt.Sprint(random.IntN(20)), b.newValue(random)
			must(t, b.write(key, v))
			model = model.with(key, v)
		}
		// One is of a process that was killed, and one of a clean stop.
		if whole := (vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: random}); round == 1 {
			images = append(images, files.CrashClone(whole), files)
		}
		must(t, b.Close())
	}
	noticed := map[bool]int{}
	for try := range 120 * seed.Runs() {
		damaged := images[try%2].CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: random})
		inPebble := try%4 < 3
		paths := slices.DeleteFunc(filesUnder(damaged, "/data"), func(path string) bool { return strings.Contains(path, "/values/") == inPebble })
		path := paths[random.IntN(len(paths))]
		content := readAll(t, damaged, path)
		at := random.IntN(len(content))
		if random.IntN(2) == 0 {
			at = len(content) - 1 - at%min(len(content), 200)
		}
		content[at] ^= 1 << random.IntN(8)
		writeAll(t, damaged, path, content)
		b, err := open(damaged, Sync)
		if err == nil {
			for i := range 20 {
				got, readErr := b.read(fmt.Sprint(i))
				err = errors.Join(err, readErr)
				if readErr == nil && got != model[fmt.Sprint(i)] || readErr != nil && !errors.Is(readErr, kvstore.ErrDataLost) {
					t.Fatalf("with byte %d of %s changed, key %d is %+v, %v; want %+v", at, path, i, got, readErr, model[fmt.Sprint(i)])
				}
			}
			must(t, b.Close())
		}
		if err != nil {
			noticed[inPebble]++
		}
	}
	if noticed[true] == 0 || noticed[false] == 0 {
		t.Fatalf("damage was noticed so often in Pebble and in files: %v", noticed)
	}
}

func TestAFullDiskHoldsWritesUpAndLosesNothing(t *testing.T) {
	// A write that cannot even leave its intent must be synced before it is acknowledged.
	t.Run("no room at all", func(t *testing.T) {
		eachDurability(t, func(t *testing.T, durability Durability, random *rand.Rand) {
			fillDisk(t, durability, random, "/data/", durability != None)
		})
	})
	t.Run("no room for large values", func(t *testing.T) {
		eachDurability(t, func(t *testing.T, durability Durability, random *rand.Rand) {
			fillDisk(t, durability, random, "/data/values/", durability == Sync || durability == Replicated)
		})
	})
}

// fillDisk writes while no file under a folder can grow. Writes that sync must wait for room, and others are refused in the end.
func fillDisk(t *testing.T, durability Durability, random *rand.Rand, folder string, syncs bool) {
	var full atomic.Bool
	files, model := vfs.NewMem(), contents{}
	b := mustOpen(t, errorfs.Wrap(files, errorfs.InjectorFunc(func(op errorfs.Op) error {
		grows := slices.Contains([]errorfs.OpKind{errorfs.OpCreate, errorfs.OpFileWrite, errorfs.OpFileWriteAt}, op.Kind)
		if full.Load() && grows && strings.HasPrefix(op.Path, folder) {
			return syscall.ENOSPC
		}
		return nil
	})), durability)
	full.Store(true)
	if syncs {
		defer time.AfterFunc(200*time.Millisecond, func() { full.Store(false) }).Stop()
	} else {
		b.timeout = 200 * time.Millisecond
	}
	var refusal error
	for i := 0; i < 100 && refusal == nil; i++ {
		key, v := fmt.Sprint(i), b.newValue(random)
		refusal = b.write(key, v)
		if refusal == nil {
			model = model.with(key, v)
		}
	}
	if syncs {
		must(t, refusal)
	} else if !errors.Is(refusal, kvstore.ErrFull) || b.Stats().Disk.GetProblem() == "" {
		t.Fatalf("the last write gave %v, and the status is %v", refusal, b.Stats().Disk)
	}
	full.Store(false)
	must(t, b.Close())
	b = mustOpen(t, files, durability)
	if got, err := b.contents(); err != nil || !maps.Equal(got, model) {
		t.Errorf("%d of %d keys are there: %v", len(got), len(model), err)
	}
	must(t, b.Close())
}
