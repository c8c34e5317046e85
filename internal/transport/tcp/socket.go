package tcp

import (
	"cmp"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

// Socket is a TCP connection that may come to carry this path. It lies below any TLS, so it must be made before the
// protocol is known. Until the path takes it over, it only passes calls on.
//
// It exists because crypto/tls and net.Conn can only block. Once it is taken over, its reads can spin and be cancelled,
// and what TLS writes is collected, for the path to send when and how it chooses.
//
// Its system calls bypass Go's scheduler, which would otherwise wake a thread for each that takes over 20 µs. That is
// sound because none waits for the peer: each only copies, as a call of copy would.
type Socket struct {
	// Conn is what is closed. It is tcp, or a wrapper around that.
	net.Conn
	tcp *net.TCPConn
	// raw is nil until the path takes the socket over.
	raw syscall.RawConn

	// One goroutine at a time may read, and one may write.
	reading reading
	writing writing
	// stint is the reader's. Only bulk connections have writes that wait, and there the reader makes those too.
	stint transport.Stint

	// sealedMu guards sealed, which has the records that TLS has written and the path has not taken yet.
	sealedMu sync.Mutex
	sealed   []byte
}

// NewSocket returns the socket for conn, which is tcp itself or a wrapper around it.
func NewSocket(conn net.Conn, tcp *net.TCPConn) *Socket { return &Socket{Conn: conn, tcp: tcp} }

// writing is the state of a write that does not wait. It is kept here, with its function, so that a write allocates nothing.
type writing struct {
	from []byte
	n    int
	err  error
	step func(fd uintptr)
}

// takeOver gives the socket to the path, and clears its deadlines. If the peer's host acknowledges nothing for timeout,
// the connection fails. Without that, a connection that a firewall has dropped would hang for a quarter of an hour.
func (s *Socket) takeOver(timeout time.Duration) error {
	raw, err := s.tcp.SyscallConn()
	if err != nil {
		return err
	}
	s.raw = raw
	s.reading = reading{step: s.readStep, ready: s.receive}
	s.reading.spin = func(ready func() bool) bool { return ready() }
	s.writing.step = s.writeStep
	err = raw.Control(func(fd uintptr) {
		// A sandbox may lack the option, and only the time to notice a failure depends on it.
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(timeout, time.Hour).Milliseconds()))
	})
	return errors.Join(err, s.SetDeadline(time.Time{}))
}

// result returns what a raw system call has returned as a count and an error.
func result(n, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// Write implements [net.Conn]. Once the path has the socket, only TLS calls it, and its bytes wait for takeSealed.
func (s *Socket) Write(p []byte) (int, error) {
	if s.raw == nil {
		return s.Conn.Write(p)
	}
	s.sealedMu.Lock()
	defer s.sealedMu.Unlock()
	s.sealed = append(roomFor(s.sealed, len(p)), p...)
	return len(p), nil
}

// takeSealed returns what TLS has written since the last call. It takes spare over, as the buffer for more.
func (s *Socket) takeSealed(spare []byte) []byte {
	s.sealedMu.Lock()
	defer s.sealedMu.Unlock()
	sealed := s.sealed
	s.sealed = emptied(spare)
	return sealed
}

// tryWrite sends as much of p as the kernel takes at once, and returns the rest.
func (s *Socket) tryWrite(p []byte) (rest []byte, err error) {
	w := &s.writing
	w.from = p
	err = s.raw.Control(w.step)
	w.from = nil
	if err == nil && w.err != nil && !errors.Is(w.err, unix.EAGAIN) {
		err = w.err
	}
	if err != nil {
		return nil, err
	}
	return p[w.n:], nil
}

func (s *Socket) writeStep(fd uintptr) {
	w := &s.writing
	w.n, w.err = result(unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(unsafe.SliceData(w.from))), uintptr(len(w.from)), unix.MSG_NOSIGNAL, 0, 0))
}

// writeAll sends the parts one after another, and waits until the kernel has them all. It changes parts.
func (s *Socket) writeAll(parts ...[]byte) error {
	var total int
	for _, part := range parts {
		total += len(part)
	}
	vectors := make([]unix.Iovec, len(parts))
	return s.sendAll(total, func(fd uintptr, _ int) (int, error) {
		for i, part := range parts {
			vectors[i].Base = unsafe.SliceData(part)
			vectors[i].SetLen(len(part))
		}
		message := unix.Msghdr{Iov: &vectors[0]}
		message.SetIovlen(len(vectors))
		sent, err := result(unix.RawSyscall(unix.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL))
		for i, left := 0, sent; left > 0; i++ {
			n := min(left, len(parts[i]))
			parts[i], left = parts[i][n:], left-n
		}
		return sent, err
	})
}

// sendFile sends length bytes of a file that is in memory, from offset on, without copying them.
func (s *Socket) sendFile(file int, offset int64, length int) error {
	return s.sendAll(length, func(fd uintptr, left int) (int, error) {
		return result(unix.RawSyscall6(unix.SYS_SENDFILE, fd, uintptr(file), uintptr(unsafe.Pointer(&offset)), uintptr(left), 0, 0))
	})
}

// sendAll repeats a system call until it has sent length bytes in all, and sleeps whenever the socket is full.
func (s *Socket) sendAll(length int, send func(fd uintptr, left int) (int, error)) error {
	var failure error
	err := s.raw.Write(func(fd uintptr) (done bool) {
		for length > 0 && failure == nil {
			s.stint.Continue()
			n, err := send(fd, length)
			switch {
			case errors.Is(err, unix.EAGAIN):
				s.stint.End()
				return false
			case errors.Is(err, unix.EINTR):
			case err != nil:
				failure = err
			case n == 0:
				failure = io.ErrShortWrite
			default:
				length -= n
			}
		}
		return true
	})
	return cmp.Or(failure, err)
}

// roundTrip returns the shortest round trip that the kernel has seen on the connection, or 0 if it does not say.
func (s *Socket) roundTrip() (shortest time.Duration) {
	_ = s.raw.Control(func(fd uintptr) {
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			shortest = time.Duration(info.Min_rtt) * time.Microsecond
		}
	})
	return shortest
}
