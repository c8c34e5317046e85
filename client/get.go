package client

import (
	"cmp"
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Get returns key's value, or a range of it, in a new slice. With
// [kvstore.ErrConflict] and [kvstore.ErrOutOfRange], the Info is that of the
// value that was found.
func (c *Client) Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	return c.readOne(ctx, &readRequest{key: key, options: request.NewReadOptions(opts...), into: intoNew})
}

// GetInto is [Client.Get] into dst, and returns how many bytes it read. If dst is
// too short, it returns io.ErrShortBuffer and the Info. Past n, and after an
// error, dst's contents are unspecified.
func (c *Client) GetInto(ctx context.Context, key string, dst []byte, opts ...kvstore.ReadOption) (n int, info kvstore.Info, err error) {
	req := &readRequest{key: key, options: request.NewReadOptions(opts...), into: intoDst, dst: dst, memory: request.DstMemory(opts)}
	value, info, err := c.readOne(ctx, req)
	return len(value), info, err
}

// Stat is [Client.Get] without the bytes.
func (c *Client) Stat(ctx context.Context, key string, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	_, info, err := c.readOne(ctx, &readRequest{key: key, options: request.NewReadOptions(opts...), into: intoNothing})
	return info, err
}

// GetBatch runs any number of gets, many to a round trip and on all nodes at once, and sets each one's
// result. It returns the first of their errors. The batch is no snapshot.
func (c *Client) GetBatch(ctx context.Context, batch []kvstore.Read) error {
	return c.readBatch(ctx, batch, intoDst)
}

// StatBatch is [Client.GetBatch] without the bytes.
func (c *Client) StatBatch(ctx context.Context, batch []kvstore.Read) error {
	return c.readBatch(ctx, batch, intoNothing)
}

// groupSize is how many keys of a batch are under way at once. A node remembers no more results for one call.
const groupSize = request.MaxWritesPerCall

// readOne runs a single read, and tells the observer of it.
func (c *Client) readOne(ctx context.Context, req *readRequest) ([]byte, kvstore.Info, error) {
	g := newReadGroup(1)
	defer g.recycle()
	r := &g.reads[0]
	r.readRequest = *req
	r.start(c.dialer)
	began := c.observer.begin()
	_ = g.run(ctx, &c.router) // the error is in the result
	if hidden.HasTrailer(r.info.Meta) {
		c.finishCompoundRead(ctx, r)
	}
	if c.fallback.takes(r.err) {
		c.fallback.read(ctx, r)
	}
	c.observer.reads(began, g.reads)
	return r.value, r.info, r.err
}

// readBatch runs a batch in groups, one after another. With intoDst, an item that has no Dst gets a new slice.
func (c *Client) readBatch(ctx context.Context, batch []kvstore.Read, into destination) (first error) {
	// Once a node is out of reach, the remaining groups fail without waiting for it again.
	var failure error
	for items := range slices.Chunk(batch, groupSize) {
		g, began := newReadGroup(len(items)), c.observer.begin()
		for i := range items {
			item := &items[i]
			req := &g.reads[i].readRequest
			req.key, req.into, req.dst = item.Key, into, item.Dst
			if len(item.Options) > 0 {
				req.options, req.memory = request.NewReadOptions(item.Options...), request.DstMemory(item.Options)
			}
			if into == intoDst && item.Dst == nil {
				req.into = intoNew
			}
			g.reads[i].start(c.dialer)
		}
		if failure == nil {
			failure = endsBatch(g.run(ctx, &c.router))
		} else {
			g.fail(failure)
		}
		for i := range g.reads {
			if r := &g.reads[i]; hidden.HasTrailer(r.info.Meta) {
				c.finishCompoundRead(ctx, r)
			}
		}
		failure = cmp.Or(c.fallback.finishReads(ctx, g.reads), failure)
		c.observer.reads(began, g.reads)
		for i := range items {
			r := &g.reads[i]
			items[i].Value, items[i].Info, items[i].Err = r.value, r.info, r.err
			if first == nil {
				first = r.err
			}
		}
		g.recycle()
	}
	return first
}
