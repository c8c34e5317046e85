package device

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// isReadable reports whether the CPU can read the first byte of a buffer, which must not be empty.
var isReadable = survivesLoad

// ProbeWithoutFaults makes [CheckHost] ask the kernel instead of catching a fault, at the cost of a system call. It is
// for the C library, whose program may have replaced Go's signal handlers. Call it before any client exists.
func ProbeWithoutFaults() { isReadable = kernelCanRead }

// CheckHost returns an error unless the CPU can read b, which no driver has recognized. An unreadable buffer probably
// lies on a device for which UCX has no driver, and copying it would crash the process.
func CheckHost(b []byte) error {
	if isReadable(b) {
		return nil
	}
	return fmt.Errorf("%w: the host cannot read address %#x, and no driver of UCX knows it; use a UCX that supports its device",
		ErrUnusable, memory.Address(b))
}

// survivesLoad reads b's first byte, and has the Go runtime turn a fault into a panic. That costs a few nanoseconds,
// whereas a system call would slow a small get by a quarter.
func survivesLoad(b []byte) (readable bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { readable = recover() == nil }()
	runtime.KeepAlive(loadFirst(b))
	return true
}

// loadFirst is hidden from the race detector, since other calls may be filling neighbouring parts of a buffer.
//
//go:noinline
//go:norace
func loadFirst(b []byte) byte { return b[0] }

// kernelCanRead passes the memory to rt_sigprocmask as a signal set, with an invalid action. The kernel reads the set
// before it checks the action. So the call changes nothing, and fails with EFAULT if the memory is unreadable and with
// EINVAL otherwise.
func kernelCanRead(b []byte) bool {
	const noAction, setSize = ^uintptr(0), 8
	address := memory.Address(b) &^ (setSize - 1)
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, noAction, address, 0, setSize, 0, 0)
	return address != 0 && errno != unix.EFAULT
}
