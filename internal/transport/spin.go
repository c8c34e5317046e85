package transport

import (
	"runtime"
	"sync/atomic"
	"time"
)

// spinTime is how long a waiter polls before it sleeps. It is longer than a sleeping peer takes to wake up. If it were
// shorter, one side's sleep would make the other side sleep too, and neither would get back to polling.
const spinTime = 150 * time.Microsecond

// A miss is a spin that times out. After more than freeMisses misses in a row, a spinner skips spinning for a number of
// waits that doubles with each further miss, up to 1<<maxBackoff.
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
	// misses counts the misses in a row, and skips is the number of coming waits that will not spin. Both are
	// heuristics, so it does no harm that concurrent updates get lost.
	misses, skips atomic.Int32
	// waiting counts the waiters between BeginWait and EndWait, whether they spin or sleep.
	waiting atomic.Int32
	// latest is the waiter that has last called IsAlone.
	latest atomic.Pointer[Waiter]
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
	for start := time.Now(); time.Since(start) < spinTime; {
		if ready() {
			s.misses.Store(0)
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

// BeginWait counts a waiter for [Spinner.SpinIfAlone], until EndWait.
func (s *Spinner) BeginWait() { s.waiting.Add(1) }

// EndWait undoes BeginWait.
func (s *Spinner) EndWait() { s.waiting.Add(-1) }

// SpinIfAlone is Spin if no other waiter is counted, and otherwise calls ready once. With several calls under way,
// the processor has better things to do, and one wake-up can serve them all.
func (s *Spinner) SpinIfAlone(ready func() bool) bool {
	if s.waiting.Load() > 1 {
		return ready()
	}
	return s.Spin(ready)
}

// Waiter stands for one of a node's links. One goroutine uses it at a time.
type Waiter struct {
	// streak counts its latest waits, between which no other link has waited.
	streak int
}

// aloneAfter is the streak from which a link counts as the only busy one. Among many, one often waits twice in a row.
const aloneAfter = 8

// IsAlone is for a link that is about to wait, since a node's links all wait most of the time. It reports whether no other
// link has had work lately, so that spinning would keep none from the processor.
func (s *Spinner) IsAlone(w *Waiter) bool {
	if s.latest.Load() != w {
		s.latest.Store(w)
		w.streak = 0
	}
	w.streak = min(w.streak+1, aloneAfter)
	return w.streak == aloneAfter
}
