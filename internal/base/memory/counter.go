package memory

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Counter is a number in memory that processes share. One raises it, and the others can sleep until it does.
type Counter struct{ value, sleepers atomic.Uint32 }

const futexWait, futexWake = 0, 1

// CounterAt returns the one at the start of b, which is aligned to 8.
func CounterAt(b []byte) *Counter { return &ElementsOf[Counter](b[:8])[0] }

// Load returns the number. What was written before it was set is visible afterwards.
func (c *Counter) Load() uint32 { return c.value.Load() }

// Set wakes the sleepers.
func (c *Counter) Set(value uint32) {
	if c.value.Store(value); c.sleepers.Load() != 0 {
		_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&c.value)), futexWake, 1<<30)
	}
}

// Sleep returns once the number is not seen, or after so long, or sooner.
func (c *Counter) Sleep(seen uint32, most time.Duration) {
	c.sleepers.Add(1)
	defer c.sleepers.Add(^uint32(0))
	timeout := unix.NsecToTimespec(int64(max(most, 0)))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&c.value)), futexWait, uintptr(seen), uintptr(unsafe.Pointer(&timeout)), 0, 0)
}
