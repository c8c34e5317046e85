package store

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/testutil/seed"
	"github.com/remotedram/remotedram/kvstore"
)

// gatedStore is a store whose writes have a backup, and whose commits a test can hold up.
type gatedStore struct {
	*testStore
	files *vfs.MemFS
	// gate is passed by whatever makes the file of a large value.
	gate sync.RWMutex
}

func openGated(t *testing.T) *gatedStore {
	h := &gatedStore{files: vfs.NewCrashableMem()}
	h.testStore = mustOpen(t, errorfs.Wrap(h.files, errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpCreate && strings.Contains(op.Path, "/values/") {
			h.gate.RLock()
			defer h.gate.RUnlock()
		}
		return nil
	})), Replicated)
	h.hasBackup = true
	t.Cleanup(func() { must(t, h.Close()) })
	return h
}

// blockCommits writes the key "large", whose commit waits until release is called. All later changes queue behind it.
func (h *gatedStore) blockCommits(t *testing.T) (large value, release func()) {
	must(t, h.Flush(t.Context()))
	h.gate.Lock()
	release = sync.OnceFunc(h.gate.Unlock)
	t.Cleanup(release)
	large = h.sized(disk.MinFile)
	must(t, h.write("large", large))
	return large, release
}

func (b *testStore) sized(size int) value {
	return value{rand.Uint64() | 1, size, generations.Next(time.Now())}
}

// afterKill returns what the end of the process leaves, since the kernel keeps all that was written.
func afterKill(files *vfs.MemFS) *vfs.MemFS {
	return files.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: rand.New(rand.NewPCG(0, 0))})
}

func afterPowerCut(files *vfs.MemFS) *vfs.MemFS { return files.CrashClone(vfs.CrashCloneCfg{}) }

// reopen returns what the next incarnation finds, in this boot of the machine.
func reopen(t *testing.T, files vfs.FS, boot string) (Recovered, contents) {
	t.Helper()
	config := testConfig(files, Replicated)
	config.Boot = boot
	b, err := openWith(config)
	must(t, err)
	found, err := b.contents()
	must(t, err)
	must(t, b.Close())
	return b.Recovered(), found
}

func lastKept(p Recovered) Kept { return p.Incarnations[len(p.Incarnations)-1].Kept }

func TestAfterAKillTheUnsavedKeysAreKnownExactly(t *testing.T) {
	h := openGated(t)
	saved := contents{"kept": h.sized(100), "replaced": h.sized(100), "deleted": h.sized(100)}
	for key, v := range saved {
		must(t, h.write(key, v))
	}
	large, _ := h.blockCommits(t)
	want := map[string]kvstore.Generation{"large": large.generation}
	for _, key := range []string{"replaced", "new", "replaced"} {
		v := h.sized(100)
		must(t, h.write(key, v))
		want[key] = v.generation
	}
	must(t, h.write("deleted", value{}))
	want["deleted"] = kvstore.Generation{}

	// The second incarnation follows a clean stop and a reboot, which must not make it forget them.
	files := afterKill(h.files)
	for _, boot := range []string{"first", "second"} {
		recovered, found := reopen(t, files, boot)
		if !maps.Equal(recovered.Unsaved, want) || lastKept(recovered) != KeptAll || !maps.Equal(found, saved) {
			t.Fatalf("in the %s boot, the incarnations are %v, the unsaved keys %v and the values %v", boot, recovered.Incarnations, recovered.Unsaved, found)
		}
	}

	b := mustOpen(t, files, Replicated)
	must(t, b.write("new", b.sized(100), Note{Name: UnsavedNote("new")}))
	must(t, b.Close())
	delete(want, "new")
	if recovered, _ := reopen(t, files, "second"); !maps.Equal(recovered.Unsaved, want) {
		t.Errorf("after one was written again, the unsaved keys are %v", recovered.Unsaved)
	}
}

