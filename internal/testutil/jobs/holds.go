package jobs

import (
	"context"
	"errors"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// holds keeps a key through its expiry and the overflow of its cache. A failover ends a hold, so the check leaves that key out.
func holds(ctx context.Context, r *run) (func(context.Context) error, error) {
	if err := r.setPolicy(ctx, "--mode=cache", cacheQuota); err != nil {
		return nil, err
	}
	err := r.unlessFailedOver(func() error {
		const ttl = 3 * time.Second
		key := r.key("held")
		if _, err := r.Put(ctx, key, r.value(0, cachedSize), kvstore.TTL(ttl)); err != nil {
			return err
		}
		expired := time.Now().Add(ttl)
		_, err := r.Stat(ctx, key, kvstore.Hold(time.Minute))
		if err == nil {
			err = r.overflow(ctx)
		}
		if err == nil {
			time.Sleep(time.Until(expired))
			err = r.wantStored(ctx, key, 0)
		}
		if errors.Is(err, kvstore.ErrNotFound) {
			return errors.Join(errMiss, err)
		}
		return err
	})
	return func(ctx context.Context) error {
		_, err := r.countCached(ctx)
		return errors.Join(err, r.removePolicy(ctx))
	}, err
}
