package shm

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/kvstore"
)

// Peer returns the process at the other end of a socket, as the kernel knows it.
func Peer(socket *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	failure := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, errors.Join(failure, err)
}

// refusedUser stands in place of a ring's version.
const refusedUser = 0xff

// Refuse tells the client that its user gets no shared memory.
func (l *Link) Refuse() { _, _ = l.socket.Write([]byte{refusedUser}) }

func errRefusedUser() error {
	return fmt.Errorf("%w: the node shares no memory with user %d; see its --shm-users", kvstore.ErrDenied, os.Geteuid())
}

// checkNode keeps a session's secret from whoever else has taken the socket's name, on a host that is not the node's.
func checkNode(socket *net.UnixConn, user uint32) error {
	peer, err := Peer(socket)
	if err == nil && peer.Uid != user {
		return fmt.Errorf("the node's socket belongs to user %d here, not to the node's user %d", peer.Uid, user)
	}
	return err
}
