package kvcache_test

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

func startOne(t *testing.T) (address string, _ *client.Client) {
	t.Helper()
	address = testutil.Shm.Start(t, server.Config{Memory: 32 << 20}).Addr()
	return address, testutil.Shm.Dial(t, address)
}

func TestBlocksComeBackOnEveryPath(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		c := path.Dial(t, path.Start(t, server.Config{Memory: 64 << 20}).Addr())
		for _, size := range []int{24, 40 << 10, 1<<20 + 8} {
			options := patient
			options.BlockSize = size
			cache, p := open(t, c, options), newPrompt("p", 6)
			p.wantMatch(t, cache, 0)
			if count, err := cache.Store(t.Context(), nil, p[:4].blocks(size, 3)); count != 4 || err != nil {
				t.Fatalf("stored %d blocks: %v", count, err)
			}
			p.wantMatch(t, cache, 4)
			p.wantLoad(t, cache, size, 1, 4)
			p.wantLoad(t, cache, size, 5, 4)

			pool, err := c.Alloc(size)
			must(t, err)
			halves := [][]byte{pool.Bytes()[:size/2], pool.Bytes()[size/2:]}
			count, err := cache.Load(t.Context(), nil, []kvcache.Block{{Hash: p[0], Parts: halves}})
			if count != 1 || !bytes.Equal(pool.Bytes(), bytesOf(p[0], size)) {
				t.Errorf("loaded %d blocks into registered memory: %v", count, err)
			}
			pool.Free()
		}
	})
}

func TestAGapEndsThePrefixAndIsAllThatIsSentAgain(t *testing.T) {
	address, c := startOne(t)
	cache, p := open(t, c, patient), newPrompt("p", 1500)
	p.store(t, cache, 64)
	must(t, c.Delete(t.Context(), p.key(cache, 1100)))
	p.wantMatch(t, cache, 1100)
	p.wantLoad(t, cache, 64, 1, 1100)
	present, err := cache.Contains(t.Context(), p[1099:1102])
	if !slices.Equal(present, []bool{true, false, true}) || err != nil {
		t.Errorf("contains %v: %v", present, err)
	}
	p.store(t, cache, 64)
	p.wantLoad(t, cache, 64, 1, 1500)
	if sent := testutil.Status(t, address).GetUses()[0].GetBlockStoredBytes(); sent != 1501*64 {
		t.Errorf("%d bytes were sent", sent)
	}
}

func TestAMatchAsksNoNode(t *testing.T) {
	address, c := startOne(t)
	cache, p := open(t, c, patient), newPrompt("p", 1000)
	p.store(t, cache, 64)
	// A client whose lease has run out on a busy machine does ask.
	testutil.Await(t, "a match without requests", func() bool {
		reads := func() float64 {
			_, page := testutil.Page(t, nil, client.Credentials{}, address, "/metrics")
			return testutil.Metric(t, page, "remotedram_reads_total")
		}
		before := reads()
		p.wantMatch(t, cache, 1000)
		return reads() == before
	})
}

func TestABlockOfAnotherSizeIsAMissUntilItIsStored(t *testing.T) {
	_, c := startOne(t)
	cache, p := open(t, c, patient), newPrompt("p", 3)
	p.store(t, cache, 64)
	p.wantLoad(t, cache, 56, 1, 0)
	p.wantLoad(t, cache, 72, 1, 0)
	p.store(t, cache, 72)
	p.wantLoad(t, cache, 72, 1, 3)
}

func TestNamespacesNeverMix(t *testing.T) {
	_, c := startOne(t)
	p := newPrompt("p", 1)
	for _, namespace := range []kvcache.Namespace{
		{}, {Model: "m"}, {DType: "m"}, {Layout: "m"}, {BlockSize: 1}, {Rank: 1}, {Model: "m/"}, {Model: "m%2F"},
		{Model: "a", DType: "b,dtype=c"}, {Model: "a,dtype=b", DType: "c"}, {Model: "\xff\n"},
	} {
		cache := open(t, c, kvcache.Options{Namespace: namespace, Timeout: testutil.Patience})
		p.wantMatch(t, cache, 0)
		p.store(t, cache, 64)
	}
}

// Data folders keep blocks, so later releases must find them under the same keys.
func TestTheKeyOfABlock(t *testing.T) {
	_, c := startOne(t)
	namespace := kvcache.Namespace{Model: "org/m 1", DType: "bf16", BlockSize: 16, Rank: 2, Layout: "tp=4"}
	cache, err := kvcache.New(c, "kv", kvcache.Options{Namespace: namespace, Timeout: testutil.Patience})
	must(t, err)
	defer cache.Close()
	prompt{{0xab, 0x01}}.store(t, cache, 64)
	_, err = c.Stat(t.Context(), "kv/model=org%2Fm+1,dtype=bf16,block=16,rank=2,layout=tp%3D4/ab01")
	must(t, err)
}

