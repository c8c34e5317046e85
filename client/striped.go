package client

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// This file decides which values are striped, and hands their gets and puts to package compound. A get first runs as any
// other, and learns from the meta that it has found a manifest. So a value that is not striped pays for one comparison.

const (
	// By default a value is striped above maxWhole bytes, or half a node's memory if that is less.
	maxWhole = 64 << 20
	// No node is so small that a value of up to neverStriped bytes is striped by default.
	neverStriped = 128 << 10
	// A piece has between minPiece and maxPiece bytes, and at most 1/piecesPerNode of a node's room.
	minPiece, maxPiece = 4 << 10, 4 << 20
	piecesPerNode      = 16
)

// stripeSizes says how a key's values are striped.
type stripeSizes struct {
	// A value is striped if it is longer than threshold, or than streamThreshold if its length was not known at its start.
	threshold, streamThreshold int64
	piece                      int64
}

// stripeSizesOf returns the sizes for a key. They depend on the memory of its primary, which the map does not have.
func (c *Client) stripeSizesOf(ctx context.Context, key string) (sizes stripeSizes, _ error) {
	var memory int64
	err := c.router.withSession(ctx, key, func(s *nodeconn.Session) error {
		memory = int64(s.Control.Info.GetLayout().GetSize())
		return nil
	})
	if err != nil {
		return sizes, err
	}
	members, room := c.router.current.Load().m.Members, memory
	for _, member := range members {
		room = min(room, int64(member.Capacity))
	}
	sizes.piece = min(max(room/piecesPerNode/minPiece*minPiece, minPiece), maxPiece)
	switch {
	case c.stripeAbove > 0:
		sizes.threshold, sizes.streamThreshold = c.stripeAbove, c.stripeAbove
		sizes.piece = min(sizes.piece, max(c.stripeAbove/4, minPiece))
	case len(members) > 1:
		// A stream starts on one node, and is copied from there once it turns out to be long. So it changes over sooner.
		sizes.threshold = min(memory/2, maxWhole)
		sizes.streamThreshold = sizes.threshold / 4
	case members[0].Durable:
		// Pieces make a single node no faster. They only let it take a value that needs its disk.
		sizes.threshold, sizes.streamThreshold = memory/2, memory/2
	default:
		sizes.threshold, sizes.streamThreshold = math.MaxInt64, math.MaxInt64
	}
	return sizes, nil
}

// mayStripe is a cheap first test. It is false for nearly all puts.
func (c *Client) mayStripe(size int64, options *request.WriteOptions) bool {
	return size > c.neverStriped && !options.Whole
}

// stripes reports whether a value of a known size is to be striped.
func (c *Client) stripes(ctx context.Context, key string, size int64, options *request.WriteOptions) (bool, error) {
	if !c.mayStripe(size, options) {
		return false, nil
	}
	sizes, err := c.stripeSizesOf(ctx, key)
	return err == nil && size > sizes.threshold, err
}

// setStripedAside keeps the put protocol from the writes that are to be striped. They count as done until
// [Client.finishCompound]. It returns an error that should end a batch.
func (c *Client) setStripedAside(ctx context.Context, writes []write) (failure error) {
	for i := range writes {
		w := &writes[i]
		if w.done || !c.mayStripe(int64(w.size), &w.Options) {
			continue
		}
		err := failure
		if err == nil {
			w.striped, err = c.stripes(ctx, w.Key, int64(w.size), &w.Options)
		}
		if w.striped || err != nil {
			w.finish(err)
		}
		failure = endsBatch(err)
	}
	return failure
}

// sweepsAtOnce bounds the sweeps of one batch that run together.
const sweepsAtOnce = 8

// finishCompound follows the put protocol. It stores the striped values, one after another, and frees the pieces of the
// values that the other writes have replaced. failure is the error that has ended the batch, if any.
func (c *Client) finishCompound(ctx context.Context, writes []write, failure error) {
	var ended []string
	for i := range writes {
		switch w := &writes[i]; {
		case w.striped && failure != nil:
			w.err = failure
		case w.striped:
			w.generation, w.err = c.putStriped(ctx, w)
		case w.endedCompound:
			ended = append(ended, w.Key)
		}
	}
	if len(ended) > 0 {
		_ = parallel.Limited(ctx, sweepsAtOnce, slices.Values(ended), func(key string) error {
			compound.CleanUp(c.Stored(), key)
			return nil
		})
	}
}

func (c *Client) putStriped(ctx context.Context, w *write) (kvstore.Generation, error) {
	p, err := compound.BeginPut(ctx, c.Stored(), w.Key, w.Options, int64(w.size))
	if err != nil {
		return kvstore.Generation{}, err
	}
	defer p.Abort()
	value := []compound.Value{{Parts: w.parts, Memory: w.memory}}
	if w.parts == nil {
		value[0].Parts = [][]byte{w.Value}
	}
	if err := p.WriteValues(ctx, value); err != nil {
		return kvstore.Generation{}, err
	}
	return p.Commit(ctx, value[0].Layout)
}

var errStripedView = fmt.Errorf("%w: the value is striped across the nodes, so it cannot be viewed; get it, "+
	"or store it whole with kvstore.Whole, whole=True, RDRAM_WHOLE or --whole", errors.ErrUnsupported)

// finishCompoundRead follows a read that has found a compound value, and so has read its manifest or its head. It gives the
// read the result that the user has asked for.
func (c *Client) finishCompoundRead(ctx context.Context, r *read) {
	hidden.Describe(&r.info)
	info := r.info
	r.oneSided = r.oneSided && r.into == intoNothing
	switch {
	case errors.Is(r.err, kvstore.ErrConflict), r.into == intoNothing && (r.options.Hold == 0 || info.Versioned):
		r.resolve(info)
		return
	case info.Versioned || r.forView:
		r.fail(refuseView(info))
		return
	}
	err := compound.ReadStriped(ctx, c.Stored(), r.key, r.memory, r.options.Hold, func(found *compound.Found) (parts []kvstore.Part) {
		r.resolve(found.Info)
		if !found.Info.Striped {
			r.fill(found.Whole, 0)
			return nil
		}
		for _, span := range r.spans {
			parts = append(parts, kvstore.Part{Offset: int64(span.Offset), Buf: span.Buf})
		}
		return parts
	})
	if err != nil {
		r.fail(err)
	}
}
