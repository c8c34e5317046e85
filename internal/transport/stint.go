package transport

import (
	"runtime"
	"time"
)

// maxUnwatched is how long a stint lasts before another thread is made to watch the network. It is several times what waking
// that thread costs.
const maxUnwatched = 100 * time.Microsecond

// A Stint is the time for which a goroutine works and spins between two sleeps in Go's poller. One goroutine uses it at a time.
//
// The thread that waits in that poller runs the goroutine that it has woken, and no other thread takes its place. Until the
// runtime notices, which takes up to 10 ms, the process then sees no other connection's messages, however many of its processors
// are idle. So a stint that goes on for long wakes another thread.
type Stint struct {
	// began is a time since started, or 0 before the stint's first piece of work.
	began time.Duration
	// relieved is whether another thread has been woken.
	relieved bool
}

// Continue is called before each piece of work that the goroutine has found without sleeping.
func (s *Stint) Continue() {
	switch {
	case s.relieved:
	case s.began == 0:
		s.began = time.Since(started)
	case time.Since(started)-s.began > maxUnwatched:
		s.relieved = true
		runtime.Gosched() // This starts an idle processor, whose thread finds no work and goes into the poller.
	}
}

// End is called before the goroutine sleeps.
func (s *Stint) End() { *s = Stint{} }
