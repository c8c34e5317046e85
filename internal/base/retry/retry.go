// Package retry has the pauses between the tries of an operation. Retry loops use it, so that they
// all back off in the same way. Only a compaction has fixed waits of its own, because their sum is a limit.
package retry

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// Backoff yields the pauses of one retry loop. It is not safe for concurrent use.
type Backoff = backoff.ExponentialBackOff

// NewBackoff returns pauses whose mean starts at first and doubles up to limit. Each is between half and one and a
// half times its mean, at random, so that callers who failed together do not try again together.
func NewBackoff(first, limit time.Duration) Backoff {
	return Backoff{InitialInterval: min(first, limit), MaxInterval: limit, Multiplier: 2, RandomizationFactor: 0.5}
}

// Sleep waits for d, or until ctx ends. It returns ctx's error, which is nil if ctx is still live.
func Sleep(ctx context.Context, d time.Duration) error {
	SleepUnless[struct{}](ctx, d, nil)
	return ctx.Err()
}

// SleepUnless waits for d, or until ctx ends or wake yields. It reports whether wake was the reason.
func SleepUnless[T any](ctx context.Context, d time.Duration, wake <-chan T) (woken bool) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	case <-wake:
		return true
	}
	return false
}
