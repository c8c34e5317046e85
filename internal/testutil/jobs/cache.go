package jobs

import (
	"context"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/kvstore"
)

// A cache has a quota, because a node with a data folder would otherwise evict only once its disk is full. overflow writes
// overflowCount values of cachedSize bytes, which are three times as much.
const (
	cacheQuota    = "--quota=1MiB"
	cachedSize    = 50_000
	overflowCount = 64
)

// cache overflows a cache. Each key must then have its latest value or none, and a pinned key must have its value.
func cache(ctx context.Context, r *run) (func(context.Context) error, error) {
	if err := r.setPolicy(ctx, "--mode=cache", cacheQuota); err != nil {
		return nil, err
	}
	if _, err := r.Put(ctx, r.key("pinned"), r.value(0, cachedSize), kvstore.Pinned()); err != nil {
		return nil, err
	}
	if err := r.overflow(ctx); err != nil {
		return nil, err
	}
	found, err := r.countCached(ctx)
	if err == nil && (found == 0 || found > overflowCount/2) {
		err = fmt.Errorf("the cache has kept %d of %d values, although a third of them fit", found, overflowCount)
	}
	return func(ctx context.Context) error {
		_, err := r.countCached(ctx)
		return errors.Join(err, r.wantStored(ctx, r.key("pinned"), 0), r.removePolicy(ctx))
	}, err
}

// overflow writes each key twice, so that a cache which brings an older value back is noticed.
func (r *run) overflow(ctx context.Context) error {
	for i := range overflowCount {
		for _, value := range [][]byte{r.value(overflowCount+i, 100), r.value(i, cachedSize)} {
			if _, err := r.Put(ctx, r.key(i), value); err != nil {
				return err
			}
		}
	}
	return nil
}

// countCached checks the values of overflow that are left, and returns how many they are.
func (r *run) countCached(ctx context.Context) (found int, _ error) {
	for i := range overflowCount {
		err := r.wantStored(ctx, r.key(i), i)
		if err == nil {
			found++
		} else if !errors.Is(err, kvstore.ErrNotFound) {
			return found, err
		}
	}
	return found, nil
}
