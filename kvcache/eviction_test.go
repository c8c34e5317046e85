package kvcache_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/replay"
	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

const blockSize = 16 << 10

// conversations returns a trace in which half the requests go on with an earlier one. All share their first block.
func conversations(seed uint64, requests int) (trace replay.Trace) {
	random, next := rand.New(rand.NewPCG(seed, 0)), int64(0)
	for range requests {
		p := []int64{0}
		if earlier := len(trace) - 1 - random.IntN(40); earlier >= 0 && len(trace[earlier]) < 50 && random.IntN(2) == 0 {
			p = slices.Clone(trace[earlier][:len(trace[earlier])-1])
		}
		for range 2 + random.IntN(24) {
			next++
			p = append(p, next)
		}
		trace = append(trace, p)
	}
	return trace
}

func play(t *testing.T, cache *kvcache.Cache, trace replay.Trace) (float64, error) {
	return trace.HitRate(replay.Through(t.Context(), cache, make([]byte, 100*blockSize), blockSize))
}

// awaitUsable waits for the other nodes to follow the last evictions, and returns how many blocks are left.
func awaitUsable(t *testing.T, c *client.Client, cache *kvcache.Cache, trace replay.Trace) (blocks int) {
	t.Helper()
	testutil.Await(t, "98% of the blocks to be usable", func() bool {
		resident, err := replay.Resident(t.Context(), c, cache)
		must(t, err)
		blocks = len(resident)
		return trace.Usable(resident) >= 0.98
	})
	return blocks
}

func TestEvictionKeepsPromptsWhole(t *testing.T) {
	const room = 12 << 20
	for name, setup := range map[string]struct {
		nodes    int
		config   server.Config
		replicas uint32
		quota    int64
	}{
		"one node":     {nodes: 1, config: server.Config{Memory: room}},
		"one replica":  {nodes: 3, config: server.Config{Memory: room / 3}, replicas: 1},
		"two replicas": {nodes: 3, config: server.Config{Memory: 2 * room / 3}},
		"quota":        {nodes: 1, config: server.Config{Memory: 8 * room}, quota: room},
		"shared quota": {nodes: 3, config: server.Config{Memory: 4 * room}, replicas: 1, quota: room},
		"disk":         {nodes: 1, config: server.Config{Memory: room / 3, Disk: room, DataDir: t.TempDir(), Durability: "async"}},
		"spill only":   {nodes: 1, config: server.Config{Memory: room / 3, Disk: room, DataDir: t.TempDir(), Durability: "none"}},
	} {
		t.Run(name, func(t *testing.T) {
			setup.config.Partitions = 256
			address := testutil.Shm.StartCluster(t, setup.nodes, setup.config)[0].Addr()
			change := &proto.PolicyChange{Prefix: []byte("kv/"), Mode: new("cache"), Replicas: &setup.replicas, QuotaBytes: &setup.quota}
			testutil.SetPolicy(t, address, change)
			c := testutil.Shm.Dial(t, address)
			cache, trace := open(t, c, patient), conversations(testutil.Seed(t), 150)
			hitRate, err := play(t, cache, trace)
			must(t, err)
			// Emptying the cache would leave no useless block either.
			blocks := awaitUsable(t, c, cache, trace)
			lru, _ := trace.HitRate(replay.LRU(room / blockSize * 6 / 10))
			if blocks < room/blockSize*6/10 || blocks > room/blockSize*5/4 || hitRate < lru {
				t.Errorf("%d blocks are left, and the hit rate is %.3f beside %.3f of a far smaller LRU cache", blocks, hitRate, lru)
			}
		})
	}
}

func TestEvictionKeepsThePromptsOfManyCachesWhole(t *testing.T) {
	address := testutil.TCP.StartCluster(t, 3, server.Config{Memory: 8 << 20, Partitions: 256})[0].Addr()
	makeCache(t, address, 1)
	c := testutil.TCP.Dial(t, address)
	trace := conversations(testutil.Seed(t), 100)
	var group errgroup.Group
	var caches []*kvcache.Cache
	for rank := range 3 {
		cache := open(t, c, kvcache.Options{Namespace: kvcache.Namespace{Rank: rank}, Timeout: testutil.Patience})
		caches = append(caches, cache)
		group.Go(func() error {
			_, err := play(t, cache, trace)
			return err
		})
	}
	must(t, group.Wait())
	for _, cache := range caches {
		awaitUsable(t, c, cache, trace)
	}
}

