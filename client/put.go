package client

import (
	"bytes"
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// Put stores value under key and returns its generation. A value that replaces
// another needs room beside it until the call returns.
func (c *Client) Put(ctx context.Context, key string, value []byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	return c.writeOne(ctx, newWrite(wire.OpPut, key, value, opts))
}

// PutParts is [Client.Put] of the value that these buffers make up, in order.
func (c *Client) PutParts(ctx context.Context, key string, parts [][]byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	w := newWrite(wire.OpPut, key, nil, opts)
	for _, part := range parts {
		w.size += len(part)
	}
	if w.parts = parts; w.size <= oneSidedInline {
		w.parts, w.value = nil, bytes.Join(parts, nil)
	}
	return c.writeOne(ctx, w)
}

// Delete removes key's value. A missing key is no error, unless a condition says so.
func (c *Client) Delete(ctx context.Context, key string, opts ...kvstore.WriteOption) error {
	_, err := c.writeOne(ctx, newWrite(wire.OpDelete, key, nil, opts))
	return err
}

// PutBatch runs any number of puts in order, many to a round trip, and sets each
// one's result. It returns the first of their errors. The batch is not atomic.
func (c *Client) PutBatch(ctx context.Context, batch []kvstore.Write) error {
	return c.writeBatch(ctx, wire.OpPut, batch)
}

// DeleteBatch is [Client.PutBatch] for deletes.
func (c *Client) DeleteBatch(ctx context.Context, batch []kvstore.Write) error {
	return c.writeBatch(ctx, wire.OpDelete, batch)
}

func (c *Client) writeOne(ctx context.Context, w write) (kvstore.Generation, error) {
	writes := [1]write{w}
	_ = c.write(ctx, writes[:], nil) // the error is in the result
	return writes[0].generation, writes[0].err
}

func (c *Client) writeBatch(ctx context.Context, op wire.Op, batch []kvstore.Write) (first error) {
	var failure error
	writes := make([]write, 0, min(len(batch), groupSize))
	for items := range slices.Chunk(batch, groupSize) {
		writes = writes[:0]
		for _, item := range items {
			writes = append(writes, newWrite(op, item.Key, item.Value, item.Options))
		}
		failure = c.write(ctx, writes, failure)
		for i, w := range writes {
			if items[i].Generation, items[i].Err = w.generation, w.err; first == nil {
				first = w.err
			}
		}
	}
	return first
}
