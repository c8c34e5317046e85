package chunk

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"reflect"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/kvstore"
)

// windowOf checks a call's arguments.
func windowOf[T Element](a *Array, box Box, buffer []T) (*window, error) {
	if given := reflect.TypeFor[T](); given.Kind() != reflect.Uint8 && given.Kind() != goTypes[a.dataType].Kind() {
		return nil, invalid("a buffer of %v for an array of %s", given, a.dataType)
	}
	if len(box.Start) != len(a.shape) || len(box.Shape) != len(a.shape) {
		return nil, invalid("box %v does not have the array's %d dimensions", box, len(a.shape))
	}
	for i, length := range a.shape {
		if box.Start[i] < 0 || box.Shape[i] < 0 || box.Start[i] > length-box.Shape[i] {
			return nil, fmt.Errorf("%w: box %v of an array of shape %v", kvstore.ErrOutOfRange, box, a.shape)
		}
	}
	w := &window{box, memory.BytesOf(buffer), int64(a.dataType.Size())}
	if size, _ := product(box.Shape, w.elementSize, math.MaxInt64); size != int64(len(w.bytes)) {
		return nil, invalid("a buffer of %d bytes for a box of %d", len(w.bytes), size)
	}
	return w, nil
}

// scratchBudget bounds the chunks that one call has decoded at once, unless one alone is larger.
const scratchBudget = 256 << 20

// eachKey runs work, in parallel, on every chunk or shard that the window overlaps.
func (a *Array) eachKey(ctx context.Context, w *window, work func(ctx context.Context, key string, o overlap) error) error {
	if len(w.bytes) == 0 {
		return nil
	}
	// A failure stops the loop but cancels nothing: a cancelled write has an unknown outcome.
	workers, running := errgroup.WithContext(ctx)
	workers.SetLimit(max(1, min(2*runtime.GOMAXPROCS(0), int(scratchBudget/a.chunks.size))))
	for cell := range w.cells(a.keyShape) {
		if running.Err() != nil {
			return cmp.Or(workers.Wait(), ctx.Err())
		}
		workers.Go(func() error {
			key := a.prefix + a.keyOf(cell)
			if err := work(ctx, key, w.overlap(cell)); err != nil {
				return fmt.Errorf("chunk %q: %w", key, err)
			}
			return nil
		})
	}
	return workers.Wait()
}
