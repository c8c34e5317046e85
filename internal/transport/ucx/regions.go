package ucx

import "github.com/remotedram/remotedram/internal/base/memory"

// minRegion is the size at which registerRegions stops halving a region that a device refuses, and fails.
const minRegion = 16 << 20

// registerRegions registers all of space, in order, in regions of at most limit bytes. UCX does not report a device's
// largest registration, so each refusal halves the limit.
func registerRegions(space []byte, limit uint64, register func(region []byte) error) error {
	for len(space) > 0 {
		n := min(limit, uint64(len(space)))
		switch err := register(space[:n]); {
		case err == nil:
			space = space[n:]
		case n <= minRegion:
			return err
		default:
			limit = (n/2 + memory.PageSize - 1) / memory.PageSize * memory.PageSize
		}
	}
	return nil
}
