//go:build ucx

package binding

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

// sleeper lets one goroutine sleep until a worker's event descriptor is readable.
//
// Go's poller watches a descriptor for as long as it is open. Over TCP each packet would then wake a thread, also while
// a caller polls the worker, and that thread would take a processor from the callers. So Go's poller gets an epoll
// instance instead, which watches the descriptor only during a sleep.
type sleeper struct {
	// watched is a copy of the worker's descriptor, so that it stays valid after the worker is destroyed.
	watched int
	// epoll is the epoll instance. file and raw are the same, as Go's poller knows it.
	epoll int
	file  *os.File
	raw   syscall.RawConn
}

// newSleeper returns a sleeper for a descriptor, which stays the caller's.
func newSleeper(descriptor int) (*sleeper, error) {
	watched, err := unix.FcntlInt(uintptr(descriptor), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, errors.Join(err, unix.Close(watched))
	}
	_ = unix.SetNonblock(epoll, true) // os.NewFile adds only a non-blocking descriptor to the poller.
	s := &sleeper{watched: watched, epoll: epoll, file: os.NewFile(uintptr(epoll), "ucx-events")}
	s.raw, _ = s.file.SyscallConn() // It fails only for a nil file.
	err = unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, watched, new(unix.EpollEvent))
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// prepare undoes earlier calls of interrupt.
func (s *sleeper) prepare() { _ = s.file.SetReadDeadline(time.Time{}) }

// sleep returns once the descriptor is readable, or interrupt has been called since prepare.
func (s *sleeper) sleep() {
	s.watchFor(unix.EPOLLIN)
	defer s.watchFor(0)
	_ = s.raw.Read(func(epoll uintptr) bool { return transport.Poll(epoll, unix.POLLIN) })
}

// interrupt ends a sleep, by setting a read deadline in the past. Any goroutine may call it.
func (s *sleeper) interrupt() { _ = s.file.SetReadDeadline(time.Unix(0, 1)) }

func (s *sleeper) watchFor(events uint32) {
	// It cannot fail, since both descriptors are open and one watches the other.
	_ = unix.EpollCtl(s.epoll, unix.EPOLL_CTL_MOD, s.watched, &unix.EpollEvent{Events: events})
}

func (s *sleeper) close() {
	_ = s.file.Close()
	_ = unix.Close(s.watched)
}
