package chunk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/kvstore"
)

// Write stores src in a box of the array. src must have exactly the box's size. After an error, some of the box's
// chunks may have been written. Sharded arrays are read-only.
func Write[T Element](ctx context.Context, a *Array, box Box, src []T) error {
	if a.shards != nil {
		return unsupported("writing with codec", shardingCodec)
	}
	buf, err := newBoxBuffer(a, box, src)
	if err != nil {
		return err
	}
	return a.eachKey(ctx, buf, a.writeChunk)
}

// writeChunk writes the overlap to a key that is one chunk.
func (a *Array) writeChunk(ctx context.Context, key string, o overlap) error {
	if !slices.Equal(o.Shape, o.chunk.Shape) {
		// This includes a chunk at the array's edge, even if the write covers all of it that is in bounds. Another
		// process may have grown the array, and written the rest of the chunk.
		return a.updateChunk(ctx, key, o)
	}
	if !a.chunks.raw() || !o.direct() {
		return a.mergeAndPut(ctx, key, o, make([]byte, a.chunks.size))
	}
	var parts [][]byte
	for _, run := range o.runs() {
		parts = append(parts, run)
	}
	_, err := a.store.PutParts(ctx, key, parts)
	return err
}

// mergeAndPut copies the overlap from the caller's buffer into a decoded chunk, and encodes and stores the result. It
// overwrites decoded.
func (a *Array) mergeAndPut(ctx context.Context, key string, o overlap, decoded []byte, conditions ...kvstore.WriteOption) error {
	for offset, run := range o.runs() {
		copy(decoded[offset:], run)
	}
	stored, err := a.chunks.encode(decoded)
	if err == nil {
		_, err = a.store.PutParts(ctx, key, [][]byte{stored}, conditions...)
	}
	return err
}

const (
	// maxUpdateAttempts bounds how often the write of one chunk may lose to other writers.
	maxUpdateAttempts = 10_000
	// maxUpdatePause bounds the mean pause between two attempts.
	maxUpdatePause = 500 * time.Millisecond
)

// updateChunk writes a part of a chunk. It reads the chunk, merges the overlap into it, and stores it on condition that
// no other writer has done so meanwhile. After a conflict it starts again.
func (a *Array) updateChunk(ctx context.Context, key string, o overlap) error {
	var pauses retry.Backoff
	for attempt := range maxUpdateAttempts {
		began := time.Now()
		decoded, generation, err := a.loadChunk(ctx, key)
		if errors.Is(err, kvstore.ErrNotFound) {
			err = a.mergeAndPut(ctx, key, o, bytes.Repeat(a.fill, int(a.chunks.size)/len(a.fill)), kvstore.IfAbsent())
		} else if err == nil {
			err = a.mergeAndPut(ctx, key, o, decoded, kvstore.IfGeneration(generation))
		}
		if !errors.Is(err, kvstore.ErrConflict) {
			return err
		}
		// Racing writers take turns if they pause for a few times the length of an attempt. That length depends on the
		// chunk and on the path, so it is measured.
		took := time.Since(began)
		if attempt == 0 {
			pauses = retry.NewBackoff(took/2, maxUpdatePause)
		}
		pauses.MaxInterval = min(8*took, maxUpdatePause)
		if err := retry.Sleep(ctx, pauses.NextBackOff()); err != nil {
			return err
		}
	}
	return fmt.Errorf("other writers came first %d times: %w", maxUpdateAttempts, kvstore.ErrConflict)
}
