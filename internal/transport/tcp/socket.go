package tcp

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Socket is a TCP connection that may come to carry this path. It lies below any TLS, so it must be made before the
// protocol is known. Until the path takes it over, it only passes calls on.
//
// It exists because crypto/tls and net.Conn can only block. Once it is taken over, its reads can spin and be cancelled,
// and what TLS writes is collected, for the path to send when and how it chooses.
type Socket struct {
	// Conn is what is closed. It is tcp, or a wrapper around that.
	net.Conn
	tcp *net.TCPConn
	// raw is nil until the path takes the socket over.
	raw syscall.RawConn
	// forPayloads says that reads may be long, or fault on a user's pages. Go's scheduler must then know of them. Other
	// reads and writes skip the scheduler, which would otherwise wake more threads than the calls are worth.
	forPayloads bool

	// One goroutine at a time may read, and one may write.
	reading reading
	writing writing

	// sealedMu guards sealed, which has the records that TLS has written and the path has not taken yet.
	sealedMu sync.Mutex
	sealed   []byte
}

// NewSocket returns the socket for conn, which is tcp itself or a wrapper around it.
func NewSocket(conn net.Conn, tcp *net.TCPConn) *Socket { return &Socket{Conn: conn, tcp: tcp} }

// reading is the state of the read under way. It is kept here, with its functions, so that a read allocates nothing.
type reading struct {
	// ctx interrupts a read that has to sleep. spin polls before that, and reports whether ready has returned true.
	ctx  context.Context
	spin func(ready func() bool) bool

	fd        uintptr
	into      []byte
	n         int
	err       error
	mustSleep bool
	// stopWatching ends the watch on ctx, if there is one. It returns false if interrupted is or will be signalled.
	stopWatching func() bool
	interrupted  chan struct{}

	step  func(fd uintptr) bool
	ready func() bool
}

// writing is the same for a write that does not wait.
type writing struct {
	from []byte
	n    int
	err  error
	step func(fd uintptr)
}

// takeOver gives the socket to the path, and clears its deadlines. If the peer's host acknowledges nothing for timeout,
// the connection fails. Without that, a connection that a firewall has dropped would hang for a quarter of an hour.
func (s *Socket) takeOver(forPayloads bool, timeout time.Duration) error {
	raw, err := s.tcp.SyscallConn()
	if err != nil {
		return err
	}
	s.raw, s.forPayloads = raw, forPayloads
	s.reading = reading{ctx: context.Background(), interrupted: make(chan struct{}, 1), step: s.readStep, ready: s.receive}
	s.reading.spin = func(ready func() bool) bool { return ready() }
	s.writing.step = s.writeStep
	err = raw.Control(func(fd uintptr) {
		// A sandbox may lack the option, and only the time to notice a failure depends on it.
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(timeout, time.Hour).Milliseconds()))
	})
	return errors.Join(err, s.SetDeadline(time.Time{}))
}

// Read implements [net.Conn]. If reading.ctx ends while it sleeps, it fails with a timeout, after which TLS can go on.
func (s *Socket) Read(p []byte) (int, error) {
	if s.raw == nil {
		return s.Conn.Read(p)
	}
	r := &s.reading
	r.into, r.mustSleep = p, false
	err := s.raw.Read(r.step)
	r.into = nil
	if r.stopWatching != nil && !r.stopWatching() {
		<-r.interrupted
		_ = s.SetReadDeadline(time.Time{})
	}
	r.stopWatching = nil
	switch {
	case err != nil:
		return 0, err
	case r.err != nil:
		return 0, r.err
	case r.n == 0 && len(p) > 0:
		return 0, io.EOF
	default:
		return r.n, nil
	}
}

// readStep tries the read, and reports whether it has a result. If not, Go's poller calls it again once there are bytes.
func (s *Socket) readStep(fd uintptr) bool {
	r := &s.reading
	r.fd = fd
	if r.mustSleep {
		return r.ready()
	}
	if r.spin(r.ready) {
		return true
	}
	r.mustSleep = true
	if r.ctx.Done() != nil {
		r.stopWatching = context.AfterFunc(r.ctx, func() {
			_ = s.SetReadDeadline(time.Unix(1, 0))
			r.interrupted <- struct{}{}
		})
	}
	return false
}

// receive reads what has arrived, and reports whether there was anything, or an error.
func (s *Socket) receive() bool {
	r := &s.reading
	if s.forPayloads {
		r.n, r.err = unix.Read(int(r.fd), r.into)
	} else {
		r.n, r.err = briefCall(unix.SYS_RECVFROM, r.fd, r.into, 0)
	}
	return !errors.Is(r.err, unix.EAGAIN)
}

// briefCall makes the system call recvfrom or sendto, without telling Go's scheduler. The socket never blocks.
func briefCall(number, fd uintptr, p []byte, flags uintptr) (int, error) {
	n, _, errno := unix.RawSyscall6(number, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), flags, 0, 0)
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
	s.sealed = append(s.sealed, p...)
	return len(p), nil
}

// takeSealed returns what TLS has written since the last call. It keeps spare as the buffer for more.
func (s *Socket) takeSealed(spare []byte) []byte {
	s.sealedMu.Lock()
	defer s.sealedMu.Unlock()
	sealed := s.sealed
	s.sealed = spare[:0]
	return sealed
}

// tryWrite sends as much of p as the kernel takes at once, and returns the rest.
func (s *Socket) tryWrite(p []byte) (rest []byte, err error) {
	w := &s.writing
	w.from = p
	err = s.raw.Control(w.step)
	w.from = nil
	if err == nil && !errors.Is(w.err, unix.EAGAIN) {
		err = w.err
	}
	if err != nil {
		return nil, err
	}
	return p[w.n:], nil
}

func (s *Socket) writeStep(fd uintptr) {
	w := &s.writing
	w.n, w.err = briefCall(unix.SYS_SENDTO, fd, w.from, unix.MSG_NOSIGNAL)
}

// sendFile sends length bytes of a file, from offset on, without copying them.
func (s *Socket) sendFile(file int, offset int64, length int) error {
	var failure error
	err := s.raw.Write(func(fd uintptr) (done bool) {
		for length > 0 && failure == nil {
			n, err := unix.Sendfile(int(fd), file, &offset, length)
			switch {
			case errors.Is(err, unix.EAGAIN):
				return false
			case errors.Is(err, unix.EINTR):
			case err != nil:
				failure = err
			case n == 0:
				failure = io.ErrUnexpectedEOF
			default:
				length -= n
			}
		}
		return true
	})
	return errors.Join(err, failure)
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
