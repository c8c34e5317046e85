package jobs

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// expiry stores keys that expire by their policy's TTL or by their own, beside keys that must outlast the faults.
func expiry(ctx context.Context, r *run) (func(context.Context) error, error) {
	const ttl = 2 * time.Second
	if err := r.setPolicy(ctx, "--ttl", ttl.String()); err != nil {
		return nil, err
	}
	batch := []kvstore.Write{
		{Key: r.key("forever"), Value: r.value(0, 100), Options: []kvstore.WriteOption{kvstore.TTL(kvstore.Forever)}},
		{Key: r.key("hour"), Value: r.value(1, 100), Options: []kvstore.WriteOption{kvstore.TTL(time.Hour)}},
		{Key: r.key("second"), Value: r.value(2, 100), Options: []kvstore.WriteOption{kvstore.TTL(time.Second)}},
	}
	for i := range 100 {
		batch = append(batch, kvstore.Write{Key: r.key(fmt.Sprint("brief", i)), Value: r.value(3, 1000)})
	}
	err := r.PutBatch(ctx, batch)
	expired := time.Now().Add(ttl)
	return func(ctx context.Context) error {
		time.Sleep(time.Until(expired))
		_, _, err := r.Get(ctx, r.key("second"))
		return errors.Join(
			wantError("an expired key", err, kvstore.ErrNotFound),
			r.wantStored(ctx, r.key("forever"), 0),
			r.wantStored(ctx, r.key("hour"), 1),
			r.wantListed(ctx, kvstore.Query{Prefix: r.prefix}, []string{r.key("forever"), r.key("hour")}),
			r.removePolicy(ctx),
		)
	}, err
}
