package jobs

import (
	"context"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/kvstore"
)

// quota fills a prefix until its quota refuses a write. No value may be dropped for that, and a higher quota must make room.
func quota(ctx context.Context, r *run) (func(context.Context) error, error) {
	const size, fitting = 50_000, 20
	if err := r.setPolicy(ctx, fmt.Sprint("--quota=", size*fitting)); err != nil {
		return nil, err
	}
	var sizes []int
	var err error
	for err == nil && len(sizes) < 2*fitting {
		_, err = r.Put(ctx, r.key(len(sizes)), r.value(len(sizes), size))
		if err == nil {
			sizes = append(sizes, size)
		}
	}
	if !errors.Is(err, kvstore.ErrFull) || len(sizes) < fitting/2 {
		return nil, fmt.Errorf("a quota for %d values took %d: %s", fitting, len(sizes), fmt.Sprint(err))
	}
	return func(ctx context.Context) error {
		if err := errors.Join(r.wantAll(ctx, r.prefix, sizes), r.setPolicy(ctx, "--quota=4MiB")); err != nil {
			return err
		}
		_, err := r.Put(ctx, r.key("more"), r.value(0, size))
		return errors.Join(err, r.removePolicy(ctx))
	}, nil
}
