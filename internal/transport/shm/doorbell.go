package shm

import (
	"fmt"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// doorbell is an eventfd by which one side wakes the other. Waiting goes through Go's poller, so it ties up no thread,
// and closing the doorbell interrupts it.
type doorbell struct {
	*os.File
	raw syscall.RawConn
	// fd is kept here because calling File.Fd could make the descriptor blocking.
	fd int
}

func newDoorbell() (doorbell, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return doorbell{}, fmt.Errorf("create an eventfd: %w", err)
	}
	return doorbellOf(fd), nil
}

// doorbellOf takes ownership of an eventfd.
func doorbellOf(fd int) doorbell {
	file := os.NewFile(uintptr(fd), "doorbell")
	raw, _ := file.SyscallConn() // It fails only for a nil file.
	return doorbell{file, raw, fd}
}

// ring wakes the waiter. It never blocks: if the eventfd's counter is full, a wake-up is pending already.
func (b doorbell) ring() {
	_ = b.raw.Control(func(fd uintptr) { _ = useCounter(unix.SYS_WRITE, fd) })
}

// wait blocks until the doorbell has been rung at least once since the last wait, or is closed.
func (b doorbell) wait() error {
	return b.raw.Read(func(fd uintptr) (rung bool) { return useCounter(unix.SYS_READ, fd) == 0 })
}

// useCounter adds one to an eventfd's counter, or reads and clears it. The call bypasses Go's scheduler, which would otherwise
// wake its monitor thread each time that an idle process has a little work. It relies on the peer to leave the descriptor
// non-blocking, which is no further trust: that peer can write all of the node's memory.
func useCounter(call, fd uintptr) unix.Errno {
	count := uint64(1)
	_, _, errno := unix.RawSyscall(call, fd, uintptr(unsafe.Pointer(&count)), unsafe.Sizeof(count))
	return errno
}
