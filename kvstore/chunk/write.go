package chunk

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// Write stores src, which must be exactly as large, in a box of the array. After
// an error some of the box's chunks may be written. Sharded arrays are read-only.
func Write[T Element](ctx context.Context, a *Array, box Box, src []T) error {
	if a.shards != nil {
		return unsupported("writing with codec", shardingCodec)
	}
	w, err := windowOf(a, box, src)
	if err != nil {
		return err
	}
	return a.eachKey(ctx, w, a.writeChunk)
}

func (a *Array) writeChunk(ctx context.Context, key string, o overlap) error {
	switch {
	case a.chunks.raw() && o.direct() && slices.Equal(o.Shape, o.chunk.Shape):
		var parts [][]byte
		for _, run := range o.runs() {
			parts = append(parts, run)
		}
		_, err := a.store.PutParts(ctx, key, parts)
		return err
	case slices.Equal(o.Shape, o.chunk.Shape):
		return a.overlay(ctx, key, o, make([]byte, a.chunks.size))
	default:
		// This includes an edge chunk, since the array may have grown into the rest of it.
		return a.update(ctx, key, o)
	}
}

func (a *Array) blank() []byte {
	decoded := make([]byte, a.chunks.size)
	repeat(decoded, a.fill)
	return decoded
}

// overlay stores decoded, which it overwrites, with the window's part on top.
func (a *Array) overlay(ctx context.Context, key string, o overlap, decoded []byte, conditions ...kvstore.WriteOption) error {
	for offset, run := range o.runs() {
		copy(decoded[offset:], run)
	}
	stored, err := a.chunks.encode(decoded)
	if err == nil {
		_, err = a.store.PutParts(ctx, key, [][]byte{stored}, conditions...)
	}
	return err
}

// maxUpdates bounds how often one chunk's write loses to other writers.
const maxUpdates = 10_000

func (a *Array) update(ctx context.Context, key string, o overlap) error {
	for try := range maxUpdates {
		began := time.Now()
		decoded, generation, err := a.load(ctx, key)
		if errors.Is(err, kvstore.ErrNotFound) {
			err = a.overlay(ctx, key, o, a.blank(), kvstore.IfAbsent())
		} else if err == nil {
			err = a.overlay(ctx, key, o, decoded, kvstore.IfGeneration(generation))
		}
		if !errors.Is(err, kvstore.ErrConflict) {
			return err
		}
		// A pause of a few tries' length lets racing writers take turns.
		select {
		case <-time.After(rand.N(min(time.Since(began)<<min(try, 4), time.Second) + 1)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return fmt.Errorf("other writers came first %d times: %w", maxUpdates, kvstore.ErrConflict)
}