// The keys are so long that the files of intents take turns several times.
func TestAKillAtAnyMomentHidesNoAcknowledgedWrite(t *testing.T) {
	random := rand.New(rand.NewPCG(seed.Of(t), 0))
	h, model := openGated(t), contents{}
	for range 12 * seed.Runs() {
		for range 1 + random.IntN(600) {
			key, v := fmt.Sprint(random.IntN(100), strings.Repeat("k", 1000)), h.sized(100)
			if random.IntN(5) == 0 {
				v = value{}
			}
			must(t, h.write(key, v))
			model = model.with(key, v)
		}
		b := mustOpen(t, afterKill(h.files), Replicated)
		for i := range 100 {
			key := fmt.Sprint(i, strings.Repeat("k", 1000))
			stored, err := b.Stat(b.wait(), key)
			must(t, err)
			latest, unsaved := b.Recovered().Unsaved[key]
			if !unsaved {
				latest = stored.Generation
			}
			if latest != model[key].generation || lastKept(b.Recovered()) != KeptAll {
				t.Fatalf("key %d has generation %v, want %v; unsaved: %v; incarnations: %v", i, latest, model[key].generation, unsaved, b.Recovered().Incarnations)
			}
		}
		must(t, b.Close())
	}
}

func TestAfterAPowerCutAnyKeyMayBeBehind(t *testing.T) {
	h := openGated(t)
	h.blockCommits(t)
	noIntents := afterKill(h.files)
	must(t, noIntents.Remove("/data/intents/0"))
	for name, crash := range map[string]struct {
		files *vfs.MemFS
		boot  string
	}{
		"a power cut":                  {afterPowerCut(h.files), "second"},
		"a reboot that kept the files": {afterKill(h.files), "second"},
		"an unknown boot":              {afterKill(h.files), ""},
		"the loss of the intents":      {noIntents, "first"},
	} {
		if recovered, _ := reopen(t, crash.files, crash.boot); lastKept(recovered) != KeptPrefix || len(recovered.Unsaved) > 0 {
			t.Errorf("after %s, the incarnations are %v and the unsaved keys %v", name, recovered.Incarnations, recovered.Unsaved)
		}
	}
}

func TestAPowerCutLeavesNoDoubtOnceAllIsSynced(t *testing.T) {
	for name, write := range map[string]func(*gatedStore, value){
		"a checkpoint": func(h *gatedStore, v value) {
			must(t, h.write("k", v))
			must(t, h.Checkpoint(t.Context()))
		},
		"a write that has no backup": func(h *gatedStore, v value) {
			h.hasBackup = false
			must(t, h.write("k", v))
		},
		"a rest": func(h *gatedStore, v value) {
			must(t, h.write("k", v))
			await(t, "the folder to be clean", func() bool {
				h.intents.mu.Lock()
				defer h.intents.mu.Unlock()
				return !h.intents.dirty
			})
		},
	} {
		h := openGated(t)
		v := h.sized(100)
		write(h, v)
		recovered, found := reopen(t, afterPowerCut(h.files), "second")
		if lastKept(recovered) != KeptAll || len(recovered.Unsaved) > 0 || found["k"] != v || recovered.Changes != 1 {
			t.Errorf("after %s, the recovered state is %+v and the values are %v", name, recovered, found)
		}
	}
}

func TestAWriteAfterACheckpointBringsTheDoubtBack(t *testing.T) {
	h := openGated(t)
	must(t, h.write("k", h.sized(100)))
	must(t, h.Checkpoint(t.Context()))
	h.blockCommits(t)
	if recovered, _ := reopen(t, afterPowerCut(h.files), "second"); lastKept(recovered) != KeptPrefix {
		t.Errorf("the incarnations are %v", recovered.Incarnations)
	}
}

