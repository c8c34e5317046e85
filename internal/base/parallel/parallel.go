// Package parallel runs a few calls side by side, and lets goroutines wake each other.
package parallel

import "sync"

// Each returns once work has run for every index below n. The first runs in the
// caller's goroutine, so that a single one costs no handover.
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
