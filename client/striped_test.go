package client_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/kvstoretest"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// stripedSize is above the threshold of startStriping, and no multiple of its pieces.
const stripeAbove, stripedSize = 64 << 10, 300_001

// startStriping returns a client that stripes short values too, and the address of its node.
func startStriping(t *testing.T, path testutil.Path, config server.Config) (*client.Client, string) {
	t.Helper()
	config.Memory = max(config.Memory, 8<<20)
	address := path.Start(t, config).Addr()
	return path.Dial(t, address, client.WithStripesAbove(stripeAbove)), address
}

// wantHiddenBytes checks the pieces in the cluster at once. So it shows that a call has freed its garbage before it returned.
func wantHiddenBytes(t *testing.T, c *client.Client, want int64) {
	t.Helper()
	if got := testutil.HiddenBytes(t, c); got != want {
		t.Fatalf("the pieces have %d bytes, want %d", got, want)
	}
}

func awaitNoHiddenKeys(t *testing.T, c *client.Client) {
	t.Helper()
	testutil.Await(t, "the collector", func() bool { return len(testutil.HiddenKeys(t, c)) == 0 })
}

func TestStripedValuesConform(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 32 << 20})
		c := path.Dial(t, node.Addr(), client.WithStripesAbove(1<<20))
		kvstoretest.Run(t, c)
		must(t, c.DeleteRange(t.Context(), "", ""))
		awaitNoHiddenKeys(t, c)
	}, testutil.SomeOf(testutil.All, testutil.Shm, testutil.TCP)...)
}

func TestAStripedValueIsOneKey(t *testing.T) {
	c, address := startStriping(t, testutil.Shm, server.Config{})
	ctx, key, meta := t.Context(), strings.Repeat("k", kvstore.MaxKeySize), bytes.Repeat([]byte{1}, kvstore.MaxMetaSize)
	generation, err := c.Put(ctx, key, pattern.New(1, stripedSize), kvstore.Meta(meta), kvstore.Pinned(), kvstore.TTL(time.Hour))
	must(t, err)
	wantValue(t, c, key, 1)
	stat, statErr := c.Stat(ctx, key)
	waited, waitErr := c.Wait(ctx, key, kvstore.Generation{})
	page, listErr := c.List(ctx, kvstore.Query{})
	must(t, errors.Join(statErr, waitErr, listErr))
	if len(page.Entries) != 1 {
		t.Fatalf("%d keys are listed", len(page.Entries))
	}
	for _, info := range []kvstore.Info{stat, waited, page.Entries[0].Info} {
		if !info.Striped || info.Size != stripedSize || info.Generation != generation || !bytes.Equal(info.Meta, meta) || !info.Pinned || info.Expires.IsZero() {
			t.Errorf("the value is described as %+v", info)
		}
	}
	testutil.AwaitCluster(t, address, func(s *proto.StatusResponse) bool { return s.GetCluster().GetKeys() == 1 })

	put(t, c, key, 2, stripedSize)
	wantHiddenBytes(t, c, stripedSize)
	_, err = c.Put(ctx, key, pattern.New(3, stripedSize), kvstore.IfGeneration(generation))
	wantError(t, err, kvstore.ErrConflict)
	wantHiddenBytes(t, c, stripedSize)
	put(t, c, key, 4, 100)
	wantHiddenBytes(t, c, 0)
}

func TestAUserCannotWriteWhatPassesForAPartOfACompoundValue(t *testing.T) {
	c, _ := startStriping(t, testutil.Shm, server.Config{})
	put(t, c, "k", 1, stripedSize)
	piece := testutil.HiddenKeys(t, c)[0].Key
	_, keyErr := c.Put(t.Context(), piece, nil)
	_, metaErr := c.Put(t.Context(), "other", nil, kvstore.Meta(hidden.WithTrailer(nil, hidden.Striped, 1)))
	for _, err := range []error{keyErr, metaErr, c.Delete(t.Context(), piece)} {
		wantError(t, err, kvstore.ErrDenied)
	}
	wantValue(t, c, "k", 1)
}

func TestOnlyAWholeValueCanBeViewed(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		c, address := startStriping(t, path, server.Config{})
		put(t, c, "striped", 1, stripedSize)
		_, _, err := c.View(t.Context(), "striped")
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "whole") {
			t.Fatalf("the view gave %v", err)
		}
		testutil.AwaitStatus(t, address, testutil.NothingHeld)
		_, err = c.Put(t.Context(), "whole", pattern.New(2, stripedSize), kvstore.Whole())
		must(t, err)
		view, _, err := c.View(t.Context(), "whole")
		must(t, err)
		wantPattern(t, view.Bytes(), 2)
		view.Release()
	}, testutil.Shm, testutil.TCP)
}

