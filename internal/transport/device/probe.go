package device

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
)

var isReadable = survivesLoad

// ProbeWithoutFaults has [CheckHost] ask the kernel, which costs a system call. It is for a
// library, whose program may have taken Go's handler of faults away. Call it before any client exists.
func ProbeWithoutFaults() { isReadable = kernelCanRead }

// CheckHost refuses memory that no driver has claimed, unless the host can read it. Such a buffer
// belongs to a device whose driver UCX lacks, and a copy from or to it would end the process.
func CheckHost(b []byte) error {
	if isReadable(b) {
		return nil
	}
	return fmt.Errorf("%w: the host cannot read address %#x, and no driver of UCX knows it; use a UCX that supports its device",
		ErrUnusable, memory.Address(b))
}

// survivesLoad has the Go runtime catch the fault. It costs a few nanoseconds, where a system call would slow a small get by a quarter.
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

// kernelCanRead passes the memory as a set of signals, with no valid action. The kernel reads the
// set before it looks at the action, so the call changes nothing, and fails in one of two ways.
func kernelCanRead(b []byte) bool {
	const noAction, setSize = ^uintptr(0), 8
	address := memory.Address(b) &^ (setSize - 1)
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, noAction, address, 0, setSize, 0, 0)
	return address != 0 && errno != unix.EFAULT
}
