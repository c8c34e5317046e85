package tcp

import (
	"cmp"
	"context"
	"io"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// reading is the state of the read under way. It is kept here, with its functions, so that a read allocates nothing.
type reading struct {
	// spin polls before a read sleeps, and reports whether ready has returned true. It must call ready at least once,
	// unless drained is set.
	spin func(ready func() bool) bool
	// ctx, unless it is nil, interrupts a read that sleeps.
	ctx context.Context
	// watched is the Done channel of the context whose end will interrupt reads, until unwatch is called. The watch outlasts
	// its read, because a caller's next call mostly has the same context.
	watched <-chan struct{}
	unwatch func() bool
	// inLoop is set during [Socket.readLoop]. drained is then whether the latest read has taken all that had arrived.
	inLoop, drained bool
	// muted is whether [Socket.mute] is in effect. misses counts the tries in a row that have found nothing.
	muted  bool
	misses int

	fd        uintptr
	into      []byte
	n         int
	err       error
	mustSleep bool

	step  func(fd uintptr) bool
	ready func() bool
}

// errNothingYet is the result of a read in [Socket.readLoop] that has found no bytes. It is a timeout, after which TLS can go on.
var errNothingYet error = os.ErrDeadlineExceeded

// Read implements [net.Conn]. It may fail with a timeout, after which TLS can go on. It does so once reading.ctx has ended,
// but also for the end of an earlier read's context.
func (s *Socket) Read(p []byte) (int, error) {
	if s.raw == nil {
		return s.Conn.Read(p)
	}
	r := &s.reading
	r.into, r.mustSleep = p, false
	var err error
	if !r.inLoop {
		err = s.raw.Read(r.step)
	} else if !s.poll() {
		err = errNothingYet
	}
	r.into = nil
	switch {
	case err != nil && r.ctx != nil:
		s.stopWatching()
		_ = s.SetReadDeadline(time.Time{})
		return 0, err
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
	if s.poll() {
		return true
	}
	r.mustSleep = true
	if r.ctx != nil && r.ctx.Done() != nil && r.ctx.Done() != r.watched {
		s.stopWatching()
		r.watched = r.ctx.Done()
		r.unwatch = context.AfterFunc(r.ctx, func() { _ = s.SetReadDeadline(time.Unix(1, 0)) })
	}
	return false
}

// poll tries the read for as long as spinning pays, and reports whether it has a result. If not, the reader may sleep.
func (s *Socket) poll() bool {
	r := &s.reading
	r.misses = 0
	if r.spin(r.ready) {
		s.stint.Continue()
		return true
	}
	s.stint.End()
	r.misses = 0
	if !r.muted {
		return false
	}
	s.mute(false)
	return r.ready() // Before Linux 4.18, nothing signals the bytes that have arrived while the socket was muted.
}

const (
	// A reader that has missed missesToMute times in a row is spinning. One that is about to sleep tries at most twice.
	missesToMute = 3
	// mutedBelow is less than a socket's first receive window, so muting changes none of its buffers.
	mutedBelow = 48 << 10
)

// mute stops or resumes the kernel's signals of short messages. Each signal wakes the thread that sleeps in Go's poller, even if
// no goroutine waits for the socket. For a reader that spins that is of no use, and it takes about as long as the rest of a
// round trip. The socket stays muted between reads, since the next is likely to spin too.
func (s *Socket) mute(on bool) {
	lowWater := 1
	if on {
		lowWater = mutedBelow
	}
	// Where the option is missing, both calls fail, and the socket always signals.
	_ = unix.SetsockoptInt(int(s.reading.fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, lowWater)
	s.reading.muted = on
}

// stopWatching ends the watch on a context, if there is one.
func (s *Socket) stopWatching() {
	if r := &s.reading; r.watched != nil {
		r.unwatch()
		r.watched, r.unwatch = nil, nil
	}
}

// readLoop calls work now, and again whenever bytes have arrived, until it returns an error. Reads within work never sleep:
// work returns nil once one has failed with errNothingYet.
//
// This saves a system call for each request. Go's poller forgets at the start of each read whether bytes have arrived, so a
// read must first try, mostly in vain. Within one long read it remembers. The loop may miss an end of the stream that has
// arrived together with the last bytes, so its owner must have another way to learn of that, as a session has.
func (s *Socket) readLoop(work func() error) error {
	r := &s.reading
	var failure error
	err := s.raw.Read(func(fd uintptr) (done bool) {
		r.fd, r.inLoop, r.drained = fd, true, false
		failure = work()
		return failure != nil
	})
	return cmp.Or(failure, peerGone(err))
}

// receive reads what has arrived, and reports whether there was anything, or an error.
func (s *Socket) receive() bool {
	r := &s.reading
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, r.fd, uintptr(unsafe.Pointer(unsafe.SliceData(r.into))), uintptr(len(r.into)), 0, 0, 0)
	r.n, r.err = result(n, 0, errno)
	r.drained = r.inLoop && r.n < len(r.into)
	if errno != unix.EAGAIN {
		return true
	}
	r.misses++
	if r.misses == missesToMute && !r.muted && !r.mustSleep {
		s.mute(true)
	}
	return false
}
