package kvcache_test

import (
	"bytes"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// nearHost is a cluster of three nodes, and a cache that takes the first for its host's.
type nearHost struct {
	t     *testing.T
	c     *client.Client
	m     *clustermap.Map
	cache *kvcache.Cache
}

func startNearHost(t *testing.T, replicas uint32) nearHost {
	t.Helper()
	address := testutil.Shm.StartCluster(t, 3, server.Config{Memory: 32 << 20, Partitions: 32})[0].Addr()
	makeCache(t, address, replicas)
	h := nearHost{t: t, c: testutil.Shm.Dial(t, address), m: testutil.MapOf(t, address)}
	h.cache = open(t, h.c, kvcache.Options{Near: true, Timeout: testutil.Patience})
	h.cache.SetLocalNode(h.m.Members[0].ID)
	return h
}

// remote returns the keys of the blocks of which the host has no replica.
func (h nearHost) remote(p prompt, replicas int) (keys []string) {
	for i := range p {
		partition := h.m.Partitions[h.m.PartitionOf(p.key(h.cache, i))]
		partition.Replicas = partition.Replicas[:replicas]
		if !partition.Has(h.m.Members[0].ID) {
			keys = append(keys, p.key(h.cache, i))
		}
	}
	return keys
}

func (h nearHost) copies() (entries []kvstore.Entry) {
	for entry, err := range request.Entries(h.t.Context(), h.c, kvstore.Query{Prefix: "kv/"}) {
		must(h.t, err)
		if strings.Contains(entry.Key, ".near.") {
			entries = append(entries, entry)
		}
	}
	return entries
}

func (h nearHost) awaitCopies(count int) []kvstore.Entry {
	h.t.Helper()
	testutil.Await(h.t, "the copies", func() bool { return len(h.copies()) == count })
	return h.copies()
}

func TestHotBlocksAreCopiedToTheReadersHost(t *testing.T) {
	for policy, replicas := range map[uint32]int{0: 2, 1: 1} {
		h, p := startNearHost(t, policy), newPrompt("p", 40)
		p.store(t, h.cache, blockSize)
		p.wantLoad(t, h.cache, blockSize, 2, len(p))
		if len(h.copies()) > 0 {
			t.Fatal("blocks that were loaded once have copies")
		}
		p.wantLoad(t, h.cache, blockSize, 2, len(p))
		copies := h.awaitCopies(len(h.remote(p, replicas)))
		p.wantLoad(t, h.cache, blockSize, 2, len(p))
		for _, e := range copies {
			if h.m.Partitions[h.m.PartitionOf(e.Key)].Primary() != h.m.Members[0].ID || !request.IsUnreplicated(e.Info.Generation) {
				t.Errorf("%q is not on the host alone", e.Key)
			}
			// The marked bytes show where a load reads.
			_, err := h.c.Put(t.Context(), e.Key, bytes.Repeat([]byte{'n'}, blockSize))
			must(t, err)
		}
		blocks, fromCopies := p.emptyBlocks(blockSize, 1), 0
		_, err := h.cache.Load(t.Context(), nil, blocks)
		must(t, err)
		for _, b := range blocks {
			if bytes.Count(b.Parts[0], []byte{'n'}) == blockSize {
				fromCopies++
			}
		}
		if fromCopies != len(copies) {
			t.Errorf("%d blocks came from the %d copies", fromCopies, len(copies))
		}
	}
}

func TestACopyNeverHasAnotherBlocksBytes(t *testing.T) {
	h, p := startNearHost(t, 1), newPrompt("p", 40)
	// The first values are then replaced under the same hashes, as after a change of the weights.
	blocks := newPrompt("old", len(p)).blocks(blockSize, 1)
	for i := range blocks {
		blocks[i].Hash = p[i]
	}
	_, err := h.cache.Store(t.Context(), nil, blocks)
	must(t, err)
	for range 2 {
		_, err = h.cache.Load(t.Context(), nil, blocks)
		must(t, err)
	}
	remote := len(h.remote(p, 1))
	h.awaitCopies(remote)
	for i := range p {
		must(t, h.c.Delete(t.Context(), p.key(h.cache, i)))
	}
	p.wantLoad(t, h.cache, blockSize, 1, 0)
	p.store(t, h.cache, blockSize)
	p.wantLoad(t, h.cache, blockSize, 1, len(p))

	// A load may reuse its buffers as soon as it has returned.
	p.wantLoad(t, h.cache, blockSize, 1, len(p))
	testutil.Await(t, "the new copies", func() bool {
		_, err := h.cache.Load(t.Context(), nil, blocks)
		must(t, err)
		for _, b := range blocks {
			clear(b.Parts[0])
		}
		return len(h.copies()) == 2*remote
	})
	p.wantLoad(t, h.cache, blockSize, 1, len(p))
}

func TestOnlySharedMemoryIsNear(t *testing.T) {
	address := testutil.Shm.Start(t, server.Config{Memory: 16 << 20}).Addr()
	for _, path := range []testutil.Path{testutil.Shm, testutil.TCP} {
		shares, err := path.Dial(t, address).Nodes().SharesMemory(t.Context(), testutil.MapOf(t, address).Members[0].ID)
		if shares != (path == testutil.Shm) || err != nil {
			t.Errorf("%s shares memory: %v, %v", path.Name, shares, err)
		}
	}
}
