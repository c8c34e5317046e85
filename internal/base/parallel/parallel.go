// Package parallel has two small helpers for goroutines: [Each] fans out and waits, and [Wake] signals without
// blocking. It has no state and no locks.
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
