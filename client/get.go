package client

import (
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/kvstore"
)

// Get returns key's value, or a range of it, in a new slice. With
// [kvstore.ErrConflict] and [kvstore.ErrOutOfRange], the Info is that of the
// value that was found.
func (c *Client) Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	r := c.readOne(ctx, readRequest{key: key, plan: plan.ForRead(opts...), into: intoNew})
	return r.value, r.info, r.err
}

// GetInto is [Client.Get] into dst, and returns how many bytes it read. If dst is
// too short, it returns io.ErrShortBuffer and the Info. Past n, and after an
// error, dst's contents are unspecified.
func (c *Client) GetInto(ctx context.Context, key string, dst []byte, opts ...kvstore.ReadOption) (n int, info kvstore.Info, err error) {
	r := c.readOne(ctx, readRequest{key: key, plan: plan.ForRead(opts...), into: intoDst, dst: dst})
	return len(r.value), r.info, r.err
}

// GetParts fills many buffers, each from its own offset, from one generation of
// key's value. Of the options, conditions and [kvstore.Clamp] apply.
func (c *Client) GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	r := c.readOne(ctx, readRequest{key: key, plan: plan.ForRead(opts...), into: intoParts, parts: parts})
	return r.info, r.err
}

// Stat is [Client.Get] without the bytes.
func (c *Client) Stat(ctx context.Context, key string, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	r := c.readOne(ctx, readRequest{key: key, plan: plan.ForRead(opts...), into: intoNothing})
	return r.info, r.err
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
const groupSize = 512

func (c *Client) readOne(ctx context.Context, request readRequest) readResult {
	g := newReadGroup(1)
	defer g.recycle()
	g.reads[0].start(request)
	_ = c.read(ctx, g) // the error is in the result
	return g.reads[0].readResult
}

func (c *Client) readBatch(ctx context.Context, batch []kvstore.Read, into func(*kvstore.Read) destination) (first error) {
	// Once a node is out of reach, the remaining groups fail without waiting for it again.
	var failure error
	for items := range slices.Chunk(batch, groupSize) {
		g := newReadGroup(len(items))
		for i := range items {
			item := &items[i]
			g.reads[i].start(readRequest{key: item.Key, plan: plan.ForRead(item.Options...), into: into(item), dst: item.Dst})
		}
		if failure == nil {
			failure = endsBatch(c.read(ctx, g))
		} else {
			g.fail(failure)
		}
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
