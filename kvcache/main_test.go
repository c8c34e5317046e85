package kvcache_test

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/zeebo/xxh3"
	"go.uber.org/goleak"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/proto"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must = testutil.Must

// patient keeps a busy machine from turning hits into misses.
var patient = kvcache.Options{Timeout: testutil.Patience}

func open(t *testing.T, c *client.Client, options kvcache.Options) *kvcache.Cache {
	t.Helper()
	cache, err := kvcache.New(c, "kv/", options)
	must(t, err)
	t.Cleanup(cache.Close)
	return cache
}

// makeCache makes kv/ a cache with so many replicas, or with 0 the cluster's.
func makeCache(t *testing.T, address string, replicas uint32) {
	t.Helper()
	testutil.SetPolicy(t, address, &proto.PolicyChange{Prefix: []byte("kv/"), Mode: new("cache"), Replicas: &replicas})
}

// prompt is the hashes of some blocks. Each block's bytes follow from its hash.
type prompt [][]byte

func newPrompt(name string, length int) (p prompt) {
	for i := range length {
		p = append(p, fmt.Appendf(nil, "%s/%d", name, i))
	}
	return p
}

func bytesOf(hash []byte, size int) []byte { return pattern.New(xxh3.Hash(hash)|1, size) }

// blocks returns the prompt's blocks, each cut into so many parts.
func (p prompt) blocks(size, parts int) (all []kvcache.Block) {
	for _, hash := range p {
		value, b := bytesOf(hash, size), kvcache.Block{Hash: hash}
		for i := range parts {
			b.Parts = append(b.Parts, value[i*size/parts:(i+1)*size/parts])
		}
		all = append(all, b)
	}
	return all
}

func (p prompt) emptyBlocks(size, parts int) []kvcache.Block {
	all := p.blocks(size, parts)
	for _, b := range all {
		for _, part := range b.Parts {
			clear(part)
		}
	}
	return all
}

// store stores the whole prompt.
func (p prompt) store(t *testing.T, cache *kvcache.Cache, size int) {
	t.Helper()
	if count, err := cache.Store(t.Context(), nil, p.blocks(size, 1)); count != len(p) || err != nil {
		t.Fatalf("stored %d of %d blocks: %v", count, len(p), err)
	}
}

// tryLoad loads the prompt, and checks the bytes of the blocks that it gets.
func (p prompt) tryLoad(t *testing.T, cache *kvcache.Cache, size, parts int) (int, error) {
	t.Helper()
	blocks := p.emptyBlocks(size, parts)
	count, err := cache.Load(t.Context(), nil, blocks)
	for i, b := range blocks[:count] {
		if !bytes.Equal(bytes.Join(b.Parts, nil), bytesOf(b.Hash, size)) {
			t.Errorf("block %d has wrong bytes", i)
		}
	}
	return count, err
}

func (p prompt) wantLoad(t *testing.T, cache *kvcache.Cache, size, parts, want int) {
	t.Helper()
	if count, err := p.tryLoad(t, cache, size, parts); count != want || err != nil {
		t.Fatalf("loaded %d blocks, want %d: %v", count, want, err)
	}
}

func (p prompt) wantMatch(t *testing.T, cache *kvcache.Cache, want int) {
	t.Helper()
	if count, err := cache.Match(t.Context(), p); count != want || err != nil {
		t.Fatalf("matched %d blocks, want %d: %v", count, want, err)
	}
}

func (p prompt) key(cache *kvcache.Cache, i int) string {
	return fmt.Sprintf("%s%x", cache.Prefix(), p[i])
}
