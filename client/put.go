package client

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Put stores value under key and returns its generation. A value that replaces
// another needs room beside it until the call returns. If the room is taken
// only for a while, by other transfers or by values on their way to the disk, Put waits for it.
func (c *Client) Put(ctx context.Context, key string, value []byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	if stamp := request.AttemptOf(opts); stamp != nil {
		return c.forward(ctx, c.newWrite(opPut, key, value, opts), *stamp)
	}
	return c.writeOne(ctx, c.newWrite(opPut, key, value, opts))
}

// PutParts is [Client.Put] of the value that these buffers make up, in order.
func (c *Client) PutParts(ctx context.Context, key string, parts [][]byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	w := c.newWrite(opPut, key, nil, opts)
	for _, part := range parts {
		w.size += len(part)
	}
	w.parts = parts
	if w.locate(c.dialer, opts); !w.done && w.devices == nil && w.size <= nodeconn.OneSidedInline {
		w.parts, w.Value = nil, bytes.Join(parts, nil)
	}
	return c.writeOne(ctx, w)
}

// Delete removes key's value. A missing key is no error, unless a condition says so.
func (c *Client) Delete(ctx context.Context, key string, opts ...kvstore.WriteOption) error {
	_, err := c.writeOne(ctx, c.newWrite(opDelete, key, nil, opts))
	return err
}

// PutBatch runs any number of puts, many to a round trip and on all nodes at once, and
// sets each one's result. It returns the first of their errors. The batch is not
// atomic, and only writes of the same key are applied in order.
func (c *Client) PutBatch(ctx context.Context, batch []kvstore.Write) error {
	return c.writeBatch(ctx, opPut, batch)
}

// DeleteBatch is [Client.PutBatch] for deletes.
func (c *Client) DeleteBatch(ctx context.Context, batch []kvstore.Write) error {
	return c.writeBatch(ctx, opDelete, batch)
}

func (c *Client) writeOne(ctx context.Context, w write) (kvstore.Generation, error) {
	writes := singleWrites.Get().(*[1]write)
	writes[0] = w
	c.guardArrays(ctx, writes[:])
	began := c.observer.begin()
	_ = c.writeAlone(ctx, writes[:]) // the error is in the result
	c.observer.writes(began, writes[:])
	generation, err := writes[0].generation, writes[0].err
	writes[0] = write{}
	singleWrites.Put(writes)
	return generation, err
}

// singleWrites spares a put its allocation. The garbage collector would take a core from the client or its node.
var singleWrites = sync.Pool{New: func() any { return new([1]write) }}

// writeGroup is recycled, and is empty between batches.
type writeGroup struct {
	writes []write
	keys   map[string]bool
}

var writeGroups = sync.Pool{New: func() any { return &writeGroup{keys: map[string]bool{}} }}

func (c *Client) writeBatch(ctx context.Context, op writeOp, batch []kvstore.Write) (first error) {
	var failure error
	g := writeGroups.Get().(*writeGroup)
	g.writes = slices.Grow(g.writes, min(len(batch), groupSize))
	writes, keys := g.writes, g.keys
	for items := batch; len(items) > 0; items = items[len(writes):] {
		// A group ends before a key that it has, or a repeated try could undo a later write.
		for writes = writes[:0]; len(writes) < min(len(items), groupSize) && !keys[items[len(writes)].Key]; {
			item := &items[len(writes)]
			keys[item.Key], writes = true, append(writes, c.newWrite(op, item.Key, item.Value, item.Options))
		}
		if failure == nil {
			c.guardArrays(ctx, writes)
		}
		began := c.observer.begin()
		failure = endsBatch(c.write(ctx, writes, failure))
		if failure == nil && (len(writes) > 1 || isBusy(writes[0].err)) {
			failure = c.retryFull(ctx, writes)
		}
		c.observer.writes(began, writes)
		for i, w := range writes {
			if items[i].Generation, items[i].Err = w.generation, w.err; first == nil {
				first = w.err
			}
		}
		clear(keys)
		clear(writes)
	}
	writeGroups.Put(g)
	return first
}

// retryFull repeats, one at a time, the writes that found no room. On their replicas they may
// only have been in each other's way. It stops at one that still finds none.
func (c *Client) retryFull(ctx context.Context, writes []write) error {
	for i := range writes {
		if w := &writes[i]; errors.Is(w.err, kvstore.ErrFull) {
			w.done = false
			err := c.writeAlone(ctx, writes[i:i+1])
			if err != nil || errors.Is(w.err, kvstore.ErrFull) {
				return endsBatch(err)
			}
		}
	}
	return nil
}
