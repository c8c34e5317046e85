// Package clock tells the time for leases. Go's monotonic clock stops while the machine is
// suspended, so by that clock a lease would still hold after every other machine has seen it
// end. Linux's CLOCK_BOOTTIME goes on, but Go can read it only with a system call, which
// takes longer than a whole get from shared memory.
//
// The two clocks run at the same rate, and their offset changes only in a suspend. So this
// package reads the monotonic clock and adds an offset that it has measured within the last
// 250 µs of monotonic time. No suspend fits in so short a time: the monotonic clock still runs
// while the kernel freezes all processes and suspends the devices, and it runs again while
// the kernel undoes that, which together takes milliseconds. The first call after a resume
// therefore always finds the offset too old, and measures it again. The time of day plays no part.
//
// The package has no locks. Its state is two atomic values, and any number of callers may measure at once.
package clock

import (
	"fmt"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxOffsetAge is the monotonic time for which a measured offset is used. It must be far
// shorter than the kernel's work for a suspend, and far longer than a system call.
const maxOffsetAge = 250 * time.Microsecond

var (
	started = time.Now()
	system  = newBootClock(func() time.Duration { return time.Since(started) }, readBootTime)
)

// Now returns the time since the machine booted, including the time for which it was
// suspended. It never goes back, is never ahead of CLOCK_BOOTTIME, and is at most 250 µs
// behind it. It is safe for concurrent use.
func Now() time.Duration { return system.now() }

// bootClock estimates the boot clock, which is slow to read, from the monotonic clock, which is fast. Both are
// functions so that tests can simulate a suspend.
type bootClock struct {
	monotonic, boot func() time.Duration

	// offset is the greatest lower bound on boot minus monotonic that has been measured.
	// The true offset never falls, so every earlier bound stays true.
	offset atomic.Int64
	// expiry is the monotonic time from which offset must be measured again.
	expiry atomic.Int64
}

func newBootClock(monotonic, boot func() time.Duration) *bootClock {
	c := &bootClock{monotonic: monotonic, boot: boot}
	c.offset.Store(math.MinInt64)
	c.expiry.Store(math.MinInt64)
	return c
}

func (c *bootClock) now() time.Duration {
	// The expiry is loaded first. In the other order, the expiry of a later measurement
	// would seem to cover this reading, even if that measurement was delayed and is inaccurate.
	expiry := c.expiry.Load()
	monotonic := c.monotonic()
	if int64(monotonic) >= expiry {
		monotonic = c.measure(monotonic)
	}
	return monotonic + time.Duration(c.offset.Load())
}

// measure renews the offset. It takes a monotonic time from before the call, and returns
// one from after the measurement.
//
// The caller may be stopped, or the machine suspended, between any two steps. So the offset
// counts from the later time, which can only make it too small, and its expiry from the
// earlier one, so that a delayed measurement has expired already.
func (c *bootClock) measure(before time.Duration) time.Duration {
	boot := c.boot()
	after := c.monotonic()
	c.raiseOffset(int64(boot - after))
	c.expiry.Store(int64(before + maxOffsetAge))
	return after
}

// raiseOffset is an atomic max. The offset must never fall, or the time could go back.
func (c *bootClock) raiseOffset(offset int64) {
	for known := c.offset.Load(); known < offset; known = c.offset.Load() {
		c.offset.CompareAndSwap(known, offset)
	}
}

// readBootTime panics if the kernel refuses, since no lease could be trusted then. Every
// kernel that Go supports has this clock.
//
// The call bypasses Go's scheduler. It would otherwise wake the runtime's monitor thread, whose polling
// takes a twentieth of the time of a node that sleeps between short pieces of work.
func readBootTime() time.Duration {
	var now unix.Timespec
	_, _, errno := unix.RawSyscall(unix.SYS_CLOCK_GETTIME, unix.CLOCK_BOOTTIME, uintptr(unsafe.Pointer(&now)), 0)
	if errno != 0 {
		panic(fmt.Errorf("read CLOCK_BOOTTIME, which leases need: %w; allow clock_gettime in the sandbox", errno))
	}
	return time.Duration(now.Nano())
}
