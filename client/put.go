package client

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Put stores value under key and returns its generation. A value that replaces
// another needs memory beside it until the call returns. If that memory is taken
// only for a while, by other transfers or by values on their way to the disk, Put waits for it.
//
// A long value is striped across the nodes, unless it has the option [kvstore.Whole]. It is still one key, with one generation.
func (c *Client) Put(ctx context.Context, key string, value []byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	// Only a node names an attempt, when it forwards a client's value to the key's new primary.
	if id := request.AttemptOf(opts); id != nil {
		return c.writes.forward(ctx, newPut(key, request.NewWriteOptions(opts...), value), *id)
	}
	return c.writeOne(ctx, newWrite(c.dialer, opPut, key, value, opts))
}

// PutParts is [Client.Put] of the value that these buffers make up, in order.
func (c *Client) PutParts(ctx context.Context, key string, parts [][]byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	w := newWrite(c.dialer, opPut, key, nil, opts)
	if !w.done {
		w.setParts(c.dialer, parts)
	}
	return c.writeOne(ctx, w)
}

// Delete removes key's value. A missing key is no error, unless a condition says so.
func (c *Client) Delete(ctx context.Context, key string, opts ...kvstore.WriteOption) error {
	_, err := c.writeOne(ctx, newWrite(c.dialer, opDelete, key, nil, opts))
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

// writeOne runs a single put or delete, and tells the observer of it.
func (c *Client) writeOne(ctx context.Context, w write) (kvstore.Generation, error) {
	writes := singleWrites.Get().(*[1]write)
	writes[0] = w
	c.guardArrays(ctx, writes[:])
	began := c.observer.begin()
	// The errors are in the result.
	_ = c.setStripedAside(ctx, writes[:])
	if !writes[0].done {
		_ = c.writes.writeWhileBusy(ctx, writes[:])
	}
	c.finishCompound(ctx, writes[:], nil)
	if c.fallback.takes(writes[0].err) {
		c.fallback.write(ctx, &writes[0])
	}
	c.observer.writes(began, writes[:])
	generation, err := writes[0].generation, writes[0].err
	writes[0] = write{}
	singleWrites.Put(writes)
	return generation, err
}

// singleWrites spares a put its allocation, which matters because the garbage collector would take a core from the
// client or its node.
var singleWrites = sync.Pool{New: func() any { return new([1]write) }}

// batchScratch is the scratch space of a batch: the writes that are under way together, and their keys. It is empty while
// it is in its pool.
type batchScratch struct {
	writes []write
	keys   map[string]bool
}

var batchScratches = sync.Pool{New: func() any { return &batchScratch{keys: map[string]bool{}} }}

// writeBatch runs a batch in groups, one after another. Each group is one call on a lane.
func (c *Client) writeBatch(ctx context.Context, op writeOp, batch []kvstore.Write) (first error) {
	// Once a node is out of reach, the remaining groups fail without waiting for it again.
	var failure error
	g := batchScratches.Get().(*batchScratch)
	g.writes = slices.Grow(g.writes, min(len(batch), groupSize))
	for len(batch) > 0 {
		writes := g.writes
		// A group ends before a key that it already has. Otherwise a second attempt at one write could undo a later one.
		for len(writes) < min(len(batch), groupSize) && !g.keys[batch[len(writes)].Key] {
			item := &batch[len(writes)]
			g.keys[item.Key] = true
			writes = writes[:len(writes)+1]
			w := &writes[len(writes)-1]
			w.init(c.dialer, op, item.Key, item.Value, item.Options)
			if failure != nil && !w.done {
				w.finish(failure)
			}
		}
		c.guardArrays(ctx, writes)
		began := c.observer.begin()
		if failure == nil {
			failure = c.setStripedAside(ctx, writes)
			failure = cmp.Or(c.writes.writeGroup(ctx, writes), failure)
			c.finishCompound(ctx, writes, failure)
		}
		failure = cmp.Or(c.fallback.finishWrites(ctx, writes), failure)
		c.observer.writes(began, writes)
		for i := range writes {
			w := &writes[i]
			batch[i].Generation, batch[i].Err = w.generation, w.err
			first = cmp.Or(first, w.err)
		}
		batch = batch[len(writes):]
		clear(g.keys)
		clear(writes)
	}
	batchScratches.Put(g)
	return first
}

// writeGroup gives one group of a batch its results, and returns an error that should end the batch.
//
// Writes that find no memory may only have been in each other's way on their replicas. So it repeats those one at a
// time, and stops at one that still finds none.
func (p *writeProtocol) writeGroup(ctx context.Context, writes []write) error {
	err := endsBatch(p.write(ctx, writes))
	if err != nil || len(writes) == 1 && !isBusy(writes[0].err) {
		return err
	}
	for i := range writes {
		if w := &writes[i]; errors.Is(w.err, kvstore.ErrFull) {
			w.done = false
			err := p.writeWhileBusy(ctx, writes[i:i+1])
			if err != nil || errors.Is(w.err, kvstore.ErrFull) {
				return endsBatch(err)
			}
		}
	}
	return nil
}
