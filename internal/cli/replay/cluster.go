package replay

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	// Prefix is the start of all keys that a replay uses.
	Prefix = "rdram-bench/"
	// MinBlockSize is the size of a block's ID, which fills the block.
	MinBlockSize = 8
	// maxPromptBytes bounds the buffer of one request.
	maxPromptBytes = 16 << 30
	// patience is the timeout of the cache, and of removing its keys. A slow node must not pass for a miss.
	patience = time.Minute
)

// Result is what a replay has measured.
type Result struct {
	// HitRate is the share of the blocks that were loaded. LRUHitRate is that of [LRU] with Room bytes, which is the cluster's
	// room for one replica, or the quota.
	HitRate, LRUHitRate float64
	Room                int64
	// Resident is how many blocks the cluster had at the end, and Usable is [Trace.Usable] of those.
	Resident int
	Usable   float64
	Elapsed  time.Duration
}

// Run replays a trace against a cluster as fast as it can, with blocks of one size, and checks every byte that it loads. Its keys
// are removed even if ctx is cancelled.
func Run(ctx context.Context, c *client.Client, trace Trace, blockSize int) (r Result, err error) {
	cache, err := kvcache.New(c, Prefix+rand.Text()[:8], kvcache.Options{Timeout: patience})
	if err != nil {
		return r, err
	}
	defer cache.Close()
	r.Room, err = checkRoom(ctx, c, cache.Prefix(), trace, int64(blockSize))
	if err != nil {
		return r, err
	}
	longest := slices.MaxFunc(trace, func(a, b []int64) int { return len(a) - len(b) })
	if len(longest) > maxPromptBytes/blockSize {
		return r, fmt.Errorf("the longest prompt has %d blocks, which may take up to %s", len(longest), humanize.IBytes(maxPromptBytes))
	}
	buffer, err := c.Alloc(len(longest) * blockSize)
	if err != nil {
		return r, err
	}
	defer buffer.Free()
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		err = errors.Join(err, c.DeleteRange(ctx, cache.Prefix(), kvstore.PrefixEnd(cache.Prefix())))
	}()
	began := time.Now()
	r.HitRate, err = trace.HitRate(Through(ctx, cache, buffer.Bytes(), blockSize))
	if err != nil {
		return r, err
	}
	r.Elapsed = time.Since(began)
	resident, err := Resident(ctx, c, cache)
	r.Resident, r.Usable = len(resident), trace.Usable(resident)
	r.LRUHitRate, _ = trace.HitRate(LRU(r.Room / int64(blockSize))) // it cannot fail
	return r, err
}

// checkRoom returns the room for the keys with a prefix. It refuses a trace that could fill a store, since other writes would fail.
func checkRoom(ctx context.Context, c *client.Client, prefix string, trace Trace, blockSize int64) (room int64, _ error) {
	m, err := c.Stored().Map(ctx)
	if err != nil {
		return 0, err
	}
	room = m.RoomFor(prefix)
	if _, distinct := trace.Blocks(); !m.Policies.Of(prefix).Cache && int64(distinct) > room/2/blockSize {
		return 0, fmt.Errorf("the trace has %s of blocks, and %s is not a cache; run `rdram policy set %s --mode cache --replicas 1`",
			humanize.IBytes(uint64(int64(distinct)*blockSize)), Prefix, Prefix)
	}
	return room, nil
}

// Through returns the server that uses a cache. buffer must hold the longest prompt.
func Through(ctx context.Context, cache *kvcache.Cache, buffer []byte, blockSize int) Server {
	expected := make([]byte, blockSize)
	return func(prompt []int64) (int, error) {
		blocks := make([]kvcache.Block, len(prompt))
		for i, id := range prompt {
			blocks[i] = kvcache.Block{Hash: hashOf(id), Parts: [][]byte{buffer[i*blockSize:][:blockSize]}, Memory: kvstore.MemoryHost}
			// The last request may have left the right bytes there, which must not pass for a load.
			fill(blocks[i].Parts[0][:MinBlockSize], ^id)
		}
		hits, err := cache.Load(ctx, nil, blocks)
		if err != nil {
			return 0, err
		}
		for i, id := range prompt[:hits] {
			fill(expected, id)
			if !bytes.Equal(blocks[i].Parts[0], expected) {
				return 0, fmt.Errorf("block %d came back with wrong bytes", id)
			}
		}
		for i := hits; i < len(prompt); i++ {
			fill(blocks[i].Parts[0], prompt[i])
		}
		_, err = cache.Store(ctx, nil, blocks)
		return hits, err
	}
}

func hashOf(id int64) []byte { return binary.BigEndian.AppendUint64(nil, uint64(id)) }

// fill repeats an ID throughout a block.
func fill(block []byte, id int64) {
	for filled := copy(block, hashOf(id)); filled < len(block); {
		filled += copy(block[filled:], block[:filled])
	}
}

// Resident returns the IDs of the blocks that [Through] has stored and the cluster still has, in memory or on disk.
func Resident(ctx context.Context, c *client.Client, cache *kvcache.Cache) (map[int64]bool, error) {
	resident := map[int64]bool{}
	for entry, err := range request.Entries(ctx, c, kvstore.Query{Prefix: cache.Prefix()}) {
		if err != nil {
			return nil, err
		}
		if hash, err := hex.DecodeString(strings.TrimPrefix(entry.Key, cache.Prefix())); err == nil && len(hash) == 8 {
			resident[int64(binary.BigEndian.Uint64(hash))] = true
		}
	}
	return resident, nil
}
