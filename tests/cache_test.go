package tests

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/chunk"
	"github.com/remotedram/remotedram/proto"
)

// putMany stores count keys under a prefix, and returns a batch that reads them.
func putMany(t *testing.T, c *client.Client, prefix string, count, size int, opts ...kvstore.WriteOption) []kvstore.Read {
	t.Helper()
	writes, reads := make([]kvstore.Write, count), make([]kvstore.Read, count)
	value := pattern.New(1, size)
	for i := range count {
		writes[i] = kvstore.Write{Key: prefix + key(i), Value: value, Options: opts}
		reads[i].Key = writes[i].Key
	}
	must(t, c.PutBatch(t.Context(), writes))
	return reads
}

// present returns how many of the keys in a batch exist.
func present(t *testing.T, c *client.Client, batch []kvstore.Read) (count int) {
	t.Helper()
	_ = c.StatBatch(t.Context(), batch)
	for _, r := range batch {
		if r.Err == nil {
			count++
		} else {
			wantError(t, r.Err, kvstore.ErrNotFound)
		}
	}
	return count
}

func TestAFullCacheTakesTinyAndHugeValuesAndEvictsNoMoreThanItMust(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const huge = 11 << 20
		random, node := rand.New(rand.NewPCG(testutil.Seed(t), 0)), path.Serve(t, "--mode=cache", "--memory=64MiB")
		c := path.Dial(t, node.Addr)
		putMany(t, c, "old", 2100, 30_000)
		for round := range 4 {
			var writes []kvstore.Write
			var reads []kvstore.Read
			for i, at := range random.Perm(50) {
				size := pattern.MinSize + random.IntN(100)
				if at < 2 {
					size = huge
				}
				name := fmt.Sprint(round, "/", i)
				writes = append(writes, kvstore.Write{Key: name, Value: pattern.New(2, size)})
				reads = append(reads, kvstore.Read{Key: name})
			}
			must(t, c.PutBatch(t.Context(), writes))
			// At first all victims are small. Later the last may be huge.
			pool, slack := testutil.Status(t, node.Addr).GetPool(), uint64(512<<10+min(round, 1)*huge)
			if free, stored := pool.GetCapacityBytes()-pool.GetUsedBytes(), present(t, c, reads); free > slack || stored != len(reads) {
				t.Fatalf("round %d left %d bytes free, and %d of its %d keys", round, free, stored, len(reads))
			}
		}
	}, testutil.Shm, testutil.TCP, testutil.Emulated, testutil.GRPC)
}

func TestWhatIsReadPinnedHeldOrStoredOutlastsAScan(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, "--mode=cache", "--memory=4MiB")
		testutil.SetPolicy(t, node.Addr, &proto.PolicyChange{Prefix: []byte("store/"), Mode: new("store")})
		c := path.Dial(t, node.Addr)
		read, held, idle := putMany(t, c, "read", 50, 4000), putMany(t, c, "held", 50, 4000), putMany(t, c, "idle", 50, 4000)
		kept := slices.Concat(read, held, putMany(t, c, "pinned", 50, 4000, kvstore.Pinned()), putMany(t, c, "store/", 50, 4000))
		for i := range held {
			held[i].Options = []kvstore.ReadOption{kvstore.Hold(time.Hour)}
		}
		must(t, c.StatBatch(t.Context(), held))
		for i := range 12 {
			if i < 3 {
				must(t, c.GetBatch(t.Context(), read))
			}
			putMany(t, c, fmt.Sprint("scan", i), 250, 4000)
		}
		if got, gotIdle := present(t, c, kept), present(t, c, idle); got != len(kept) || gotIdle > 0 {
			t.Fatalf("%d of %d keys were kept, and %d idle ones", got, len(kept), gotIdle)
		}

		// A value that cannot fit beside the protected keys is refused without evicting anything.
		before := testutil.Status(t, node.Addr).GetKeys()
		_, err := c.Put(t.Context(), "huge", make([]byte, 4<<20-200_000))
		wantError(t, err, kvstore.ErrFull)
		if testutil.Status(t, node.Addr).GetKeys() != before {
			t.Error("a put that was refused evicted keys")
		}
	})
}