func TestStreamsAndReservationsAreStripedToo(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		c, address := startStriping(t, path, server.Config{})
		ctx, random := t.Context(), rand.New(rand.NewPCG(testutil.Seed(t), 0))
		value := pattern.New(1, 3*stripedSize)
		w, err := c.NewWriter(ctx, "stream")
		must(t, err)
		for written := 0; written < len(value); {
			n, err := w.Write(value[written:min(written+1+random.IntN(stripeAbove), len(value))])
			must(t, err)
			written += n
			back := make([]byte, random.IntN(written))
			offset := random.IntN(written - len(back))
			if _, err := w.ReadAt(back, int64(offset)); err != nil || !bytes.Equal(back, value[offset:][:len(back)]) {
				t.Fatalf("reading back %d bytes at %d of %d: %v", len(back), offset, written, err)
			}
		}
		_, err = w.Commit()
		must(t, err)
		wantValue(t, c, "stream", 1)

		// The reservation gets the same memory, so its gaps must be cleared.
		must(t, c.Delete(ctx, "stream"))
		r, err := c.Reserve(ctx, "filled", stripedSize)
		must(t, err)
		must(t, errors.Join(r.Fill(ctx, value[200_000:250_000], 200_000), r.Fill(ctx, value[10:70_000], 10)))
		_, err = r.Commit(ctx)
		must(t, err)
		want := slices.Concat(make([]byte, 10), value[10:70_000], make([]byte, 130_000), value[200_000:250_000], make([]byte, 50_001))
		if got, info, err := c.Get(ctx, "filled"); !bytes.Equal(got, want) || !info.Striped {
			t.Fatalf("the reservation became %+v: %v", info, err)
		}
		r, err = c.Reserve(ctx, "filled", stripedSize)
		must(t, err)
		inPlace, err := r.Bytes()
		must(t, err)
		pattern.Fill(inPlace, 2)
		_, err = r.Commit(ctx)
		must(t, err)
		wantValue(t, c, "filled", 2)

		r, err = c.Reserve(ctx, "aborted", stripedSize)
		must(t, err)
		r.Abort()
		w, err = c.NewWriter(ctx, "aborted")
		must(t, err)
		_, err = w.Write(value)
		must(t, err)
		w.Abort()
		must(t, c.Delete(ctx, "filled"))
		awaitNoHiddenKeys(t, c)
		testutil.AwaitStatus(t, address, testutil.NothingHeld)
	})
}

func TestAReaderKeepsAStripedValueThatIsDeleted(t *testing.T) {
	c, address := startStriping(t, testutil.TCP, server.Config{})
	value, random := pattern.New(1, stripedSize), rand.New(rand.NewPCG(testutil.Seed(t), 0))
	put(t, c, "k", 1, stripedSize)
	r, _, err := c.NewReader(t.Context(), "k", kvstore.From(7))
	must(t, err)
	must(t, c.Delete(t.Context(), "k"))
	testutil.AwaitStatus(t, address, func(s *proto.NodeStatus) bool { return s.GetRetainedBytes() == stripedSize })
	for range 20 {
		at := random.IntN(stripedSize - 7)
		_, err := r.Seek(int64(at), io.SeekStart)
		must(t, err)
		for range random.IntN(8) {
			p := make([]byte, min(random.IntN(50_000), stripedSize-7-at))
			if _, err := io.ReadFull(r, p); err != nil || !bytes.Equal(p, value[7+at:][:len(p)]) {
				t.Fatalf("%d bytes at %d are wrong: %v", len(p), at, err)
			}
			at += len(p)
		}
	}
	must(t, r.Close())
	_, err = r.ReadAt(make([]byte, 1), 0)
	wantError(t, err, kvstore.ErrClosed)
	awaitNoHiddenKeys(t, c)
}

func TestAStripedValueExpiresAndCountsTowardItsQuota(t *testing.T) {
	c, address := startStriping(t, testutil.Shm, server.Config{})
	testutil.SetPolicy(t, address, &proto.PolicyChange{Prefix: []byte("q/"), QuotaBytes: new(int64(stripedSize * 3 / 2))})
	put(t, c, "q/first", 1, stripedSize)
	for _, size := range []int{stripedSize, 2 * stripedSize} {
		_, err := c.Put(t.Context(), "q/second", pattern.New(2, size))
		wantError(t, err, kvstore.ErrFull)
	}
	wantHiddenBytes(t, c, stripedSize)
	// As for any value, a quota needs room only for what a replacement adds.
	put(t, c, "q/first", 3, stripedSize+stripedSize/3)
	_, tooLong := c.Put(t.Context(), "q/first", pattern.New(4, stripedSize*3/2))
	wantError(t, tooLong, kvstore.ErrFull)
	wantValue(t, c, "q/first", 3)
	_, wholeErr := c.Put(t.Context(), "q/first", pattern.New(5, stripedSize), kvstore.Whole())
	must(t, wholeErr)
	must(t, c.Delete(t.Context(), "q/first"))
	_, err := c.Put(t.Context(), "q/second", pattern.New(2, stripedSize), kvstore.TTL(time.Millisecond))
	must(t, err)
	awaitNoHiddenKeys(t, c)
}

