// Package trim gives memory that C code has freed back to the system.
//
// UCX's workers and Pebble's tables come from malloc, on whichever thread runs their goroutine. glibc keeps
// what they free in that thread's arena, so a process would grow until each arena had seen its peak.
package trim

import (
	"context"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
)

// Run trims until ctx ends. That affects the whole process, so it is for programs, and not for libraries.
func Run(ctx context.Context) {
	fixThresholds()
	for retry.Sleep(ctx, 5*time.Second) == nil {
		trim()
	}
}
