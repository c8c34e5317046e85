package transport

import (
	"runtime"
	"sync/atomic"
	"time"
)

// spinTime is how long a waiter polls before it sleeps. It is longer than a sleeping peer takes to wake up. If it were
// shorter, one side's sleep would make the other side sleep too, and neither would get back to polling.
const spinTime = 150 * time.Microsecond

// maxSpinTime bounds a spin for work that the peer has announced.
const maxSpinTime = time.Millisecond

// A miss is a spin that times out. A spin that succeeds makes up for one. With more than freeMisses misses, a spinner skips
// spinning for a number of waits that doubles with each further miss, up to 1<<maxBackoff.
const freeMisses, maxBackoff = 2, 6

// A Spinner lets waiters poll briefly before they sleep, which saves the latency of a wake-up. It is safe for
// concurrent use, and the zero value is ready to use.
//
// At most half of the processors spin at once, which leaves the rest for work and for wake-ups. The spinner backs off
// while polling does not pay, as when the peer is waiting for the same processor. It never yields instead, because on a
// busy machine that would cost a whole time slice.
type Spinner struct {
	// SingleWaiter says that the spinner has a single waiter, which may then spin even if the process has only one processor.
	SingleWaiter bool

	// spinning counts the waiters that are spinning now.
	spinning atomic.Int32
	// misses counts the misses not made up for, and skips is the number of coming waits that will not spin. Both are
	// heuristics, so it does no harm that concurrent updates get lost.
	misses, skips atomic.Int32
}

// NodeSpinner and ClientSpinner are shared by all links and by all connections of a process. They are separate because
// a client and a node in one process wait for each other, so neither may use up the other's allowance.
var (
	NodeSpinner   Spinner
	ClientSpinner Spinner

	maxSpinning = int32(runtime.GOMAXPROCS(0) / 2)
)

// Spin calls ready until it returns true, and at least once. Spin returns false when the caller should sleep instead.
func (s *Spinner) Spin(ready func() bool) bool {
	return s.SpinLonger(ready, func() bool { return false })
}

// SpinLonger is Spin for a peer that can announce its work. It goes on for up to maxSpinTime while announced returns true.
func (s *Spinner) SpinLonger(ready, announced func() bool) bool {
	if ready() {
		return true
	} else if skips := s.skips.Load(); skips > 0 {
		s.skips.Store(skips - 1)
		return false
	}
	spinning := s.spinning.Add(1)
	defer s.spinning.Add(-1)
	if spinning > maxSpinning && !s.SingleWaiter {
		return false
	}
	start := time.Now()
	for goOn := true; goOn; {
		// A peer withdraws its announcement once the work is there, so ready is asked last.
		spent := time.Since(start)
		goOn = spent < spinTime || spent < maxSpinTime && announced()
		if ready() {
			s.misses.Store(max(s.misses.Load()-1, 0))
			return true
		}
	}
	misses := min(s.misses.Load()+1, freeMisses+maxBackoff)
	s.misses.Store(misses)
	if misses > freeMisses {
		s.skips.Store(1 << (misses - freeMisses))
	}
	return false
}
