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

const (
	giveBackTime = time.Second
	// maxGivenBack is well above what a session can hold. It bounds the cost of a flood.
	maxGivenBack = 1 << 20
)

// watch returns why a socket, which is silent while its session lasts, was not.
// It leaves the bytes for [Link.Fence].
func watch(socket *net.UnixConn) error {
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

// GiveBack implements [transport.Mapped].
func (c *Conn) GiveBack(handles []uint64) {
	c.givingBack.Lock()
	defer c.givingBack.Unlock()
	// After half a handle, the node would misread the next.
	if !c.giveBackFailed {
		_ = c.socket.SetWriteDeadline(time.Now().Add(giveBackTime))
		c.giveBackFailed = binary.Write(c.socket, binary.LittleEndian, handles) != nil
	}
}

// Fence implements [transport.Link]. It waits for the client to close the socket.
func (l *Link) Fence(ctx context.Context, givenBack func(handle uint64)) {
	defer l.socket.Close()
	_ = l.socket.CloseWrite()
	_ = l.socket.SetReadDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = l.socket.Close() })()
	handles := bufio.NewReader(io.LimitReader(l.socket, 8*maxGivenBack))
	for handle := uint64(0); binary.Read(handles, binary.LittleEndian, &handle) == nil; {
		givenBack(handle)
	}
	if raw, err := l.socket.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool { return transport.Poll(fd, unix.POLLRDHUP) })
	}
}
