package main

// #include "rdram.h"
import "C"

import (
	"context"
	"strings"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// The most common call is a single get or put with no options. It has a fast path that skips the general decoding, the
// batch and the lists of options, which together would take longer than a small get itself.

// isPlain reports whether an op may take the fast path. It must be a valid get or put that sets only its key and data,
// and for a get a buffer for the meta, in memory of type RDRAM_MEMORY_AUTO or RDRAM_MEMORY_HOST. Every other op,
// including an invalid one, takes the general path.
func isPlain(raw *C.rdram_op) bool {
	none := C.rdram_generation{}
	isGetOrPut := raw.verb == C.RDRAM_GET || raw.verb == C.RDRAM_PUT && raw.meta_size == 0
	hasNoOptions := raw.flags == 0 && raw.offset == 0 && raw.length == 0 && raw.ttl_ms == 0 && raw.hold_ms == 0 &&
		raw.if_match == none && raw.if_none_match == none && raw.memory <= C.RDRAM_MEMORY_HOST
	hasNothingElse := raw.parts == nil && raw.part_count == 0 && raw.query == nil && raw.handle == 0 && raw.reserved == [3]C.uint64_t{}
	hasBuffers := raw.key.data != nil && raw.key.size <= kvstore.MaxKeySize && raw.data != nil && raw.size <= maxBytes &&
		(raw.meta != nil || raw.meta_size == 0) && raw.meta_size <= maxBytes
	return isGetOrPut && hasNoOptions && hasNothingElse && hasBuffers
}

// The options of a plain op, indexed by its memory type.
var (
	plainReads = [...][]kvstore.ReadOption{C.RDRAM_MEMORY_HOST: {kvstore.DstMemory(kvstore.MemoryHost)}}
	plainPuts  = [...][]kvstore.WriteOption{C.RDRAM_MEMORY_HOST: {kvstore.SrcMemory(kvstore.MemoryHost)}}
)

// runPlain runs an op for which isPlain is true, and sets its result.
func runPlain(ctx context.Context, c *client.Client, raw *C.rdram_op) (err error) {
	// This status remains if a panic cuts the call short.
	raw.result = C.rdram_result{status: C.RDRAM_FAILED}
	o := op{raw: raw, data: unsafe.Slice((*byte)(raw.data), raw.size), meta: unsafe.Slice((*byte)(raw.meta), raw.meta_size)}
	// A get does not keep its key, so it can use the caller's bytes and allocate nothing. A put needs a copy.
	key := unsafe.String((*byte)(raw.key.data), raw.key.size)
	if raw.verb == C.RDRAM_GET {
		var n int
		var info kvstore.Info
		n, info, err = c.GetInto(ctx, key, o.data, plainReads[raw.memory]...)
		o.setRead(int64(n), info)
	} else {
		err = o.setWritten(c.Put(ctx, strings.Clone(key), o.data, plainPuts[raw.memory]...))
	}
	raw.result.status = statusOf(err)
	return err
}
