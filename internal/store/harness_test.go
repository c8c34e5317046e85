package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

type failer interface {
	Helper()
	Fatalf(string, ...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

const memorySize = 2 << 20

// testStore is a store that is the primary of its only partition.
type testStore struct {
	*Store
	timeout time.Duration
	// hasBackup says that another node has each write too.
	hasBackup bool
}

// syncs reports whether a write is synced before it is acknowledged.
func (b *testStore) syncs() bool {
	return b.Durability() == Sync || b.Durability() == Replicated && !b.hasBackup
}

// testConfig is that of a machine that is never restarted.
func testConfig(files vfs.FS, durability Durability) Config {
	return Config{Files: files, Dir: "/data", Cluster: "test", Durability: durability, Boot: "first", Logger: slog.New(slog.DiscardHandler)}
}

func open(files vfs.FS, durability Durability) (*testStore, error) {
	return openWith(testConfig(files, durability))
}

func openWith(config Config) (*testStore, error) {
	s, err := Open(make([]byte, memorySize), config)
	if err != nil {
		return nil, err
	}
	b := &testStore{Store: s, timeout: time.Minute}
	b.setPolicies()
	return b, nil
}

func mustOpen(t failer, files vfs.FS, durability Durability) *testStore {
	t.Helper()
	b, err := open(files, durability)
	must(t, err)
	return b
}

func (b *testStore) setPolicies(policies ...clustermap.Policy) {
	b.SetMap(1, &clustermap.Map{
		Cluster: 1, Version: uint64(time.Now().UnixNano()), Replicas: 1, Lease: time.Second, Policies: policies,
		Members: []clustermap.Member{{ID: 1}}, Partitions: []clustermap.Partition{{Replicas: []clustermap.NodeID{1}}},
	})
}

func (b *testStore) wait() Wait {
	return Wait{Context: context.Background(), Until: time.Now().Add(b.timeout), Strict: true}
}

// value is a write, as package pattern makes it. The zero value is a delete.
type value struct {
	id         uint64
	size       int
	generation kvstore.Generation
}

// These lie in an entry, beside it, and in a file; and wait as a copy, or pinned.
var sizes = []int{pattern.MinSize, 200, 3000, 20_000, 140_000, 300_000}

func (b *testStore) newValue(random *rand.Rand) value {
	if random.IntN(5) == 0 {
		return value{}
	}
	return value{random.Uint64() | 1, sizes[random.IntN(len(sizes))], generations.Next(time.Now())}
}

// errUnsure is a write that may have been applied.
var errUnsure = errors.New("unsure")

func (b *testStore) write(key string, v value, notes ...Note) (err error) {
	c := &Change{Mutation: request.Mutation{Key: key, Info: kvstore.Info{Generation: v.generation}}, Notes: notes}
	if v.id != 0 {
		reservation, err := b.Reserve(b.wait(), key, uint64(v.size), []byte(key))
		if err != nil {
			return err
		}
		c.SetValue(reservation, int64(v.size))
		pattern.Fill(c.Reservation.Value, v.id)
	}
	c.Old, err = b.Stat(b.wait(), key)
	if err == nil {
		err = b.Admit(b.wait(), c, true)
	}
	if err != nil && v.id != 0 {
		c.Reservation.Abort()
	} else if err == nil && b.ApplyDurably(context.Background(), []*Change{c}, !b.hasBackup) != nil {
		return errUnsure
	}
	return err
}

// errWrongBytes is the one thing that no fault may cause.
var errWrongBytes = errors.New("wrong bytes")

func (b *testStore) read(key string) (value, error) {
	pinned, err := b.Pin(b.wait(), key, ReadSpec{Limit: math.MaxInt64})
	if errors.Is(err, kvstore.ErrNotFound) {
		return value{}, nil
	} else if err != nil {
		return value{}, err
	}
	defer pinned.Unpin()
	v := value{pattern.Identify(pinned.Value), len(pinned.Value), pinned.Info.Generation}
	if v.id == 0 || !bytes.Equal(pinned.Info.Meta, []byte(key)) {
		return v, fmt.Errorf("%w in %s", errWrongBytes, key)
	}
	return v, nil
}

type contents map[string]value

func (c contents) with(key string, v value) contents {
	next := contents{}
	maps.Copy(next, c)
	next[key] = v
	if v.id == 0 {
		delete(next, key)
	}
	return next
}

// contents reads every key that a listing has.
func (b *testStore) contents() (contents, error) {
	found := contents{}
	var failure error
	err := b.Walk(context.Background(), func(string) bool { return true }, func(page []kvstore.Entry) bool {
		for _, e := range page {
			found[e.Key], failure = b.read(e.Key)
			if failure != nil {
				return false
			}
		}
		return true
	})
	return found, errors.Join(err, failure)
}

var generations = request.Generations{Incarnation: 1}
