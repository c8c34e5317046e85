// Package parallel has small helpers for goroutines: [Each] fans out and waits, [Wake] signals one goroutine without
// blocking, and [Broadcast] wakes many. It has no locks.
package parallel

import "sync"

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
