package compound_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// These tests run one party of the protocol against a real node, and let something happen before each of its calls in turn.

var must = testutil.Must

// stepped is a store that calls interrupt before its call with a given number.
type stepped struct {
	compound.Store
	calls     atomic.Int64
	at        int64
	interrupt func()
	// alive ends when the party dies. None of its calls has an effect from then on.
	alive context.Context
	die   context.CancelFunc
}

func (s *stepped) step() context.Context {
	if s.calls.Add(1) == s.at {
		s.interrupt()
	}
	return s.alive
}

func (s *stepped) Read(_ context.Context, batch []compound.Read) error {
	if len(batch) == 0 {
		return nil
	}
	return s.Store.Read(s.step(), batch)
}

func (s *stepped) Write(_ context.Context, batch []compound.Write) error {
	return s.Store.Write(s.step(), batch)
}

func (s *stepped) List(_ context.Context, r request.List) (kvstore.Page, error) {
	return s.Store.List(s.step(), r)
}

func (s *stepped) ListBeside(_ context.Context, key string, r request.List) (kvstore.Page, error) {
	return s.Store.ListBeside(s.step(), key, r)
}

func (s *stepped) Alive() context.Context { return s.alive }

// scene is one run of a scenario, on a key of its own.
type scene struct {
	*testing.T
	client *client.Client
	// store is for everyone but the party whose steps are counted.
	store compound.Store
	party *stepped
	key   string
}

// atEveryStep runs a scenario once for each call that its party makes. The scenario sets party.interrupt.
func atEveryStep(t *testing.T, scenario func(scene)) {
	c := testutil.TCP.Dial(t, testutil.TCP.Start(t, server.Config{Memory: 32 << 20}).Addr(), client.WithStripesAbove(16<<10))
	for at := int64(1); ; at++ {
		party := &stepped{Store: c.Stored(), at: at}
		party.alive, party.die = context.WithCancel(t.Context())
		t.Logf("step %d", at)
		s := scene{t, c, c.Stored(), party, fmt.Sprint("key", at)}
		scenario(s)
		party.die()
		s.endLeases()
		must(t, c.Delete(t.Context(), s.key))
		must(t, compound.Sweep(t.Context(), s.store, s.key))
		if left := testutil.HiddenKeys(t, c); len(left) > 0 {
			t.Fatalf("%d hidden keys are left", len(left))
		}
		if party.calls.Load() < at {
			if at < 3 {
				t.Fatal("the party has hardly made a call")
			}
			return
		}
	}
}

// endLeases does what their TTLs would.
func (s scene) endLeases() {
	for _, e := range testutil.HiddenKeys(s, s.client) {
		if hidden.NameOf(e.Key).Kind.IsLease() {
			must(s, s.store.Write(s.Context(), []compound.Write{{Key: e.Key, Delete: true}}))
		}
	}
}

func (s scene) sweep() { must(s, compound.Sweep(s.Context(), s.store, s.key)) }

const valueSize = 20_000

// kind is one of the two kinds of compound value. A value's id is in all of its parts.
type kind struct {
	// stage writes the parts, and returns what commits them.
	stage func(scene, compound.Store, uint64) (commit func() error, _ error)
	// open takes a lease on the current value, and returns what reads its id, or 0 if its parts differ.
	open func(scene, compound.Store) (read func() (uint64, error), _ error)
}

func (k kind) write(s scene, store compound.Store, id uint64) error {
	commit, err := k.stage(s, store, id)
	if err != nil {
		return err
	}
	return commit()
}

func (k kind) mustRead(s scene) uint64 {
	s.Helper()
	read, err := k.open(s, s.store)
	must(s, err)
	id, err := read()
	must(s, err)
	return id
}

func forEachKind(t *testing.T, scenario func(scene, kind)) {
	for name, k := range map[string]kind{"striped": {stageStriped, openStriped}, "versions": {stageVersion, openVersion}} {
		t.Run(name, func(t *testing.T) {
			atEveryStep(t, func(s scene) {
				must(s, k.write(s, s.store, 1))
				scenario(s, k)
			})
		})
	}
}

