package jobs

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/kvstore"
)

// conditions checks that a generation names the same write before and after the faults.
func conditions(ctx context.Context, r *run) (func(context.Context) error, error) {
	key := r.key("guarded")
	old, err := r.Put(ctx, key, r.value(0, 100), kvstore.IfAbsent())
	if err != nil {
		return nil, err
	}
	current, err := r.Put(ctx, key, r.value(1, 100), kvstore.IfGeneration(old))
	return func(ctx context.Context) error {
		_, absent := r.Put(ctx, key, r.value(2, 100), kvstore.IfAbsent())
		_, stale := r.Put(ctx, key, r.value(3, 100), kvstore.IfGeneration(old))
		_, _, unchanged := r.Get(ctx, key, kvstore.IfNoneMatch(current))
		return errors.Join(
			wantError("a put of a key that must be absent", absent, kvstore.ErrConflict),
			wantError("a put on an old generation", stale, kvstore.ErrConflict),
			wantError("a get of any other generation", unchanged, kvstore.ErrConflict),
			r.wantStored(ctx, key, 1),
			r.Delete(ctx, key, kvstore.IfGeneration(current)),
		)
	}, err
}