func TestAQuotaRefusesOrEvictsWithinItsPrefix(t *testing.T) {
	for name, flags := range map[string][]string{"memory": nil, "disk": {"--memory=2MiB", "--data-dir", t.TempDir(), "--disk=12MiB"}} {
		t.Run(name, func(t *testing.T) {
			node := testutil.Shm.Serve(t, flags...)
			c, quota := testutil.Shm.Dial(t, node.Addr), int64(4<<20)
			others, first := putMany(t, c, "other/", 100, 10_000), putMany(t, c, "team/", 300, 10_000)
			testutil.SetPolicy(t, node.Addr, &proto.PolicyChange{Prefix: []byte("team/"), QuotaBytes: &quota})
			_, err := c.Put(t.Context(), "team/large", make([]byte, 1_200_000), kvstore.Whole())
			wantError(t, err, kvstore.ErrFull)
			put(t, c, first[0].Key, 1, 1_000_000)

			testutil.SetPolicy(t, node.Addr, &proto.PolicyChange{Prefix: []byte("team/cache/"), Mode: new("cache")})
			cached := present(t, c, putMany(t, c, "team/cache/", 1000, 10_000))
			use := testutil.Status(t, node.Addr).GetUses()[1]
			if present(t, c, append(others, first...)) != 400 || cached < 15 || int64(use.GetBytes()) > quota || use.GetKeys() != uint64(300+cached) {
				t.Fatalf("%d keys are cached, and the prefix has %v; or others were evicted", cached, use)
			}

			// This prefix has no quota, so only the node's capacity bounds it.
			testutil.SetPolicy(t, node.Addr, &proto.PolicyChange{Prefix: []byte("scratch/"), Mode: new("cache")})
			cached = present(t, c, putMany(t, c, "scratch/", 300, 140_000))
			if cached < 40 || cached == 300 || present(t, c, append(others, first...)) != 400 {
				t.Fatalf("%d of 300 keys are cached; or others were evicted", cached)
			}
		})
	}
}

func TestAKeyExpiresOnTimeUnlessItIsHeld(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const ttl = time.Second
		node := path.Serve(t)
		testutil.SetPolicy(t, node.Addr, &proto.PolicyChange{Prefix: []byte("brief/"), TtlNanos: new(int64(ttl))})
		c, ctx := path.Dial(t, node.Addr), t.Context()
		_, err := c.Put(ctx, "k", nil, kvstore.TTL(0))
		wantError(t, err, kvstore.ErrOutOfRange)
		putMany(t, c, "brief/unread", 100, 100)
		surviving := slices.Concat(putMany(t, c, "brief/lasting", 1, 100, kvstore.TTL(kvstore.Forever)), putMany(t, c, "brief/held", 1, 100))
		_, err = c.Stat(ctx, surviving[1].Key, kvstore.Hold(time.Hour))
		must(t, err)
		generation, start := put(t, c, "brief/conditional", 1, 100), time.Now()
		_, err = c.Put(ctx, "k", nil, kvstore.TTL(ttl))
		must(t, err)
		for expires := time.Now().Add(ttl + time.Millisecond); ; {
			asked := time.Now()
			_, info, err := c.Get(ctx, "k")
			if errors.Is(err, kvstore.ErrNotFound) && time.Since(start) >= ttl {
				break
			}
			if err != nil || !asked.Before(info.Expires) || info.Expires.After(expires) {
				t.Fatalf("a get %v after the put gave %+v, %v", asked.Sub(start), info, err)
			}
		}
		_, err = c.Put(ctx, "brief/conditional", nil, kvstore.IfGeneration(generation))
		wantError(t, err, kvstore.ErrConflict)
		if page, err := c.List(ctx, kvstore.Query{}); len(page.Entries) != 2 || present(t, c, surviving) != 2 {
			t.Fatalf("the keys are %+v: %v", page, err)
		}
		testutil.AwaitStatus(t, node.Addr, func(s *proto.NodeStatus) bool { return s.GetKeys() == 2 && s.GetExpiredKeys() == 102 })
	})
}

func TestColdKeysExpireUnreadAndAfterARestart(t *testing.T) {
	dir := t.TempDir()
	node := serveOn(t, dir)
	c := testutil.Shm.Dial(t, node.Addr)
	putMany(t, c, "brief", 400, 20_000, kvstore.TTL(2*time.Second))
	putMany(t, c, "lasting", 1, 100, kvstore.TTL(time.Hour))
	stop(t, node)
	testutil.AwaitStatus(t, serveOn(t, dir).Addr, func(s *proto.NodeStatus) bool { return s.GetKeys() == 1 && s.GetDisk().GetUsedBytes() < 1000 })
}

