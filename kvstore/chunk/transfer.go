package chunk

import (
	"context"
	"fmt"
	"math"
	"reflect"
	"runtime"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/kvstore"
)

// newBoxBuffer checks the arguments of Read or Write against the array.
func newBoxBuffer[T Element](a *Array, box Box, buffer []T) (*boxBuffer, error) {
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
	buf := &boxBuffer{box, memory.BytesOf(buffer), int64(a.dataType.Size())}
	if size, _ := product(box.Shape, buf.elementSize, math.MaxInt64); size != int64(len(buf.bytes)) {
		return nil, invalid("a buffer of %d bytes for a box of %d", len(buf.bytes), size)
	}
	return buf, nil
}

// scratchBudget bounds the bytes of decoded chunks that one call works on at once. A call always works on at least one
// chunk, however large.
const scratchBudget = 256 << 20

// eachKey runs work, in parallel, on every chunk or shard that the buffer's box overlaps. It returns the first error,
// once all running work has ended.
func (a *Array) eachKey(ctx context.Context, buf *boxBuffer, work func(ctx context.Context, key string, o overlap) error) error {
	if len(buf.bytes) == 0 {
		return nil
	}
	limit := max(1, min(2*runtime.GOMAXPROCS(0), int(scratchBudget/a.chunks.size)))
	return parallel.Limited(ctx, limit, buf.cells(a.keyShape), func(cell Box) error {
		key := a.prefix + a.keyOf(cell)
		if err := work(ctx, key, buf.overlap(cell)); err != nil {
			return fmt.Errorf("chunk %q: %w", key, err)
		}
		return nil
	})
}
