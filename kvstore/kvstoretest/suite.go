// Package kvstoretest is the conformance suite for the contract of package kvstore. The tests of the client run it on
// every path, so that all paths behave alike.
//
// The checks run one after another on the same store, and each starts with the store empty. The package has no locks.
package kvstoretest

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/remotedram/remotedram/kvstore"
)

// store is what [Run] checks. The client package documents each method.
type store interface {
	Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error)
	GetInto(ctx context.Context, key string, dst []byte, opts ...kvstore.ReadOption) (int, kvstore.Info, error)
	GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error)
	Stat(ctx context.Context, key string, opts ...kvstore.ReadOption) (kvstore.Info, error)
	Put(ctx context.Context, key string, value []byte, opts ...kvstore.WriteOption) (kvstore.Generation, error)
	PutParts(ctx context.Context, key string, parts [][]byte, opts ...kvstore.WriteOption) (kvstore.Generation, error)
	Delete(ctx context.Context, key string, opts ...kvstore.WriteOption) error
	DeleteRange(ctx context.Context, start, end string) error
	List(ctx context.Context, q kvstore.Query) (kvstore.Page, error)
	GetBatch(ctx context.Context, batch []kvstore.Read) error
	StatBatch(ctx context.Context, batch []kvstore.Read) error
	PutBatch(ctx context.Context, batch []kvstore.Write) error
	DeleteBatch(ctx context.Context, batch []kvstore.Write) error
}

// Run checks s, which must have between 32 MiB and 256 MiB of memory. It deletes
// every key in s.
func Run(t *testing.T, s store) {
	t.Helper()
	for _, c := range []struct {
		name  string
		check func(*checker)
	}{
		{"Sizes", checkSizes}, {"Keys", checkKeys}, {"Meta", checkMeta}, {"Ranges", checkRanges},
		{"ShortBuffer", checkShortBuffer}, {"Parts", checkParts}, {"ReadConditions", checkReadConditions},
		{"WriteConditions", checkWriteConditions}, {"RacingWriters", checkRacingWriters},
		{"Limits", checkLimits}, {"Full", checkFull}, {"Cancelled", checkCancelled},
		{"List", checkList}, {"LongList", checkLongList}, {"DeleteRange", checkDeleteRange},
		{"Batches", checkBatches}, {"BatchOrder", checkBatchOrder},
	} {
		t.Run(c.name, func(t *testing.T) {
			k := &checker{T: t, store: s, ctx: t.Context()}
			k.wantErr(s.DeleteRange(k.ctx, "", ""), nil)
			c.check(k)
		})
	}
}

// typicalSizes has a size for each way in which a value can travel: whole in one read, in a frame, and in several
// pieces.
var typicalSizes = []int{100, 20_000, 1_200_000}

// checker is the store under test, with assertions. Each want method ends the test if its assertion fails.
type checker struct {
	*testing.T
	store
	ctx context.Context
}

// wantErr asserts that err matches want, which may be nil.
func (k *checker) wantErr(err, want error) {
	k.Helper()
	if !errors.Is(err, want) {
		k.Fatalf("got error %v, want %v", err, want)
	}
}

func (k *checker) wantBytes(got, want []byte) {
	k.Helper()
	if !bytes.Equal(got, want) {
		k.Fatalf("got %d bytes %.8x, want %d bytes %.8x", len(got), got, len(want), want)
	}
}

func (k *checker) put(key string, value []byte, opts ...kvstore.WriteOption) kvstore.Generation {
	k.Helper()
	generation, err := k.Put(k.ctx, key, value, opts...)
	k.wantErr(err, nil)
	return generation
}

// wantValue asserts that a get of key returns the given bytes and generation.
func (k *checker) wantValue(key string, want []byte, generation kvstore.Generation) {
	k.Helper()
	got, info, err := k.Get(k.ctx, key)
	k.wantErr(err, nil)
	k.wantBytes(got, want)
	k.wantInfo(info, len(want), generation)
}

// wantInfo asserts that info has the given size and generation, which must not be zero.
func (k *checker) wantInfo(info kvstore.Info, size int, generation kvstore.Generation) {
	k.Helper()
	if info.Size != int64(size) || info.Generation != generation || generation == (kvstore.Generation{}) {
		k.Fatalf("got size %d and generation %v, want %d and %v", info.Size, info.Generation, size, generation)
	}
}

func (k *checker) wantMissing(key string) {
	k.Helper()
	_, _, err := k.Get(k.ctx, key)
	k.wantErr(err, kvstore.ErrNotFound)
}

// random returns bytes that depend on the seed and the size.
func random(seed, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(size), byte(size >> 8)}).Read(b)
	return b
}