func TestAReaderOfAFullStoreKeepsWhatItHasOpen(t *testing.T) {
	for _, limit := range []string{"memory", "quota"} {
		c, address := startStriping(t, testutil.TCP, server.Config{})
		put(t, c, "q/k", 1, stripedSize)
		if limit == "quota" {
			testutil.SetPolicy(t, address, &proto.PolicyChange{Prefix: []byte("q/"), QuotaBytes: new(int64(1000))})
		}
		testutil.Fill(t, c, "q/")
		r, _, err := c.NewReader(t.Context(), "q/k")
		must(t, err)
		must(t, c.Delete(t.Context(), "q/k"))
		streamed, err := io.ReadAll(r)
		must(t, errors.Join(err, r.Close()))
		wantPattern(t, streamed, 1)
		awaitNoHiddenKeys(t, c)
	}
}

func TestTheHoldOfAReaderOutlastsIt(t *testing.T) {
	c, _ := startStriping(t, testutil.TCP, server.Config{Mode: "cache"})
	put(t, c, "held", 1, stripedSize)
	r, _, err := c.NewReader(t.Context(), "held", kvstore.Hold(time.Hour))
	must(t, err)
	must(t, r.Close())
	for i := range 40 {
		_, err := c.Put(t.Context(), fmt.Sprint(i), make([]byte, 1<<20), kvstore.Whole())
		must(t, err)
		for range 20 {
			_, _, _ = c.Get(t.Context(), fmt.Sprint(i)) // These hits make the others worth more than the pieces.
		}
	}
	wantValue(t, c, "held", 1)
}

func TestALostPieceIsAnErrorInAStoreAndAMissInACache(t *testing.T) {
	for mode, want := range map[string]error{"store": kvstore.ErrDataLost, "cache": kvstore.ErrNotFound} {
		c, _ := startStriping(t, testutil.Shm, server.Config{Mode: mode})
		put(t, c, "k", 1, stripedSize)
		must(t, c.Stored().Write(t.Context(), []compound.Write{{Key: testutil.HiddenKeys(t, c)[3].Key, Delete: true}}))
		_, holdErr := c.Stat(t.Context(), "k", kvstore.Hold(time.Second))
		_, _, getErr := c.Get(t.Context(), "k")
		wantError(t, holdErr, want)
		wantError(t, getErr, want)
	}
}

func TestACacheDropsStripedValuesWhole(t *testing.T) {
	const size = 5 << 20
	nodes := testutil.TCP.StartCluster(t, 2, server.Config{Memory: 8 << 20, Mode: "cache", Replicas: 1, Partitions: 64, Lease: steady.Lease})
	c := testutil.TCP.Dial(t, nodes[0].Addr())
	put(t, c, "open", 1, size)
	r, _, err := c.NewReader(t.Context(), "open")
	must(t, err)
	for id := uint64(2); id < 8; id++ {
		put(t, c, fmt.Sprint(id), id, size)
		wantValue(t, c, fmt.Sprint(id), id)
	}
	streamed, err := io.ReadAll(r)
	must(t, errors.Join(err, r.Close()))
	wantPattern(t, streamed, 1)
	// Nobody reads the values that have lost pieces, so it is the nodes that drop them.
	testutil.Await(t, "the rest of the evicted values to go", func() bool {
		page, err := c.List(t.Context(), kvstore.Query{})
		must(t, err)
		return testutil.HiddenBytes(t, c) == int64(len(page.Entries))*size
	})
}

func TestPiecesSpreadEvenlyAndAvoidAFullNode(t *testing.T) {
	const memory = 8 << 20
	nodes := testutil.TCP.StartCluster(t, 4, server.Config{Memory: memory, Replicas: 1, Partitions: 64, Lease: steady.Lease})
	c, m := testutil.TCP.Dial(t, nodes[0].Addr()), testutil.MapOf(t, nodes[0].Addr())
	put(t, c, "k", 1, 2*memory)
	for _, node := range nodes {
		// Each gets 8 pieces, unless none of the names that were tried led to it.
		if pieces := testutil.Status(t, node.Addr()).GetPool().GetPayloadBytes() / (memory / 16); pieces < 7 || pieces > 9 {
			t.Errorf("a node has %d of 32 pieces", pieces)
		}
	}
	must(t, c.Delete(t.Context(), "k"))
	_, err := c.Put(t.Context(), testutil.KeyOn(t, m, nodes[0].Addr()), make([]byte, memory*7/8), kvstore.Whole())
	must(t, err)
	put(t, c, "k", 2, 2*memory)
	wantValue(t, c, "k", 2)
	_, err = c.Put(t.Context(), "too much", make([]byte, 2*memory))
	wantError(t, err, kvstore.ErrFull)
	wantHiddenBytes(t, c, 2*memory)
}