func startSmallCache(t *testing.T, config server.Config) (address string, _ *client.Client, _ *kvcache.Cache) {
	t.Helper()
	config.Memory = 4 << 20
	address = testutil.Shm.Start(t, config).Addr()
	makeCache(t, address, 0)
	c := testutil.Shm.Dial(t, address)
	return address, c, open(t, c, patient)
}

func TestAPromptThatDoesNotFitKeepsItsStart(t *testing.T) {
	_, c, cache := startSmallCache(t, server.Config{})
	p := newPrompt("p", 600)
	for range 2 {
		count, err := cache.Store(t.Context(), nil, p.blocks(blockSize, 1))
		must(t, err)
		p.wantLoad(t, cache, blockSize, 1, count)
		page, err := c.List(t.Context(), kvstore.Query{Prefix: "kv/"})
		must(t, err)
		if count < 180 || len(page.Entries) != count {
			t.Fatalf("%d leading blocks are there, and %d in all", count, len(page.Entries))
		}
	}
}

func TestTheLaterPartOfAPromptKeepsTheEarlierInUse(t *testing.T) {
	_, _, cache := startSmallCache(t, server.Config{})
	p := newPrompt("p", 40)
	// The others would evict the prompt's start several times over.
	for start := range p {
		newPrompt(fmt.Sprint("between", start), 20).store(t, cache, blockSize)
		count, err := cache.Store(t.Context(), p[:start], p[start:start+1].blocks(blockSize, 1))
		if count != 1 || err != nil {
			t.Fatalf("block %d: stored %d: %v", start, count, err)
		}
	}
	p.wantMatch(t, cache, len(p))
	for round := range 30 {
		newPrompt(fmt.Sprint("other", round), 20).store(t, cache, blockSize)
		count, err := cache.Load(t.Context(), p[:39], p[39:].emptyBlocks(blockSize, 1))
		if count != 1 || err != nil {
			t.Fatalf("round %d: loaded %d: %v", round, count, err)
		}
	}
	p.wantLoad(t, cache, blockSize, 1, len(p))
}

func TestAPromptsLastBlockGoesEarlyOnlyIfItWouldBeSentAgain(t *testing.T) {
	_, c, cache := startSmallCache(t, server.Config{})
	classOf := func(p prompt, i int) block.Class {
		info, err := c.Stat(t.Context(), p.key(cache, i))
		must(t, err)
		priority, _ := block.ParseMeta(info.Meta)
		return priority.Class
	}
	first, second := newPrompt("first", 3), newPrompt("second", 2)
	first[:2].store(t, cache, blockSize)
	_, err := cache.Store(t.Context(), first[:2], first[2:].blocks(blockSize, 1))
	must(t, err)
	second.store(t, cache, blockSize)
	got := []block.Class{classOf(first, 0), classOf(first, 1), classOf(first, 2), classOf(second, 1)}
	if !slices.Equal(got, []block.Class{block.Stored, block.Last, block.Stored, block.Stored}) {
		t.Errorf("the classes are %v", got)
	}
}

func TestPrioritiesOutlastAFailover(t *testing.T) {
	cluster := testutil.Shm.ServeCluster(t, 3, "--memory=8MiB", "--partitions=32", "--replicas=3")
	makeCache(t, cluster.Nodes[0].Addr, 0)
	cache := open(t, testutil.Shm.Dial(t, cluster.Addr()), patient)
	used, idle := newPrompt("used", 150), newPrompt("idle", 150)
	used.store(t, cache, blockSize)
	idle.store(t, cache, blockSize)
	used.wantLoad(t, cache, blockSize, 1, len(used))
	cluster.Nodes[2].Kill()
	// The stores fail until the cluster has failed over.
	for i := range 26 {
		testutil.Await(t, "a store", func() bool {
			count, _ := cache.Store(t.Context(), nil, newPrompt(fmt.Sprint("other", i), 10).blocks(blockSize, 1))
			return count == 10
		})
	}
	if count, _ := cache.Match(t.Context(), idle); count == len(idle) {
		t.Error("nothing was evicted")
	}
	used.wantMatch(t, cache, len(used))
}

