package kvcache

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Load fills the buffers of a prompt's leading blocks, marks those as used, and returns how many they are. A block of another
// size than its buffers is a miss. The buffers past the count may have been written to. An error says why there may be more.
//
// If blocks is only a later part of the prompt, after has the hashes of all blocks before it. They are marked as used too, so
// that they outlive the ones that follow them.
func (c *Cache) Load(ctx context.Context, after [][]byte, blocks []Block) (int, error) {
	ch, err := c.newChain(after, blocks)
	if err != nil {
		return 0, err
	}
	// The lookup keeps the blocks after a gap from being transferred in vain.
	found := c.lookUp(ctx, ch.keys)
	defer found.recycle()
	count, err := found.leadingOf(ch)
	if loaded, failure := c.read(ctx, ch, found, count); loaded < count {
		count, err = loaded, failure
	}
	c.reporter.countLater(request.BlockCounts{Hits: uint64(count), Misses: uint64(len(blocks) - count), LoadedBytes: uint64(ch.bytesOf(count))})
	if count > 0 {
		used := slices.Concat(ch.earlier, ch.keys[:count])
		c.reporter.report(ctx, found.m, used, use{at: c.nodes.Clock().UnixNano(), reused: len(used)})
	}
	return count, err
}

// read fills the buffers of the first count blocks, which a lookup has found. It returns how many leading ones it has read, and any failure
// that has ended those.
func (c *Cache) read(ctx context.Context, ch *chain, found *lookup, count int) (int, error) {
	if count == 0 {
		return 0, nil
	}
	// reads has the blocks that must come from their own keys, and indexes the place of each in the chain.
	var reads []compound.Read
	var keys []string
	var indexes []int
	isRead := make([]bool, count)
	if c.near != nil {
		c.near.read(ctx, ch, found, isRead)
	}
	for i := range count {
		if !isRead[i] {
			reads = append(reads, readOf(ch.keys[i], ch.blocks[i]))
			keys, indexes = append(keys, ch.keys[i]), append(indexes, i)
		}
	}
	silence := c.outages.watch(ctx, transferOf(found.m, keys, primaryOnly, ch.bytesOf(count)), func(ctx context.Context) {
		_ = c.stored.Read(ctx, reads) // each read has its own error
	})
	for n, i := range indexes {
		switch r := &reads[n]; {
		case errors.Is(r.Err, kvstore.ErrNotFound), errors.Is(r.Err, kvstore.ErrOutOfRange), r.Err == nil && r.Info.Size != ch.sizes[i]:
			return i, nil // the block has been evicted or replaced since the lookup
		case r.Err != nil:
			return i, cmp.Or(silence, r.Err)
		}
	}
	return count, nil
}

// readOf returns the read that fills a block's buffers from a key.
func readOf(key string, b Block) compound.Read {
	r := compound.Read{Key: key, Memory: b.Memory, Parts: make([]kvstore.Part, 0, len(b.Parts))}
	var offset int64
	for _, part := range b.Parts {
		r.Parts = append(r.Parts, kvstore.Part{Offset: offset, Buf: part})
		offset += int64(len(part))
	}
	return r
}