func TestAnArrayRefusesKeysThatMayVanish(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t)
		c, ctx := path.Dial(t, node.Addr), t.Context()
		spec, elements := chunk.Spec{Shape: []int64{4}, ChunkShape: []int64{2}, DataType: chunk.Uint8}, []uint8{1, 2, 3, 4}
		for i, change := range []*proto.PolicyChange{{Mode: new("cache")}, {TtlNanos: new(int64(time.Hour))}} {
			name := fmt.Sprint(i, "/array")
			a, err := chunk.Create(ctx, c, name, spec)
			must(t, err)
			must(t, chunk.Write(ctx, a, a.Bounds(), elements))
			change.Prefix = []byte(name + "/c/")
			testutil.SetPolicy(t, node.Addr, change)
			must(t, c.Delete(ctx, name+"/c/1"))
			wantError(t, chunk.Read(ctx, a, a.Bounds(), elements), kvstore.ErrDenied)
			wantError(t, chunk.Write(ctx, a, a.Bounds(), elements), kvstore.ErrDenied)
			_, err = chunk.Create(ctx, c, name+"/c/inner", spec)
			wantError(t, err, kvstore.ErrDenied)

			lossy, err := chunk.Open(ctx, c, name, chunk.AllowLoss())
			must(t, err)
			got := make([]uint8, 4)
			must(t, chunk.Read(ctx, lossy, a.Bounds(), got))
			if !slices.Equal(got, []uint8{1, 2, 0, 0}) {
				t.Errorf("read %v", got)
			}
			testutil.SetPolicy(t, node.Addr, &proto.PolicyChange{Prefix: change.GetPrefix(), AllowArrays: new(true)})
			must(t, chunk.Read(ctx, a, a.Bounds(), got))
			copy(elements, []uint8{1, 2, 3, 4})
		}
	})
}

func TestNoChunkExpiresUnlessThatIsAccepted(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t)
		c, ctx, ttl := path.Dial(t, node.Addr), t.Context(), kvstore.TTL(time.Hour)
		spec := chunk.Spec{Shape: []int64{4}, ChunkShape: []int64{2}, DataType: chunk.Uint8}
		_, err := chunk.Create(ctx, c, "a", spec)
		must(t, err)
		metadata, _, err := c.Get(ctx, "a/zarr.json")
		must(t, err)

		for _, key := range []string{"a/c/0", "a/zarr.json"} {
			_, err = c.Put(ctx, key, metadata, ttl)
			wantError(t, err, kvstore.ErrDenied)
			_, err = c.Reserve(ctx, key, 1<<20, ttl)
			wantError(t, err, kvstore.ErrDenied)
		}
		batch := []kvstore.Write{
			{Key: "a/c/1", Options: []kvstore.WriteOption{ttl}},
			{Key: "together/c/0", Options: []kvstore.WriteOption{ttl}},
			{Key: "together/zarr.json", Value: metadata},
			{Key: "group/zarr.json", Value: []byte(`{"node_type": "group"}`)},
			{Key: "group/7", Options: []kvstore.WriteOption{ttl}},
			{Key: "a/lock", Options: []kvstore.WriteOption{ttl}},
			{Key: "early/c/0", Options: []kvstore.WriteOption{ttl}},
		}
		wantError(t, c.PutBatch(ctx, batch), kvstore.ErrDenied)
		for i, w := range batch {
			if (w.Err != nil) != (i < 2) {
				t.Errorf("the put of %s gave %v", w.Key, w.Err)
			}
		}

		// An expiring chunk that was written first prevents the creation of its array, unless the metadata expires too.
		// Such an array opens only with AllowLoss.
		_, err = chunk.Create(ctx, c, "early", spec)
		wantError(t, err, kvstore.ErrDenied)
		_, err = c.Put(ctx, "early/zarr.json", metadata, ttl)
		must(t, err)
		_, err = chunk.Open(ctx, c, "early")
		wantError(t, err, kvstore.ErrDenied)
		_, err = chunk.Open(ctx, c, "early", chunk.AllowLoss())
		must(t, err)

		testutil.SetPolicy(t, node.Addr, &proto.PolicyChange{AllowArrays: new(true)})
		c = path.Dial(t, node.Addr)
		_, err = chunk.Open(ctx, c, "early")
		must(t, err)
		_, err = c.Put(ctx, "a/c/0", nil, ttl)
		must(t, err)
	})
}

func TestAStreamThatCannotGrowLeavesTheCacheAlone(t *testing.T) {
	node := testutil.Shm.Serve(t, "--mode=cache", "--memory=16MiB")
	c := testutil.Shm.Dial(t, node.Addr)
	keys := putMany(t, c, "", 500, 30_000)
	view, _, err := c.View(t.Context(), key(250))
	must(t, err)
	defer view.Release()
	w, err := c.NewWriter(t.Context(), "stream")
	must(t, err)
	for _, size := range []int{2 << 20, 9 << 20} {
		_, err = w.Write(make([]byte, size))
	}
	wantError(t, err, kvstore.ErrFull)
	if present(t, c, keys) < 350 {
		t.Errorf("only %d keys are left", present(t, c, keys))
	}
}
