package client

import (
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Get returns key's value, or a range of it, in a new slice. With
// [kvstore.ErrConflict] and [kvstore.ErrOutOfRange], the Info is that of the
// value that was found.
func (c *Client) Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	return c.readOne(ctx, &readRequest{key: key, plan: request.NewReadOptions(opts...), into: intoNew})
}

// GetInto is [Client.Get] into dst, and returns how many bytes it read. If dst is
// too short, it returns io.ErrShortBuffer and the Info. Past n, and after an
// error, dst's contents are unspecified.
func (c *Client) GetInto(ctx context.Context, key string, dst []byte, opts ...kvstore.ReadOption) (n int, info kvstore.Info, err error) {
	value, info, err := c.readOne(ctx, &readRequest{key: key, plan: request.NewReadOptions(opts...), into: intoDst, dst: dst, memory: request.DstMemory(opts)})
	return len(value), info, err
}

// GetParts fills many buffers, each from its own offset, from one generation of
// key's value. Of the options, conditions and [kvstore.Clamp] apply.
func (c *Client) GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	req := readRequest{key: key, plan: request.NewReadOptions(opts...), into: intoParts, parts: parts, memory: request.DstMemory(opts)}
	req.plan.MemoryOnly = len(parts) > 1 && isScattered(parts)
	_, info, err := c.readOne(ctx, &req)
	if errors.Is(err, request.ErrNotInMemory) {
		if info, done := c.readApart(ctx, key, parts, opts); done {
			return info, nil
		}
		req.plan.MemoryOnly = false
		_, info, err = c.readOne(ctx, &req)
	}
	return info, err
}

// Stat is [Client.Get] without the bytes.
func (c *Client) Stat(ctx context.Context, key string, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	_, info, err := c.readOne(ctx, &readRequest{key: key, plan: request.NewReadOptions(opts...), into: intoNothing})
	return info, err
}

// GetBatch runs any number of gets, many to a round trip and on all nodes at once, and sets each one's
// result. It returns the first of their errors. The batch is no snapshot.
func (c *Client) GetBatch(ctx context.Context, batch []kvstore.Read) error {
	return c.readBatch(ctx, batch, func(r *kvstore.Read) destination {
		if r.Dst == nil {
			return intoNew
		}
		return intoDst
	})
}

// StatBatch is [Client.GetBatch] without the bytes.
func (c *Client) StatBatch(ctx context.Context, batch []kvstore.Read) error {
	return c.readBatch(ctx, batch, func(*kvstore.Read) destination { return intoNothing })
}

// groupSize is how many keys of a batch are under way at once.
const groupSize = 1024

func (c *Client) readOne(ctx context.Context, req *readRequest) ([]byte, kvstore.Info, error) {
	g := newReadGroup(1)
	defer g.recycle()
	r := &g.reads[0]
	r.start(c.dialer, req)
	began := c.observer.begin()
	_ = c.read(ctx, g) // the error is in the result
	c.observer.reads(began, g.reads)
	return r.value, r.info, r.err
}

func (c *Client) readBatch(ctx context.Context, batch []kvstore.Read, into func(*kvstore.Read) destination) (first error) {
	// Once a node is out of reach, the remaining groups fail without waiting for it again.
	var failure error
	for items := range slices.Chunk(batch, groupSize) {
		g, began := newReadGroup(len(items)), c.observer.begin()
		for i := range items {
			item := &items[i]
			g.reads[i].start(c.dialer, &readRequest{
				key: item.Key, plan: request.NewReadOptions(item.Options...), into: into(item), dst: item.Dst, memory: request.DstMemory(item.Options),
			})
		}
		if failure == nil {
			failure = endsBatch(c.read(ctx, g))
		} else {
			g.fail(failure)
		}
		c.observer.reads(began, g.reads)
		for i := range items {
			r := &g.reads[i]
			if items[i].Value, items[i].Info, items[i].Err = r.value, r.info, r.err; first == nil {
				first = r.err
			}
		}
		g.recycle()
	}
	return first
}
