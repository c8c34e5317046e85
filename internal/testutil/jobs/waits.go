package jobs

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/kvstore"
)

// waits starts waits that last through the faults, and then wakes them. It also gives some waits up.
func waits(ctx context.Context, r *run) (func(context.Context) error, error) {
	// There are enough keys to reach every node.
	const count = 12
	var woken [count]kvstore.Generation
	var waiters errgroup.Group
	for i := range count {
		short, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		_, err := r.Wait(short, r.key(fmt.Sprint("never", i)), kvstore.Generation{})
		cancel()
		if err := wantError("a wait for a key that never comes", err, context.DeadlineExceeded); err != nil {
			return nil, err
		}
		waiters.Go(func() (err error) {
			woken[i], err = r.awaitKey(context.WithoutCancel(ctx), r.key(i))
			return err
		})
	}
	return func(ctx context.Context) (err error) {
		var written [count]kvstore.Generation
		for i := range count {
			written[i], err = r.Put(ctx, r.key(i), r.value(i, 100))
			if err != nil {
				return err
			}
		}
		if err := waiters.Wait(); err != nil {
			return err
		}
		if woken != written {
			return fmt.Errorf("the waits saw the generations %v, want %v", woken, written)
		}
		return nil
	}, nil
}

// awaitKey waits until a key exists. Like any call, a wait may fail while a fault keeps the key's replicas out of reach.
func (r *run) awaitKey(ctx context.Context, key string) (kvstore.Generation, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	for {
		info, err := r.Wait(ctx, key, kvstore.Generation{})
		explained := errors.Is(err, kvstore.ErrUnavailable) || errors.Is(err, kvstore.ErrDataLost)
		if !explained || retry.Sleep(ctx, 100*time.Millisecond) != nil {
			return info.Generation, err
		}
	}
}