func stageStriped(s scene, store compound.Store, id uint64) (func() error, error) {
	p, err := compound.BeginPut(s.Context(), store, s.key, request.WriteOptions{}, valueSize)
	if err != nil {
		return nil, err
	}
	values := []compound.Value{{Parts: [][]byte{pattern.New(id, valueSize)}}}
	if err := p.WriteValues(s.Context(), values); err != nil {
		p.Abort()
		return nil, err
	}
	return func() error {
		_, err := p.Commit(s.Context(), values[0].Layout)
		return err
	}, nil
}

func openStriped(s scene, store compound.Store) (func() (uint64, error), error) {
	found, err := compound.Open(s.Context(), store, s.key)
	return func() (uint64, error) {
		defer found.Close()
		value := make([]byte, valueSize)
		_, err := found.ReaderAt(s.Context(), kvstore.MemoryHost).ReadAt(value, 0)
		return pattern.Identify(value), err
	}, err
}

// The first version has sharedKeys keys, which take several pages. Later ones share them, and change only the first and the last key.
const sharedKeys = 300

func stageVersion(s scene, store compound.Store, id uint64) (func() error, error) {
	d, err := compound.Begin(s.Context(), store, s.key, compound.Options{})
	if err != nil {
		return nil, err
	}
	keys := []string{"a"}
	for i := 0; id == 1 && i < sharedKeys; i++ {
		keys = append(keys, fmt.Sprintf("shared%03d", i))
	}
	keys = append(keys, "z")
	values := make([]compound.Value, len(keys))
	for i := range values {
		values[i].Parts = [][]byte{pattern.New(id, 200)}
	}
	if err := d.WriteValues(s.Context(), values); err != nil {
		d.Abort()
		return nil, err
	}
	var changes compound.Changes
	for i, key := range keys {
		changes.Entries = append(changes.Entries, compound.Entry{Key: key, Generation: kvstore.Generation{byte(id)}, Layout: values[i].Layout})
	}
	return func() error {
		_, err := d.Commit(s.Context(), changes, compound.CommitOptions{Keep: 1})
		return err
	}, nil
}

func openVersion(s scene, store compound.Store) (func() (uint64, error), error) {
	v, lease, err := compound.OpenVersion(s.Context(), store, s.key, compound.Selector{})
	return func() (uint64, error) {
		defer lease.Release()
		tree, ids := compound.NewTree(s.store, s.key), map[string]uint64{}
		for from := ""; len(ids) < sharedKeys+2; {
			e, err := tree.Seek(s.Context(), v.Root.Name, from)
			if e == nil {
				return 0, errors.Join(err, errors.New("a key is missing"))
			}
			value, err := io.ReadAll(tree.NewReader(s.Context(), e))
			if err != nil {
				return 0, err
			}
			ids[e.Key], from = pattern.Identify(value), e.Key+"\x00"
		}
		if ids["a"] != ids["z"] {
			return 0, nil
		}
		return ids["a"], nil
	}, err
}

// wantOutcome checks that the key has the old value after a failed write, and the new one after any other.
func wantOutcome(s scene, k kind, err error) {
	s.Helper()
	s.endLeases()
	s.sweep()
	want := uint64(2)
	if err != nil {
		want = 1
	}
	if got := k.mustRead(s); got != want {
		s.Fatalf("the write gave %v, and the key has value %d", err, got)
	}
}

func TestAWriterThatDiesAtAnyStepLeavesOneWholeValueAndNoGarbage(t *testing.T) {
	forEachKind(t, func(s scene, k kind) {
		live := len(testutil.HiddenKeys(s, s.client))
		s.party.interrupt = s.party.die
		wantOutcome(s, k, k.write(s, s.party, 2))
		if now := len(testutil.HiddenKeys(s, s.client)); now != live {
			s.Fatalf("there are %d hidden keys, and the value needs %d", now, live)
		}
	})
}

func TestAWriterThatIsGivenUpAtAnyStepCannotCommit(t *testing.T) {
	var refused int
	forEachKind(t, func(s scene, k kind) {
		s.party.interrupt = func() {
			s.endLeases()
			s.sweep()
		}
		err := k.write(s, s.party, 2)
		if err != nil {
			refused++
		}
		wantOutcome(s, k, err)
	})
	if refused < 4 {
		t.Errorf("only %d writers were refused", refused)
	}
}