func TestAPromptsEndIsSpilledFirst(t *testing.T) {
	address, _, cache := startSmallCache(t, server.Config{DataDir: t.TempDir(), Disk: 64 << 20, Durability: "sync"})
	p := newPrompt("p", 500)
	p.store(t, cache, blockSize)
	loaded := func() uint64 { return testutil.Status(t, address).GetDisk().GetLoadedBytes() }
	p[:100].wantLoad(t, cache, blockSize, 1, 100)
	if loaded() != 0 {
		t.Errorf("%d bytes of the prompt's start came from the disk", loaded())
	}
	p.wantLoad(t, cache, blockSize, 1, len(p))
	if loaded() == 0 {
		t.Error("nothing was spilled")
	}
}

func TestAfterARestartAPromptsEndGoesFirst(t *testing.T) {
	config := server.Config{Memory: 4 << 20, DataDir: t.TempDir(), Disk: 8 << 20, Durability: "async"}
	first := testutil.Shm.Start(t, config)
	makeCache(t, first.Addr(), 1)
	// The start is written first, so by the priorities that the disk has it would be the oldest.
	p, cache := newPrompt("p", 300), open(t, testutil.Shm.Dial(t, first.Addr()), patient)
	p[:100].store(t, cache, blockSize)
	p.store(t, cache, blockSize)
	must(t, first.Close())

	address := testutil.Shm.Start(t, config).Addr()
	testutil.AwaitStatus(t, address, func(s *proto.NodeStatus) bool { return s.GetPrimaryKeys() == 300 && !s.GetUses()[1].GetCounting() })
	cache = open(t, testutil.Shm.Dial(t, address), patient)
	for i := 0; testutil.Status(t, address).GetEvictedKeys() < 50; i++ {
		newPrompt(fmt.Sprint("other", i), 10).store(t, cache, blockSize)
	}
	p.wantLoad(t, cache, blockSize, 1, len(p)-int(testutil.Status(t, address).GetEvictedKeys()))
}

func TestACrowdedNodeDoesNotEmptyTheOthers(t *testing.T) {
	address := testutil.Shm.StartCluster(t, 2, server.Config{Memory: 16 << 20, Partitions: 32, Replicas: 1})[0].Addr()
	makeCache(t, address, 0)
	c := testutil.Shm.Dial(t, address)
	_, err := c.Put(t.Context(), "checkpoint", make([]byte, 15<<20), kvstore.Whole())
	must(t, err)
	cache := open(t, c, patient)
	for i := range 400 {
		newPrompt(fmt.Sprint(i), 1).store(t, cache, blockSize)
	}
	// The crowded node has room for 60 blocks, and the other has been given about 200.
	page, err := c.List(t.Context(), kvstore.Query{Prefix: "kv/"})
	must(t, err)
	if len(page.Entries) < 190 {
		t.Errorf("%d blocks are left", len(page.Entries))
	}
}

func TestPrioritiesMoveWithTheirBlocks(t *testing.T) {
	for _, replicas := range []uint32{0, 1} {
		t.Run(fmt.Sprint("replicas=", replicas), func(t *testing.T) {
			nodes := testutil.Shm.StartCluster(t, 2, server.Config{Memory: 4 << 20, Partitions: 32, Replicas: 1})
			address := nodes[0].Addr()
			makeCache(t, address, replicas)
			cache := open(t, testutil.Shm.Dial(t, address), patient)
			// By their writes, the blocks of used are the older ones.
			used, idle := newPrompt("used", 80), newPrompt("idle", 80)
			used.store(t, cache, blockSize)
			idle.store(t, cache, blockSize)
			used.wantLoad(t, cache, blockSize, 1, len(used))
			testutil.SendAdmin(t, address, proto.AdminCommand_ACTION_DRAIN, nodes[1].Addr())
			testutil.AwaitCluster(t, address, func(s *proto.StatusResponse) bool { return s.GetNodes()[0].GetPrimaryPartitions() == 32 })
			idle.wantMatch(t, cache, len(idle))
			for i := 0; testutil.Status(t, address).GetEvictedKeys() < 30; i++ {
				newPrompt(fmt.Sprint("other", i), 10).store(t, cache, blockSize)
			}
			used.wantMatch(t, cache, len(used))
		})
	}
}
