package shm

import (
	"cmp"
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

// ring wakes the listener, and never blocks.
//
// The call bypasses Go's scheduler, which would otherwise wake its monitor thread each time that an idle process has a little
// work. It relies on the peer to leave the descriptor non-blocking and its counter far from full. That is no further trust, since
// that peer can write all of the node's memory.
func (b doorbell) ring() {
	_ = b.raw.Control(func(fd uintptr) {
		count := uint64(1)
		_, _, _ = unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&count)), unsafe.Sizeof(count))
	})
}

// listen calls work now, and again after each ring that has come since the start of its last call. It returns once work fails or
// the doorbell is closed. Close waits for a call of work that is under way.
//
// It never reads the counter, which saves two system calls for each ring. Go's poller is edge-triggered, so it sees each write.
func (b doorbell) listen(work func() error) error {
	var failure error
	err := b.raw.Read(func(uintptr) (done bool) {
		failure = work()
		return failure != nil
	})
	return cmp.Or(failure, err)
}
