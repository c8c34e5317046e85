package main

// #include "rdram.h"
// #include "private.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/kvstore"
)

// This file implements the block caches of private.h. It does not check pointers, which come only from the Python package.

func viewOf(b C.rdram_bytes) []byte { return unsafe.Slice((*byte)(b.data), b.size) }

//export goOpenCache
func goOpenCache(message *C.char, handle C.rdram_handle, args *C.rdram_private_cache) C.rdram_status {
	return withHandle(message, handle, "client", func(c *client.Client) error {
		options := kvcache.Options{Near: args.near != 0, Timeout: durationOf(args.timeout_ms)}
		options.Model, options.DType, options.Layout = string(viewOf(args.model)), string(viewOf(args.dtype)), string(viewOf(args.layout))
		options.BlockSize, options.Rank = int(args.block_size), int(args.rank)
		cache, err := kvcache.New(c, string(viewOf(args.prefix)), options)
		if err == nil {
			args.cache = newHandle(cache, cache.Close)
		}
		return err
	})
}

//export goCacheCall
func goCacheCall(message *C.char, handle C.rdram_handle, call *C.rdram_private_blocks) C.rdram_status {
	return withHandle(message, handle, "cache", func(cache *kvcache.Cache) (err error) {
		hashes := make([][]byte, call.hash_count)
		for i, hash := range unsafe.Slice(call.hashes, call.hash_count) {
			hashes[i] = viewOf(hash)
		}
		after, blocks := splitBlocks(call, hashes)
		var count int
		switch ctx := context.Background(); call.operation {
		case C.RDRAM_PRIVATE_LOAD:
			count, err = cache.Load(ctx, after, blocks)
		case C.RDRAM_PRIVATE_STORE:
			count, err = cache.Store(ctx, after, blocks)
		case C.RDRAM_PRIVATE_CONTAINS:
			var present []bool
			present, err = cache.Contains(ctx, hashes)
			copy(unsafe.Slice((*bool)(unsafe.Pointer(call.present)), len(hashes)), present)
		default:
			count, err = cache.Match(ctx, hashes)
		}
		call.count = C.int64_t(count)
		return err
	})
}

// splitBlocks returns the hashes of a call that have no buffers, and the blocks that follow them.
func splitBlocks(call *C.rdram_private_blocks, hashes [][]byte) (after [][]byte, blocks []kvcache.Block) {
	after = hashes[:call.hash_count-call.block_count]
	parts := make([][]byte, call.part_count)
	for i, part := range unsafe.Slice(call.parts, call.part_count) {
		parts[i] = viewOf(part)
	}
	blocks = make([]kvcache.Block, call.block_count)
	for i, b := range unsafe.Slice(call.blocks, call.block_count) {
		blocks[i] = kvcache.Block{Hash: hashes[len(after)+i], Parts: parts[:b.part_count:b.part_count], Memory: kvstore.MemoryType(b.memory)}
		parts = parts[b.part_count:]
	}
	return after, blocks
}
