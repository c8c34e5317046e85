package kvcache

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// DefaultTimeout is [Options.Timeout] if that is 0.
const DefaultTimeout = time.Second

// Options are the settings of a [Cache].
type Options struct {
	Namespace
	// Near has loads read from this host's own node where they can, and keeps copies of hot blocks there. Copies are made only
	// under a policy that is a cache.
	Near bool
	// Timeout is how long a node may take to answer, beside the time for moving blocks.
	Timeout time.Duration
}

// Block is one block of a prompt, to store or to load.
type Block struct {
	// Hash names the block's tokens and all before them.
	Hash []byte
	// Parts are the block's buffers, such as one for each layer. They are stored as one value, in order.
	Parts [][]byte
	// Memory says where the parts lie. With the zero value the client finds that out.
	Memory kvstore.MemoryType
}

// Cache is the blocks of one namespace. It is safe for concurrent use.
type Cache struct {
	access
	outages  outages
	reporter reporter
	// storesParts is set once a store has been given only the later part of a prompt.
	storesParts atomic.Bool
	// near is nil without [Options.Near].
	near *nearCopies
	// stop ends access.alive, and forget takes back the cache's request to hear of the client's closing.
	stop, forget func()
}

// access is what all parts of a cache use to reach the cluster. It never changes.
type access struct {
	stored compound.Store
	nodes  client.Nodes
	// namespace is the start of every key.
	namespace string
	timeout   time.Duration
	// alive ends when the cache or its client is closed.
	alive context.Context
}

// New returns the cache of a namespace under a prefix, whose policy should be a cache. It asks no node.
func New(c *client.Client, prefix string, options Options) (*Cache, error) {
	namespace, err := options.under(prefix)
	if err != nil {
		return nil, err
	}
	if options.Timeout < 0 {
		return nil, invalid("timeout %v is negative", options.Timeout)
	}
	cache := &Cache{access: access{stored: c.Stored(), nodes: c.Nodes(), namespace: namespace, timeout: cmp.Or(options.Timeout, DefaultTimeout)}}
	cache.alive, cache.stop = context.WithCancel(cache.stored.Alive())
	cache.outages = outages{access: &cache.access, failed: map[clustermap.NodeID]error{}}
	cache.reporter = reporter{access: &cache.access, outages: &cache.outages}
	if options.Near {
		cache.near = newNearCopies(&cache.outages)
	}
	cache.forget = cache.stored.BeforeClose(cache.reporter.flush)
	return cache, nil
}

// Prefix returns the start of the keys of the cache's blocks. Deleting that prefix empties the cache.
func (c *Cache) Prefix() string { return c.namespace }

// Close ends the cache's work in the background, and has later calls fail with [kvstore.ErrClosed]. The client stays open.
func (c *Cache) Close() {
	c.forget()
	c.reporter.flush()
	c.stop()
}

// Match returns how many of a prompt's leading blocks are there. It marks none as used. An error says why there may be more.
func (c *Cache) Match(ctx context.Context, hashes [][]byte) (int, error) {
	list, err := c.keysOf(hashes)
	if err != nil {
		return 0, err
	}
	defer list.recycle()
	found := c.lookUp(ctx, list.keys)
	defer found.recycle()
	count, err := found.leading(func(int) bool { return true })
	c.reporter.countLater(request.BlockCounts{Misses: uint64(len(hashes) - count)})
	return count, err
}

// Contains reports for each block whether it is there, for a server that can use blocks after a gap. It marks none as used. An
// error says why some that it reports as missing may be there.
func (c *Cache) Contains(ctx context.Context, hashes [][]byte) ([]bool, error) {
	list, err := c.keysOf(hashes)
	if err != nil {
		return nil, err
	}
	defer list.recycle()
	present := make([]bool, len(hashes))
	found := c.lookUpEach(ctx, list.keys)
	defer found.recycle()
	misses := len(hashes)
	for i := range found.all {
		if found.all[i].Err == nil {
			present[found.indexes[i]] = true
			misses--
		}
	}
	c.reporter.countLater(request.BlockCounts{Misses: uint64(misses)})
	return present, found.err
}

// chain is the checked arguments of a load or a store.
type chain struct {
	// earlier has the keys of the prompt's blocks before these.
	earlier []string
	blocks  []Block
	// keys and sizes have an element for each block.
	keys  []string
	sizes []int64
}

func (c *Cache) newChain(after [][]byte, blocks []Block) (*chain, error) {
	ch := &chain{blocks: blocks, sizes: make([]int64, len(blocks))}
	hashes := append(make([][]byte, 0, len(after)+len(blocks)), after...)
	for i, b := range blocks {
		hashes = append(hashes, b.Hash)
		ch.sizes[i] = compound.SizeOf(b.Parts)
		if ch.sizes[i] == 0 {
			return nil, invalid("block %d has no bytes", i)
		}
	}
	// These keys are not recycled, since a near copy may be made long after the call.
	list, err := c.keysOf(hashes)
	if err != nil {
		return nil, err
	}
	ch.earlier, ch.keys = list.keys[:len(after)], list.keys[len(after):]
	return ch, nil
}

// bytesOf returns the size of the first count blocks.
func (ch *chain) bytesOf(count int) (bytes int64) {
	for _, size := range ch.sizes[:count] {
		bytes += size
	}
	return bytes
}
