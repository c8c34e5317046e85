package ucx

import (
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/base/memory"
)

const (
	// minRegion is the size at which registerByHalving stops halving a region that a device refuses, and fails.
	minRegion = 16 << 20
	// A space is cut into up to parallelRegions regions of at least minParallelRegion, so that many CPUs can register it. There are
	// no more because every session unpacks an rkey for each region and rail.
	parallelRegions   = 128
	minParallelRegion = 1 << 30
)

// regionSize returns the size of the regions in which a space is registered in parallel. limit is the user's bound on that.
func regionSize(space, limit uint64) uint64 {
	return min(limit, max(minParallelRegion, roundUpToPage(space/parallelRegions)))
}

func roundUpToPage(size uint64) uint64 {
	return (size + memory.PageSize - 1) / memory.PageSize * memory.PageSize
}

// eachFunc runs work for the pieces of a space, as [memory.Placement.Each] does.
type eachFunc func(ctx context.Context, count int, work func(piece, node int) error) error

// registerRegions registers all of space in regions of at most size bytes, and returns the registrations in the order of
// their addresses. It returns those that it has made even with an error, for the caller to close.
//
// The regions are registered concurrently, on the threads of each, until the device refuses one. The rest then follow one
// at a time, so that a single thread searches for a size that works, and UCX logs few failures.
func registerRegions[R any](ctx context.Context, space []byte, size uint64, each eachFunc, register func(region []byte) (R, error)) ([]R, error) {
	regions := slices.Collect(slices.Chunk(space, int(size)))
	made := make([][]R, len(regions))
	registerIn := func(i int, part []byte) error {
		registration, err := register(part)
		if err == nil {
			made[i] = append(made[i], registration)
		}
		return err
	}
	// The loop below meets a refusal or the end of ctx again, and reports it.
	_ = each(ctx, len(regions), func(i, _ int) error { return registerIn(i, regions[i]) })
	var err error
	for i := 0; i < len(regions) && err == nil; i++ {
		if made[i] == nil {
			size, err = registerByHalving(ctx, regions[i], size, func(part []byte) error { return registerIn(i, part) })
		}
	}
	return slices.Concat(made...), err
}

// registerByHalving registers all of b, in order, in parts of at most limit bytes. UCX does not report a device's
// largest registration, so each refusal halves the limit. It returns the limit that it has come to.
func registerByHalving(ctx context.Context, b []byte, limit uint64, register func(part []byte) error) (uint64, error) {
	for len(b) > 0 {
		if err := ctx.Err(); err != nil {
			return limit, err
		}
		n := min(limit, uint64(len(b)))
		switch err := register(b[:n]); {
		case err == nil:
			b = b[n:]
		case n <= minRegion:
			return limit, err
		default:
			limit = roundUpToPage(n / 2)
		}
	}
	return limit, nil
}
