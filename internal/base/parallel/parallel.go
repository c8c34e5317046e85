// Package parallel has small helpers for goroutines: [Each] and [Limited] fan out and wait, [Wake] signals one
// goroutine without blocking, and [Broadcast] wakes many. [BriefMutex] is a lock that spins before it sleeps,
// and a [Yielder] lets other threads go ahead of a long job.
package parallel

import (
	"cmp"
	"context"
	"iter"
	"sync"

	"golang.org/x/sync/errgroup"
)

// Each calls work(0) to work(n-1) concurrently, with no limit, and returns once all have. work(0) runs in the
// caller's goroutine, so the common case of n == 1 starts no goroutine.
func Each(n int, work func(i int)) {
	var others sync.WaitGroup
	for i := 1; i < n; i++ {
		others.Go(func() { work(i) })
	}
	if n > 0 {
		work(0)
	}
	others.Wait()
}

// Limited calls work for each item, in up to limit goroutines at once, and returns the first error. After an error, or
// once ctx has ended, it takes no more items. It always waits for the work that has begun, and never cancels it, because
// a cancelled write would have an unknown outcome.
func Limited[T any](ctx context.Context, limit int, items iter.Seq[T], work func(T) error) error {
	workers, running := errgroup.WithContext(ctx)
	workers.SetLimit(limit)
	for item := range items {
		if running.Err() != nil {
			return cmp.Or(workers.Wait(), ctx.Err())
		}
		workers.Go(func() error { return work(item) })
	}
	return workers.Wait()
}
