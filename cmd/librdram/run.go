package main

// #include "rdram.h"
import "C"

import (
	"cmp"
	"context"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// verb describes one verb of rdram.h: what its ops may set, and how they run.
type verb struct {
	// flags has the flags that the verb accepts, and fields the uses constants of the fields that it accepts.
	flags  C.uint32_t
	fields uint
	// batch, if not nil, runs consecutive ops of the verb in one call of the client, and sets the error of each.
	batch func(context.Context, *client.Client, []op)
	// single runs an op that has parts, or whose verb has no batch function.
	single func(context.Context, *client.Client, *op) error
}

// verbs describes every verb of rdram.h, by its number.
var verbs = map[C.uint32_t]verb{
	C.RDRAM_GET:          {fields: usesValue | usesData | usesParts, flags: readFlags, batch: readBatch((*client.Client).GetBatch), single: getParts},
	C.RDRAM_STAT:         {fields: usesValue, flags: readFlags, batch: readBatch((*client.Client).StatBatch)},
	C.RDRAM_PUT:          {fields: usesValue | usesData | usesParts, flags: writeFlags, batch: writeBatch((*client.Client).PutBatch), single: putParts},
	C.RDRAM_DELETE:       {fields: usesKey, flags: conditionFlags, batch: writeBatch((*client.Client).DeleteBatch)},
	C.RDRAM_DELETE_RANGE: {fields: usesQuery, single: deleteRange},
	C.RDRAM_LIST:         {fields: usesQuery, single: list},
	C.RDRAM_VIEW:         {fields: usesValue, flags: readFlags, single: view},
	C.RDRAM_OPEN_READER:  {fields: usesValue, flags: readFlags, single: openReader},
	C.RDRAM_READ:         {fields: usesHandle | usesData | usesOffset, single: onHandle("reader or writer", readStream.read)},
	C.RDRAM_OPEN_WRITER:  {fields: usesValue, flags: writeFlags, single: openWriter},
	C.RDRAM_APPEND:       {fields: usesHandle | usesData, single: onHandle("writer", (*writer).append)},
	C.RDRAM_RESERVE:      {fields: usesValue | usesLength, flags: writeFlags, single: reserve},
	C.RDRAM_FILL:         {fields: usesHandle | usesData | usesOffset, single: onHandle("reservation", (*reservation).fill)},
	C.RDRAM_MAP:          {fields: usesHandle, single: onHandle("reservation", (*reservation).mapBytes)},
	C.RDRAM_COMMIT:       {fields: usesHandle, single: onHandle("writer or reservation", committer.commit)},
	C.RDRAM_FLUSH:        {single: func(ctx context.Context, c *client.Client, _ *op) error { return c.Flush(ctx) }},
	C.RDRAM_WAIT:         {fields: usesValue, flags: C.RDRAM_IF_NONE_MATCH, single: wait},
}

// withTimeout applies a timeout from C. A negative timeout, or one too large for a Duration, never ends.
func withTimeout(ctx context.Context, milliseconds C.int64_t) (context.Context, context.CancelFunc) {
	if d := durationOf(milliseconds); d >= 0 && d != kvstore.Forever {
		return context.WithTimeout(ctx, d)
	}
	return ctx, func() {}
}

// run implements rdram_run on the client that handle names. It sets every op's result, and returns the first error. An
// op that fails does not stop the ops after it.
func run(ctx context.Context, handle C.rdram_handle, raw []C.rdram_op, timeout C.int64_t) (first error) {
	ctx, cancel := withTimeout(ctx, timeout)
	defer cancel()
	c, clientErr := lookUp[*client.Client](handle, "client")
	if clientErr == nil && len(raw) == 1 && isPlain(&raw[0]) {
		return runPlain(ctx, c, &raw[0])
	}
	ops := make([]op, len(raw))
	for i := range ops {
		// This status remains if a panic cuts the call short, so set it on every op before decoding any.
		raw[i].result = C.rdram_result{status: C.RDRAM_FAILED}
	}
	for i := range ops {
		ops[i].raw = &raw[i]
		ops[i].err = cmp.Or(clientErr, ops[i].decode())
	}
	for len(ops) > 0 {
		n := runNext(ctx, c, ops)
		for _, o := range ops[:n] {
			o.raw.result.status = statusOf(o.err)
			first = cmp.Or(first, o.err)
		}
		ops = ops[n:]
	}
	// With no ops at all, a bad client handle has not been reported yet.
	return cmp.Or(first, clientErr)
}

// runNext runs the first op, along with the following ops that can share its batch, and returns how many it ran. An op
// that failed to decode counts as run.
func runNext(ctx context.Context, c *client.Client, ops []op) (n int) {
	kind := ops[0].raw.verb
	v := verbs[kind]
	for v.batch != nil && n < len(ops) && ops[n].raw.verb == kind && ops[n].raw.parts == nil && ops[n].err == nil {
		n++
	}
	if n > 0 {
		v.batch(ctx, c, ops[:n])
	} else if ops[0].err == nil {
		ops[0].err = v.single(ctx, c, &ops[0])
	}
	// A failed op on a writer or a reservation must keep a later commit from succeeding: see [committer]. Only the first
	// op matters, because ops that take a handle are never batched.
	if handle := ops[0].raw.handle; handle != 0 && ops[0].err != nil {
		if value, err := lookUp[committer](handle, "value"); err == nil {
			value.markFailed()
		}
	}
	return max(n, 1)
}

// readBatch makes a verb's batch function from a batch method of the client that reads. The client reads straight into the
// caller's buffers.
func readBatch(call func(*client.Client, context.Context, []kvstore.Read) error) func(context.Context, *client.Client, []op) {
	return func(ctx context.Context, c *client.Client, ops []op) {
		batch := make([]kvstore.Read, len(ops))
		for i := range ops {
			batch[i] = kvstore.Read{Key: ops[i].key, Options: ops[i].readOptions(), Dst: ops[i].data}
		}
		_ = call(c, ctx, batch) // each op has its own error
		for i := range ops {
			ops[i].setRead(int64(len(batch[i].Value)), batch[i].Info)
			ops[i].err = batch[i].Err
		}
	}
}

// writeBatch is readBatch for puts and deletes.
func writeBatch(call func(*client.Client, context.Context, []kvstore.Write) error) func(context.Context, *client.Client, []op) {
	return func(ctx context.Context, c *client.Client, ops []op) {
		batch := make([]kvstore.Write, len(ops))
		for i := range ops {
			batch[i] = kvstore.Write{Key: ops[i].key, Options: ops[i].writeOptions(), Value: ops[i].data}
		}
		_ = call(c, ctx, batch) // each op has its own error
		for i := range ops {
			ops[i].err = ops[i].setWritten(batch[i].Generation, batch[i].Err)
		}
	}
}

// wait implements RDRAM_WAIT. Without RDRAM_IF_NONE_MATCH the generation is zero, so it waits until the key exists.
func wait(ctx context.Context, c *client.Client, o *op) error {
	info, err := c.Wait(ctx, o.key, generationOf(o.raw.if_none_match))
	o.setRead(0, info)
	return err
}

// getParts implements RDRAM_GET with parts. Each part gets its own count, and the op's result gets their sum.
func getParts(ctx context.Context, c *client.Client, o *op) error {
	info, err := c.GetParts(ctx, o.key, o.parts, o.readOptions()...)
	var total int64
	raw := unsafe.Slice(o.raw.parts, len(o.parts))
	for i, part := range o.parts {
		raw[i].count = C.size_t(part.N)
		total += int64(part.N)
	}
	o.setRead(total, info)
	return err
}

// putParts implements RDRAM_PUT with parts. The value is their buffers in order, and their offsets are ignored.
func putParts(ctx context.Context, c *client.Client, o *op) error {
	buffers := make([][]byte, len(o.parts))
	for i, part := range o.parts {
		buffers[i] = part.Buf
	}
	return o.setWritten(c.PutParts(ctx, o.key, buffers, o.writeOptions()...))
}
