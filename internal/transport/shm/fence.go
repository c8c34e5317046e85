package shm

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

// Fencing. When a session ends, the client may still have the node's memory mapped, and its user may still have
// views into it. So the node keeps the session's pins and reservations in quarantine:
//
//  1. The node shuts down its writing side of the socket, which tells the client that the session has ended.
//  2. As the user finishes with each view, the client writes its handle to the socket, as 8 little-endian bytes.
//     The node releases that handle at once.
//  3. When nothing is in use, the client unmaps the memory and closes the socket. The node releases the rest.
//
// If the client dies, the kernel closes the socket. If it is only stopped, the memory stays in quarantine.

const (
	// releaseTimeout bounds a write of handles, which could otherwise block on a frozen node.
	releaseTimeout = time.Second
	// maxReleasedHandles is well above the number of handles that a session can have. It bounds the work that a faulty
	// client can cause.
	maxReleasedHandles = 1 << 20
)

// watchSocket blocks until the socket is readable, and returns the error that this means for a running session, whose
// socket should be silent. It only peeks, so any bytes stay for the next reader, such as [Link.Fence].
func watchSocket(socket *net.UnixConn) error {
	var n int
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool {
			n, _, err = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
			return !errors.Is(err, unix.EAGAIN)
		})
	}
	if n <= 0 {
		return transport.ErrPeerGone
	}
	return errors.New("garbage on the shared-memory socket")
}

// ReleaseHandles implements [transport.Mapped].
func (c *Conn) ReleaseHandles(handles []uint64) {
	c.releaseMu.Lock()
	defer c.releaseMu.Unlock()
	// A failed write may have sent part of a handle, and the node would then misread every later one.
	if !c.releaseFailed {
		_ = c.socket.SetWriteDeadline(time.Now().Add(releaseTimeout))
		c.releaseFailed = binary.Write(c.socket, binary.LittleEndian, handles) != nil
	}
}

// Fence implements [transport.Link]. It releases the handles that the client sends, and waits for the client to close
// the socket.
func (l *Link) Fence(ctx context.Context, release func(handle uint64)) {
	defer l.socket.Close()
	_ = l.socket.CloseWrite()
	_ = l.socket.SetReadDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = l.socket.Close() })()
	handles := bufio.NewReader(io.LimitReader(l.socket, 8*maxReleasedHandles))
	for handle := uint64(0); binary.Read(handles, binary.LittleEndian, &handle) == nil; {
		release(handle)
	}
	// The loop also ends at the limit on handles, which proves nothing. Only the client's hang-up does.
	if raw, err := l.socket.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool { return transport.Poll(fd, unix.POLLRDHUP) })
	}
}
