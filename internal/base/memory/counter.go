package memory

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Counter is a number in memory that processes share. One raises it, and the others can sleep on a futex until it does.
// The sleepers are counted, so that raising it costs no system call while there are none.
type Counter struct{ value, sleepers atomic.Uint32 }

const futexWait, futexWake = 0, 1

// CounterAt returns the counter at the start of b, which is aligned to 8 bytes.
func CounterAt(b []byte) *Counter { return &ElementsOf[Counter](b[:8])[0] }

// Load returns the number. What was written before it was set is visible afterwards.
func (c *Counter) Load() uint32 { return c.value.Load() }

// Set changes the number, and wakes the sleepers.
func (c *Counter) Set(value uint32) {
	c.value.Store(value)
	if c.sleepers.Load() != 0 {
		_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&c.value)), futexWake, 1<<30)
	}
}

// Sleep returns once the number differs from seen, or when most has passed. It may also return early, so callers check the
// number in a loop.
func (c *Counter) Sleep(seen uint32, most time.Duration) {
	c.sleepers.Add(1)
	defer c.sleepers.Add(^uint32(0))
	timeout := unix.NsecToTimespec(int64(max(most, 0)))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&c.value)), futexWait, uintptr(seen), uintptr(unsafe.Pointer(&timeout)), 0, 0)
}