func TestBadArgumentsAreRefused(t *testing.T) {
	_, c := startOne(t)
	for _, options := range []kvcache.Options{
		{Timeout: -1}, {Namespace: kvcache.Namespace{Rank: -1}}, {Namespace: kvcache.Namespace{Model: strings.Repeat("/", 700)}},
	} {
		_, err := kvcache.New(c, "kv/", options)
		testutil.WantError(t, err, parse.ErrInvalid)
	}
	cache := open(t, c, patient)
	for _, b := range []kvcache.Block{{Hash: []byte("h")}, {Parts: [][]byte{{1}}}, {Hash: make([]byte, kvcache.MaxHashSize+1), Parts: [][]byte{{1}}}} {
		_, err := cache.Store(t.Context(), nil, []kvcache.Block{b})
		testutil.WantError(t, err, parse.ErrInvalid)
	}
	cache.Close()
	_, err := cache.Match(t.Context(), newPrompt("p", 1))
	testutil.WantError(t, err, kvstore.ErrClosed)
}

func TestClientsThatStoreOnePromptAtOnceAllSucceed(t *testing.T) {
	address, c := startOne(t)
	p := newPrompt("p", 50)
	var group errgroup.Group
	for range 4 {
		cache := open(t, testutil.Shm.Dial(t, address), patient)
		group.Go(func() error {
			count, err := cache.Store(t.Context(), nil, p.blocks(40<<10, 2))
			if count != len(p) {
				t.Errorf("stored %d blocks", count)
			}
			return err
		})
	}
	must(t, group.Wait())
	p.wantLoad(t, open(t, c, patient), 40<<10, 1, len(p))
}

func TestAFullStoreKeepsTheStartOfAPrompt(t *testing.T) {
	_, c := startOne(t)
	cache, p := open(t, c, patient), newPrompt("p", 40)
	count, err := cache.Store(t.Context(), nil, p.blocks(1<<20, 1))
	testutil.WantError(t, err, kvstore.ErrFull)
	if count < 25 {
		t.Errorf("stored %d blocks", count)
	}
	p.wantLoad(t, cache, 1<<20, 1, count)
}

func TestHitsAreCountedByPolicy(t *testing.T) {
	nodes := testutil.Shm.StartCluster(t, 3, server.Config{Memory: 16 << 20, Partitions: 32})
	address := nodes[0].Addr()
	makeCache(t, address, 0)
	cache, p := open(t, testutil.Shm.Dial(t, address), patient), newPrompt("p", 10)
	p.wantMatch(t, cache, 0)
	p[:6].store(t, cache, 104)
	p.wantLoad(t, cache, 104, 1, 6)
	status := testutil.AwaitCluster(t, address, func(s *proto.StatusResponse) bool {
		use := s.GetCluster().GetPolicies()[1].GetUse()
		return use.GetBlockHits() == 6 && use.GetBlockMisses() == 14 && use.GetBlockLoadedBytes() == 624 && use.GetBlockStoredBytes() == 624
	})
	if other := status.GetCluster().GetPolicies()[0].GetUse(); other.GetBlockHits()+other.GetBlockMisses() > 0 {
		t.Errorf("the empty prefix has %v", other)
	}
	for series, want := range map[string]float64{"hits": 6, "misses": 14, "loaded_bytes": 624, "stored_bytes": 624} {
		var sum float64
		for _, node := range nodes {
			_, page := testutil.Page(t, nil, client.Credentials{}, node.Addr(), "/metrics")
			sum += testutil.Metric(t, page, "remotedram_block_"+series+`_total{prefix="kv/"}`)
		}
		if sum != want {
			t.Errorf("the metrics have %v %s", sum, series)
		}
	}
}

func TestATokenUsesOnlyItsOwnPrefix(t *testing.T) {
	secrets := testutil.NewSecrets(t)
	writer, reader := secrets.Add("writer", auth.ReadWrite, "kv/"), secrets.Add("reader", auth.ReadOnly, "kv/")
	stranger := secrets.Add("stranger", auth.ReadWrite, "other/")
	address := testutil.TCP.Serve(t, "--memory=16MiB", "--secrets", secrets.Dir).Addr
	as := func(credentials client.Credentials) *kvcache.Cache {
		return open(t, testutil.TCP.Dial(t, address, client.WithCredentials(credentials)), patient)
	}
	p := newPrompt("p", 3)
	p[:2].store(t, as(writer), 64)
	p.wantLoad(t, as(reader), 64, 1, 2)
	count, err := as(reader).Store(t.Context(), nil, p.blocks(64, 1))
	testutil.WantError(t, err, kvstore.ErrDenied)
	outside := as(stranger)
	_, err = p.tryLoad(t, outside, 64, 1)
	testutil.WantError(t, err, kvstore.ErrDenied)
	outside.Close()
	status, err := control.Status(testutil.As(t, secrets.Admin()), address)
	must(t, err)
	if use := status.GetNodes()[0].GetUses()[0]; count != 2 || use.GetBlockHits() != 2 || use.GetBlockMisses() != 1 {
		t.Errorf("the reader stored %d blocks, and the node counts %v", count, use)
	}
}
