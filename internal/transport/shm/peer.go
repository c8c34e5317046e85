package shm

import (
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"
)

// Peer returns the kernel's record of the process at the other end of a socket.
func Peer(socket *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	failure := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, errors.Join(failure, err)
}

// refusedUser is sent in place of the ring's version to a client whose user may not map the node's memory.
const refusedUser = 0xff

// Refuse tells the client that its user may not map the node's memory. Call it instead of [Link.Serve].
func (l *Link) Refuse() { _, _ = l.socket.Write([]byte{refusedUser}) }

// checkNodeUser fails unless the socket's listener runs as the node's user. On any host but the node's, anyone could
// take the abstract name, and would then be sent the session's secret.
func checkNodeUser(socket *net.UnixConn, user uint32) error {
	peer, err := Peer(socket)
	if err == nil && peer.Uid != user {
		return fmt.Errorf("the node's socket belongs to user %d here, not to the node's user %d", peer.Uid, user)
	}
	return err
}
