package parallel

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	// stepsPerYield is for steps of well under a microsecond.
	stepsPerYield = 16
	// maxYielded is about one time slice.
	maxYielded = time.Millisecond
)

// A Yielder gives a long job of short steps a low priority in the kernel. Go cannot do that for a goroutine.
//
// A thread that wakes up on the job's core may have to wait until the job's time slice ends, even while another core is idle. So
// the job offers its core every few steps, which costs next to nothing if no thread wants it. A busy host takes a time slice for each
// offer, so the job makes no more once it has lost maxYielded.
type Yielder struct {
	steps   int
	yielded time.Duration
}

// Step counts one step of the job. The caller must hold no lock that other work needs.
func (y *Yielder) Step() {
	y.steps++
	if y.steps%stepsPerYield != 0 || y.yielded >= maxYielded {
		return
	}
	start := time.Now()
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // It cannot fail.
	y.yielded += time.Since(start)
}