func TestAWriterThatHasLostAPieceCannotCommit(t *testing.T) {
	forEachKind(t, func(s scene, k kind) {
		old := testutil.HiddenKeys(s, s.client)
		s.party.interrupt = func() {}
		commit, err := k.stage(s, s.party, 2)
		must(s, err)
		// IDs begin with the time, so the last key is one of the new pieces.
		keys := testutil.HiddenKeys(s, s.client)
		must(s, s.store.Write(s.Context(), []compound.Write{{Key: keys[len(keys)-1].Key, Delete: true}}))
		err = commit()
		testutil.WantError(s, err, kvstore.ErrDataLost)
		wantOutcome(s, k, err)
		if now := testutil.HiddenKeys(s, s.client); len(now) != len(old) {
			s.Fatalf("there are %d hidden keys, and the old value needs %d", len(now), len(old))
		}
	})
}

func TestASweepAtAnyStepOfAWriterSparesIt(t *testing.T) {
	forEachKind(t, func(s scene, k kind) {
		s.party.interrupt = s.sweep
		must(s, k.write(s, s.party, 2))
		wantOutcome(s, k, nil)
	})
}

func TestACommitAtAnyStepOfASweepIsSpared(t *testing.T) {
	forEachKind(t, func(s scene, k kind) {
		commit, err := k.stage(s, s.store, 2)
		must(s, err)
		committed := false
		// The commit drops the old value, and its own sweep deletes that under the first sweep's feet.
		s.party.interrupt = func() {
			must(s, commit())
			committed = true
		}
		must(s, compound.Sweep(s.Context(), s.party, s.key))
		if !committed {
			must(s, commit())
		}
		wantOutcome(s, k, nil)
	})
}

func TestACollectorNoticesAValueThatCameDuringOnePassAndWentBeforeTheNext(t *testing.T) {
	atEveryStep(t, func(s scene) {
		commit, err := stageStriped(s, s.store, 1)
		must(s, err)
		s.party.interrupt = sync.OnceFunc(func() { must(s, commit()) })
		pass := compound.NewPass(s.party, s.key)
		must(s, pass(s.Context()))
		s.party.interrupt()
		must(s, s.store.Write(s.Context(), []compound.Write{{Key: s.key, Delete: true}}))
		must(s, pass(s.Context()))
		if left := testutil.HiddenKeys(s, s.client); len(left) > 0 {
			s.Fatalf("%d hidden keys are left", len(left))
		}
	})
}

func TestAReaderThatOpensAtAnyStepOfASweepIsSpared(t *testing.T) {
	forEachKind(t, func(s scene, k kind) {
		read := func() (uint64, error) { return 1, nil }
		s.party.interrupt = func() {
			var err error
			read, err = k.open(s, s.store)
			must(s, errors.Join(err, k.write(s, s.store, 2)))
		}
		must(s, compound.Sweep(s.Context(), s.party, s.key))
		if id, err := read(); id != 1 || err != nil {
			s.Fatalf("the reader got value %d: %v", id, err)
		}
	})
}

func TestAWriteAtAnyStepOfAnOpenLeavesTheReaderOneWholeValue(t *testing.T) {
	forEachKind(t, func(s scene, k kind) {
		s.party.interrupt = func() { must(s, k.write(s, s.store, 2)) }
		read, err := k.open(s, s.party)
		must(s, err)
		s.party.interrupt = func() {}
		must(s, k.write(s, s.store, 3))
		if id, err := read(); id != 1 && id != 2 || err != nil {
			s.Fatalf("the reader got value %d: %v", id, err)
		}
	})
}

func TestAGetThatLosesItsValueAtAnyStepStartsOver(t *testing.T) {
	atEveryStep(t, func(s scene) {
		k := kind{stage: stageStriped}
		must(s, k.write(s, s.store, 1))
		s.party.interrupt = func() { must(s, k.write(s, s.store, 2)) }
		value := make([]byte, valueSize)
		must(s, compound.ReadStriped(s.Context(), s.party, s.key, kvstore.MemoryHost, 0, func(*compound.Found) []kvstore.Part {
			return []kvstore.Part{{Buf: value}}
		}))
		if pattern.Identify(value) == 0 {
			s.Fatal("the get has mixed two values")
		}
	})
}
