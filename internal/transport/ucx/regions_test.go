package ucx

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/parallel"
)

const mib, gib = 1 << 20, 1 << 30

func TestRegionsAreFewAndLarge(t *testing.T) {
	for _, c := range []struct{ space, limit, want uint64 }{
		{32 * mib, 32 * mib, 32 * mib},
		{8 * gib, 8 * gib, gib},
		{8 * gib, 6 * mib, 6 * mib},
		{512 * gib, 512 * gib, 4 * gib},
		{512*gib + 2*mib, 512 * gib, 4*gib + 2*mib},
	} {
		if got := regionSize(c.space, c.limit); got != c.want {
			t.Errorf("%+v gave %d", c, got)
		}
	}
}

// allAtOnce is an eachFunc with a goroutine for every piece.
func allAtOnce(_ context.Context, count int, work func(piece, node int) error) error {
	errs := make([]error, count)
	parallel.Each(count, func(i int) { errs[i] = work(i, 0) })
	return errors.Join(errs...)
}

var errRefused = errors.New("refused")

func TestRegionsShrinkToWhatADeviceTakes(t *testing.T) {
	space := make([]byte, 200*mib)
	for _, c := range []struct {
		size, largest int
		want          string
	}{
		{64 * mib, 64 * mib, "[0+64 64+64 128+64 192+8] <nil>"},
		{gib, 64 * mib, "[0+50 50+50 100+50 150+50] <nil>"},
		{80 * mib, 64 * mib, "[0+40 40+40 80+40 120+40 160+40] <nil>"},
		{64 * mib, 8 * mib, "[192+8] refused"},
	} {
		made, err := registerRegions(t.Context(), space, uint64(c.size), allAtOnce, func(region []byte) (string, error) {
			if len(region) > c.largest {
				return "", errRefused
			}
			return fmt.Sprintf("%d+%d", (memory.Address(region)-memory.Address(space))/mib, len(region)/mib), nil
		})
		if got := fmt.Sprint(made, err); got != c.want {
			t.Errorf("%+v gave %s", c, got)
		}
	}
}

func TestAFailedRegistrationReturnsAllThatItHasMade(t *testing.T) {
	var locked atomic.Int64
	made, err := registerRegions(t.Context(), make([]byte, 200*mib), 16*mib, allAtOnce, func(region []byte) (int64, error) {
		size := int64(len(region))
		if locked.Add(size) > 100*mib {
			locked.Add(-size)
			return 0, errRefused
		}
		return size, nil
	})
	for _, size := range made {
		locked.Add(-size)
	}
	if !errors.Is(err, errRefused) || len(made) == 0 || locked.Load() != 0 {
		t.Errorf("got %d registrations and %v, and %d bytes stay locked", len(made), err, locked.Load())
	}
}

func TestRegistrationStopsWithItsContext(t *testing.T) {
	space, err := memory.NewSpace(t.Context(), memory.PageSize, memory.NUMAPolicy{})
	if err != nil {
		t.Fatal(err)
	}
	defer space.Close()
	const regions = 1 << 14 // more than there are CPUs
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	made, err := registerRegions(ctx, space.Bytes, memory.PageSize/regions, space.Placement.Each, func([]byte) (bool, error) {
		cancel()
		return true, nil
	})
	if !errors.Is(err, context.Canceled) || len(made) == 0 || len(made) == regions {
		t.Errorf("got %d registrations and %v", len(made), err)
	}
}
