package kvcache_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// firstOn returns the first block of a prompt whose primary is at an address.
func firstOn(m *clustermap.Map, cache *kvcache.Cache, p prompt, address string) int {
	return slices.IndexFunc(p, func(hash []byte) bool {
		key := prompt{hash}.key(cache, 0)
		return m.Member(m.Partitions[m.PartitionOf(key)].Primary()).Address == address
	})
}

func TestADeadNodeTakesOnlyItsOwnBlocks(t *testing.T) {
	cluster := testutil.TCP.ServeCluster(t, 3, "--memory=16MiB", "--partitions=32")
	makeCache(t, cluster.Nodes[0].Addr, 1)
	cache, p := open(t, testutil.TCP.Dial(t, cluster.Addr()), patient), newPrompt("p", 100)
	p.store(t, cache, 64)
	m := testutil.MapOf(t, cluster.Nodes[0].Addr)
	victim := slices.MaxFunc(cluster.Nodes, func(a, b testutil.Node) int { return firstOn(m, cache, p, a.Addr) - firstOn(m, cache, p, b.Addr) })
	want := firstOn(m, cache, p, victim.Addr)
	victim.Kill()
	// Whether or not the cluster has failed over by now, the blocks before the node's first are there, and no others.
	if count, _ := p.tryLoad(t, cache, 64, 1); count > want {
		t.Errorf("loaded %d blocks, and the node had block %d", count, want)
	}
	cluster.Await(func(s *proto.StatusResponse) bool {
		hasNone := func(n *proto.NodeStatus) bool { return n.GetAddress() == victim.Addr && n.GetPartitions() == 0 }
		return slices.ContainsFunc(s.GetNodes(), hasNone) && s.GetCluster().GetUnderReplicatedPartitions()+s.GetCluster().GetMovingPartitions() == 0
	})
	testutil.Await(t, "the end of the outage", func() bool {
		count, err := cache.Match(t.Context(), p)
		return count == want && err == nil
	})
	present, err := cache.Contains(t.Context(), p)
	must(t, err)
	for i := range p {
		if wasOnVictim := firstOn(m, cache, p[i:i+1], victim.Addr) == 0; present[i] == wasOnVictim {
			t.Errorf("block %d is present: %v", i, present[i])
		}
	}
	p.store(t, cache, 64)
	p.wantLoad(t, cache, 64, 1, len(p))
}

func TestACallWaitsForNoFailover(t *testing.T) {
	node := testutil.TCP.Serve(t, "--memory=16MiB")
	cache, p := open(t, testutil.TCP.Dial(t, node.Addr), kvcache.Options{Timeout: time.Hour}), newPrompt("p", 3)
	p.store(t, cache, 64)
	node.Kill()
	// A call that waited would go on until this context has ended.
	ctx, cancel := context.WithTimeout(t.Context(), 9*time.Second)
	defer cancel()
	count, err := cache.Match(ctx, p)
	must(t, ctx.Err())
	testutil.WantError(t, err, kvstore.ErrUnavailable)
	if count != 0 || !cache.HasOutage() {
		t.Errorf("matched %d blocks", count)
	}
}

// On shm the lookup still succeeds, since the read lease is long. The write could then take for as long as its size allows.
func TestAWriteEndsOnceItsNodeIsSilent(t *testing.T) {
	node := testutil.Shm.Serve(t, "--memory=16MiB", "--lease=30s")
	cache := open(t, testutil.Shm.Dial(t, node.Addr), kvcache.Options{Timeout: 200 * time.Millisecond})
	huge := kvcache.Block{Hash: []byte("huge"), Parts: slices.Repeat([][]byte{make([]byte, 1<<20)}, 20_000), Memory: kvstore.MemoryHost}
	node.Freeze()
	defer node.Resume()
	ctx, cancel := context.WithTimeout(t.Context(), testutil.Patience/2)
	defer cancel()
	count, err := cache.Store(ctx, nil, []kvcache.Block{huge})
	must(t, ctx.Err())
	testutil.WantError(t, err, kvstore.ErrUnavailable)
	if count != 0 || !cache.HasOutage() {
		t.Errorf("stored %d blocks", count)
	}
}

func TestACallWaitsForNoClusterToForm(t *testing.T) {
	node := testutil.Shm.Serve(t, "--memory=16MiB", "--bootstrap-expect=2")
	cache, p := open(t, testutil.Shm.Dial(t, node.Addr), kvcache.Options{Timeout: time.Hour}), newPrompt("p", 3)
	for range 1000 {
		_, err := cache.Store(t.Context(), nil, p.blocks(64, 1))
		testutil.WantError(t, err, kvstore.ErrUnavailable)
	}
	testutil.Shm.Serve(t, "--memory=16MiB", "--bootstrap-expect=2", "--join", node.Addr)
	testutil.Await(t, "a store", func() bool {
		count, _ := cache.Store(t.Context(), nil, p.blocks(64, 1))
		return count == len(p)
	})
}

func TestOnlyOneCallWaitsForAFrozenNode(t *testing.T) {
	node := testutil.TCP.Serve(t, "--memory=16MiB")
	c, p := testutil.TCP.Dial(t, node.Addr), newPrompt("p", 3)
	p.store(t, open(t, c, patient), 64)
	cache := open(t, c, kvcache.Options{Timeout: 200 * time.Millisecond})
	node.Freeze()
	if count, err := cache.Match(t.Context(), p); count != 0 || err == nil {
		t.Fatalf("matched %d blocks: %v", count, err)
	}
	// If each of these waited, they would take longer than any test may.
	for range 20_000 {
		loaded, _ := cache.Load(t.Context(), nil, p.emptyBlocks(64, 1))
		stored, err := cache.Store(t.Context(), nil, p.blocks(64, 1))
		testutil.WantError(t, err, kvstore.ErrUnavailable)
		if loaded+stored != 0 {
			t.Fatalf("loaded %d blocks and stored %d", loaded, stored)
		}
	}
	node.Resume()
	testutil.Await(t, "a hit", func() bool {
		count, _ := p.tryLoad(t, cache, 64, 1)
		return count == len(p)
	})
}
