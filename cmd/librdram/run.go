package main

// #include "rdram.h"
import "C"

import (
	"cmp"
	"context"
	"math"
	"time"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// verb says what an op may have, and how it runs. Neighbours with batch run
// together, unless they are vectored; all other ops run by one.
type verb struct {
	flags  C.uint32_t
	fields uint
	batch  func(context.Context, *client.Client, []op)
	one    func(context.Context, *client.Client, *op) error
}

var verbs = map[C.uint32_t]verb{
	C.RDRAM_GET:          {fields: usesValue | usesData | usesParts, flags: readFlags, batch: reads((*client.Client).GetBatch), one: getParts},
	C.RDRAM_STAT:         {fields: usesValue, flags: readFlags, batch: reads((*client.Client).StatBatch)},
	C.RDRAM_PUT:          {fields: usesValue | usesData | usesParts, flags: writeFlags, batch: writes((*client.Client).PutBatch), one: putParts},
	C.RDRAM_DELETE:       {fields: usesKey, flags: conditionFlags, batch: writes((*client.Client).DeleteBatch)},
	C.RDRAM_DELETE_RANGE: {fields: usesQuery, one: deleteRange},
	C.RDRAM_LIST:         {fields: usesQuery, one: list},
	C.RDRAM_VIEW:         {fields: usesValue, flags: readFlags, one: view},
	C.RDRAM_OPEN_READER:  {fields: usesValue, flags: readFlags, one: openReader},
	C.RDRAM_READ:         {fields: usesHandle | usesData | usesOffset, one: onHandle("reader or writer", readStream.read)},
	C.RDRAM_OPEN_WRITER:  {fields: usesValue, flags: writeFlags, one: openWriter},
	C.RDRAM_APPEND:       {fields: usesHandle | usesData, one: onHandle("writer", (*writer).append)},
	C.RDRAM_RESERVE:      {fields: usesValue | usesLength, flags: writeFlags, one: reserve},
	C.RDRAM_FILL:         {fields: usesHandle | usesData | usesOffset, one: onHandle("reservation", (*reservation).fill)},
	C.RDRAM_MAP:          {fields: usesHandle, one: onHandle("reservation", (*reservation).lend)},
	C.RDRAM_COMMIT:       {fields: usesHandle, one: onHandle("writer or reservation", committer.commit)},
	C.RDRAM_FLUSH:        {one: func(ctx context.Context, c *client.Client, _ *op) error { return c.Flush(ctx) }},
	C.RDRAM_WAIT:         {fields: usesValue, flags: C.RDRAM_IF_NONE_MATCH, one: wait},
}

func withTimeout(ctx context.Context, milliseconds int64) (context.Context, context.CancelFunc) {
	if milliseconds < 0 || milliseconds > math.MaxInt64/int64(time.Millisecond) {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, time.Duration(milliseconds)*time.Millisecond)
}

// run sets every op's result, and returns the first error.
func run(ctx context.Context, handle uint64, raw []C.rdram_op, timeout int64) (first error) {
	ctx, cancel := withTimeout(ctx, timeout)
	defer cancel()
	c, clientErr := lookUp[*client.Client](handle, "client")
	if clientErr == nil && len(raw) == 1 && isPlain(&raw[0]) {
		return runPlain(ctx, c, &raw[0])
	}
	ops := make([]op, len(raw))
	for i := range ops {
		// This stands if a panic cuts the call short.
		raw[i].result = C.rdram_result{status: C.RDRAM_FAILED}
	}
	for i := range ops {
		ops[i].raw = &raw[i]
		ops[i].err = cmp.Or(clientErr, ops[i].decode())
	}
	for len(ops) > 0 {
		n := runSome(ctx, c, ops)
		for _, o := range ops[:n] {
			o.raw.result.status, first = statusOf(o.err), cmp.Or(first, o.err)
		}
		ops = ops[n:]
	}
	return cmp.Or(first, clientErr)
}

// runSome runs the first ops, and returns how many.
func runSome(ctx context.Context, c *client.Client, ops []op) (n int) {
	kind := ops[0].raw.verb
	v := verbs[kind]
	for v.batch != nil && n < len(ops) && ops[n].raw.verb == kind && ops[n].raw.parts == nil && ops[n].err == nil {
		n++
	}
	if n > 0 {
		v.batch(ctx, c, ops[:n])
	} else if ops[0].err == nil {
		ops[0].err = v.one(ctx, c, &ops[0])
	}
	if handle := uint64(ops[0].raw.handle); handle != 0 && ops[0].err != nil {
		if value, err := lookUp[committer](handle, "value"); err == nil {
			value.spoil()
		}
	}
	return max(n, 1)
}

func reads(call func(*client.Client, context.Context, []kvstore.Read) error) func(context.Context, *client.Client, []op) {
	return func(ctx context.Context, c *client.Client, ops []op) {
		batch := make([]kvstore.Read, len(ops))
		for i := range ops {
			batch[i] = kvstore.Read{Key: ops[i].key, Options: ops[i].readOptions(), Dst: ops[i].data}
		}
		_ = call(c, ctx, batch) // each has its own error
		for i := range ops {
			ops[i].setRead(int64(len(batch[i].Value)), batch[i].Info)
			ops[i].err = batch[i].Err
		}
	}
}

func writes(call func(*client.Client, context.Context, []kvstore.Write) error) func(context.Context, *client.Client, []op) {
	return func(ctx context.Context, c *client.Client, ops []op) {
		batch := make([]kvstore.Write, len(ops))
		for i := range ops {
			batch[i] = kvstore.Write{Key: ops[i].key, Options: ops[i].writeOptions(), Value: ops[i].data}
		}
		_ = call(c, ctx, batch) // each has its own error
		for i := range ops {
			ops[i].err = ops[i].setWritten(batch[i].Generation, batch[i].Err)
		}
	}
}

func wait(ctx context.Context, c *client.Client, o *op) error {
	info, err := c.Wait(ctx, o.key, generationOf(o.raw.if_none_match))
	o.setRead(0, info)
	return err
}

func getParts(ctx context.Context, c *client.Client, o *op) error {
	info, err := c.GetParts(ctx, o.key, o.parts, o.readOptions()...)
	var total int64
	raw := unsafe.Slice(o.raw.parts, len(o.parts))
	for i, part := range o.parts {
		raw[i].count, total = C.size_t(part.N), total+int64(part.N)
	}
	o.setRead(total, info)
	return err
}

func putParts(ctx context.Context, c *client.Client, o *op) error {
	buffers := make([][]byte, len(o.parts))
	for i, part := range o.parts {
		buffers[i] = part.Buf
	}
	return o.setWritten(c.PutParts(ctx, o.key, buffers, o.writeOptions()...))
}
