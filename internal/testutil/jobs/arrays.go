package jobs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/kvstore/chunk"
)

const arrayRows, arrayColumns = 120, 200

// arrays has racing writers fill a sharded array of Zarr 3 and a plain one of Zarr 2. Every element must be there afterwards.
func arrays(ctx context.Context, r *run) (func(context.Context) error, error) {
	elements := make([]uint64, arrayRows*arrayColumns)
	for i := range elements {
		elements[i] = r.id(i)
	}
	specs := map[string]chunk.Spec{
		r.key("sharded"): {Codecs: []chunk.Codec{chunk.Zstd(1)}, Shards: []chunk.Shard{{Shape: []int64{64, 128}}}},
		r.key("plain"):   {Codecs: []chunk.Codec{chunk.Blosc("lz4", 5, chunk.AutoShuffle)}, Format: chunk.Zarr2},
	}
	for path, spec := range specs {
		spec.Shape, spec.ChunkShape, spec.DataType = []int64{arrayRows, arrayColumns}, []int64{32, 64}, chunk.Uint64
		if err := r.writeArray(ctx, path, spec, elements); err != nil {
			return nil, err
		}
	}
	return func(ctx context.Context) (failure error) {
		for path := range specs {
			failure = errors.Join(failure, r.wantArray(ctx, path, elements))
		}
		return failure
	}, nil
}

// writeArray writes bands of rows at once. They end in the middle of chunks, so neighbours write the same keys.
func (r *run) writeArray(ctx context.Context, path string, spec chunk.Spec, elements []uint64) error {
	const bandRows = 40
	array, err := chunk.Create(ctx, r.Client, path, spec)
	if err != nil {
		return err
	}
	var writers errgroup.Group
	for row := int64(0); row < arrayRows; row += bandRows {
		band := chunk.Box{Start: []int64{row, 0}, Shape: []int64{bandRows, arrayColumns}}
		writers.Go(func() error {
			return chunk.Write(ctx, array, band, elements[row*arrayColumns:][:bandRows*arrayColumns])
		})
	}
	return writers.Wait()
}

func (r *run) wantArray(ctx context.Context, path string, want []uint64) error {
	array, err := chunk.Open(ctx, r.Client, path)
	if err != nil {
		return err
	}
	got := make([]uint64, len(want))
	if err := chunk.Read(ctx, array, array.Bounds(), got); err != nil {
		return err
	}
	if !slices.Equal(got, want) {
		return fmt.Errorf("%s has other elements than were written", path)
	}
	return nil
}
