package transport

import (
	"runtime"
	"sync/atomic"
	"time"
)

// spinTime is about the cost of sleeping and being woken.
const spinTime = 50 * time.Microsecond

// A Spinner lets waiters poll briefly before they sleep. At most half the
// processors do so at once, which leaves the rest for work and for wake-ups.
type Spinner struct {
	spinning atomic.Int32
}

// The two sides count apart, since in one process each waits for the other.
var (
	NodeSpinner   Spinner
	ClientSpinner Spinner

	maxSpinning = int32(runtime.GOMAXPROCS(0) / 2)
)

// Spin calls ready, at least once, until it is true or it is time to sleep.
func (s *Spinner) Spin(ready func() bool) bool {
	if ready() {
		return true
	}
	defer s.spinning.Add(-1)
	if s.spinning.Add(1) > maxSpinning {
		return false
	}
	for start := time.Now(); time.Since(start) < spinTime; {
		if ready() {
			return true
		}
	}
	return false
}
