package main

// #include <stdlib.h>
// #include "rdram.h"
import "C"

import (
	"cmp"
	"context"
	"math"
	"unsafe"

	"github.com/remotedram/remotedram/kvstore"
)

// query checks and copies the op's rdram_query.
func (o *op) query() (q kvstore.Query, err error) {
	raw := o.raw.query
	if raw == nil {
		return q, invalid("verb %d needs a query", o.raw.verb)
	}
	text := func(b C.rdram_bytes) string {
		s, textErr := textOf(b)
		err = cmp.Or(err, textErr)
		return s
	}
	q = kvstore.Query{Prefix: text(raw.prefix), Start: text(raw.start), End: text(raw.end), Delimiter: text(raw.delimiter), Limit: int(min(raw.limit, math.MaxInt32))}
	return q, err
}

// deleteRange implements RDRAM_DELETE_RANGE, which takes its bounds from the same kind of query as a listing.
func deleteRange(ctx context.Context, c keys, o *op) error {
	q, err := o.query()
	if err != nil {
		return err
	}
	// Ignoring a prefix would delete far more than the caller meant.
	if q != (kvstore.Query{Start: q.Start, End: q.End}) {
		return invalid("a range delete takes only a start and an end")
	}
	return c.DeleteRange(ctx, q.Start, q.End)
}

// list implements RDRAM_LIST. It returns one page in C's memory, with a handle whose only use is to free that page.
func list(ctx context.Context, c keys, o *op) error {
	q, err := o.query()
	if err != nil {
		return err
	}
	page, err := c.List(ctx, q)
	if err == nil {
		o.setPage(page)
	}
	return err
}

// setPage gives the caller a copy of a page.
func (o *op) setPage(page kvstore.Page) {
	block := copyPage(page)
	o.raw.result.data = block
	o.setHandle(nil, func() { C.free(block) })
}

// copyPage copies a page into one block from malloc, which the caller must free. The block has an rdram_page, then its
// entries, and then the bytes that they point to.
func copyPage(page kvstore.Page) unsafe.Pointer {
	used := C.sizeof_rdram_page + len(page.Entries)*C.sizeof_rdram_entry
	size := used + len(page.Next)
	for _, e := range page.Entries {
		size += len(e.Key) + len(e.Info.Meta)
	}
	// One spare byte keeps the pointer of an empty string at the end within the block.
	block := C.malloc(C.size_t(size + 1))
	bytes := unsafe.Slice((*byte)(block), size+1)
	// Go's write barrier inspects the pointer that a store overwrites, so the block must not contain garbage.
	clear(bytes)
	appendText := func(text string) C.rdram_bytes {
		start := used
		used += copy(bytes[start:], text)
		return C.rdram_bytes{data: unsafe.Pointer(&bytes[start]), size: C.size_t(len(text))}
	}
	head := (*C.rdram_page)(block)
	head.count, head.next = C.size_t(len(page.Entries)), appendText(page.Next)
	if head.count > 0 {
		head.entries = (*C.rdram_entry)(unsafe.Add(block, C.sizeof_rdram_page))
	}
	entries := unsafe.Slice(head.entries, head.count)
	for i, e := range page.Entries {
		entries[i] = C.rdram_entry{key: appendText(e.Key), meta: appendText(string(e.Info.Meta)), value_size: C.uint64_t(e.Info.Size), generation: cGeneration(e.Info.Generation)}
		entries[i].expires_ms, entries[i].pinned = expiryAndPin(e.Info)
		if e.IsPrefix {
			entries[i].is_prefix = 1
		}
	}
	return block
}
