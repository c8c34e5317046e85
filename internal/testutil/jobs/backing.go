package jobs

import (
	"context"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/versions"
)

func backedByS3(ctx context.Context, r *run) (func(context.Context) error, error) {
	return r.backedBy(ctx, r.S3)
}

func backedByGCS(ctx context.Context, r *run) (func(context.Context) error, error) {
	return r.backedBy(ctx, r.GCS)
}

// backedBy writes and deletes under a prefix that a bucket backs. The check evicts all keys, and so reads what the bucket has got.
// It ends by taking the backing away.
func (r *run) backedBy(ctx context.Context, folder string) (func(context.Context) error, error) {
	sizes := []int{100, 100, 100, 5000, 5000, 5000, 70_000, 70_000, 200_000, 600_000}
	values, name := r.key("values/"), r.key("name")
	if err := r.setPolicy(ctx, "--backing", fmt.Sprint(folder, "/", r.round)); err != nil {
		return nil, err
	}
	if err := r.commit(ctx, name); err != nil {
		return nil, err
	}
	// The bucket gets one more value, whose delete it must also get.
	if err := r.putAll(ctx, values, append(sizes, 100)); err != nil {
		return nil, err
	}
	if err := r.FlushPrefix(ctx, fmt.Sprint(values, len(sizes))); err != nil {
		return nil, err
	}
	return func(ctx context.Context) error {
		kept, err := r.Refresh(ctx, r.prefix)
		if err != nil {
			return err
		} else if kept > 0 {
			return fmt.Errorf("%d keys were not evicted", kept)
		}
		_, err = r.Stat(ctx, r.key("missing"))
		return errors.Join(
			wantError("a key that the bucket lacks", err, kvstore.ErrNotFound),
			r.wantAll(ctx, values, sizes),
			r.wantVersion(ctx, name, versions.Selector{}, 1),
			r.removeKeys(ctx),
			r.setPolicy(ctx, "--backing=none"),
			r.removePolicy(ctx),
		)
	}, r.Delete(ctx, fmt.Sprint(values, len(sizes)))
}