// Each value is large enough to end a commit, so a note that was queued apart from it would fall into another.
func TestANoteIsCommittedWithItsChange(t *testing.T) {
	var mu sync.Mutex
	var images []*vfs.MemFS
	files := vfs.NewCrashableMem()
	b := mustOpen(t, errorfs.Wrap(files, errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileSyncData && strings.HasSuffix(op.Path, ".log") {
			mu.Lock()
			defer mu.Unlock()
			images = append(images, afterPowerCut(files))
		}
		return nil
	})), Async)
	for range 8 {
		v := b.sized(memorySize / 4)
		must(t, b.write("k", v, Note{"generation", v.generation[:]}))
	}
	must(t, b.write("k", value{}, Note{Name: "generation"}))
	must(t, b.write("never stored", value{}, Note{"first", []byte{1}}, Note{"second", []byte{2}}))
	must(t, b.Close())

	seen := map[value]bool{}
	for _, image := range images {
		recovered, found := reopen(t, image, "second")
		var noted kvstore.Generation
		copy(noted[:], recovered.Notes["generation"])
		if noted != found["k"].generation {
			t.Fatalf("the key has generation %v, and its note %v", found["k"].generation, noted)
		}
		seen[found["k"]] = true
	}
	if len(seen) < 8 {
		t.Errorf("the crashes left only %d states", len(seen))
	}
	if recovered, _ := reopen(t, files, "second"); !bytes.Equal(recovered.Notes["first"], []byte{1}) || !bytes.Equal(recovered.Notes["second"], []byte{2}) {
		t.Errorf("a delete that changed nothing lost its notes: %q", recovered.Notes)
	}
}

func TestAFolderKeepsItsIdentityAndCountsItsChanges(t *testing.T) {
	files := vfs.NewCrashableMem()
	b := mustOpen(t, files, Sync)
	must(t, b.write("a", b.sized(100)))
	snapshot := afterKill(files)
	must(t, b.write("a", value{}))
	must(t, b.write("b", b.sized(100)))
	must(t, b.Close())
	old, _ := reopen(t, snapshot, "first")
	current, _ := reopen(t, files, "first")
	other, _ := reopen(t, vfs.NewMem(), "first")
	if folder := b.Recovered().Folder; folder == 0 || old.Folder != folder || current.Folder != folder || other.Folder == folder {
		t.Errorf("folder %x came back as %x and %x, and another is %x", folder, old.Folder, current.Folder, other.Folder)
	}
	if old.Changes != 1 || current.Changes != 3 || b.SavedChanges() != 3 {
		t.Errorf("the snapshot has had %d changes, and the folder %d", old.Changes, current.Changes)
	}
}

// Reads go on meanwhile, as they do from the kernel's cache, and must not hide the commit.
func TestADiskIsStuckOnlyWhileItsWorkHangs(t *testing.T) {
	h := openGated(t)
	must(t, h.write("k", h.sized(100)))
	_, release := h.blockCommits(t)
	await(t, "the disk to be stuck", func() bool {
		_, _, err := h.disk.Get("k")
		must(t, err)
		return h.Stuck() > 50*time.Millisecond
	})
	release()
	await(t, "the disk to be free", func() bool { return h.Stuck() == 0 })
}

func TestAWriteThatWaitsForItsSyncIsNeverNamedAsUnsaved(t *testing.T) {
	h := openGated(t)
	lone, old := &testStore{Store: h.Store, timeout: time.Minute}, h.sized(100)
	must(t, lone.write("lone", old))
	h.gate.Lock()
	done := make(chan error)
	go func() { done <- lone.write("lone", h.sized(disk.MinFile)) }()
	for h.Stats().Disk.GetPendingWrites() == 0 {
		time.Sleep(time.Millisecond)
	}
	must(t, h.write("other", h.sized(100)))
	files := afterKill(h.files)
	h.gate.Unlock()
	must(t, <-done)

	recovered, found := reopen(t, files, testConfig(files, Replicated).Boot)
	if _, named := recovered.Unsaved["other"]; !named || len(recovered.Unsaved) != 1 || found["lone"] != old {
		t.Fatalf("the unsaved keys are %v, and the lone one has %v", recovered.Unsaved, found["lone"])
	}
}

func TestAnUrgentChangeIsSyncedEvenIfItIsOnlyANote(t *testing.T) {
	h := openGated(t)
	generation := generations.Next(time.Now())
	h.Note(UnsavedNote("lost"), generation[:])
	must(t, h.Flush(t.Context()))
	change := &Change{Mutation: request.Mutation{Key: "lost"}, Notes: []Note{{Name: UnsavedNote("lost")}}, Urgent: true}
	must(t, h.ApplyDurably(t.Context(), []*Change{change}, false))
	if recovered, _ := reopen(t, afterPowerCut(h.files), "another"); len(recovered.Unsaved) != 0 {
		t.Fatalf("the deleted key is still lost: %v", recovered.Unsaved)
	}
}
