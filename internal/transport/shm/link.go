package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport"
)

// Link is the node's end of the path. It implements [transport.Link].
type Link struct {
	socket  *net.UnixConn
	spaceFD int
}

// Accept reads the session's secret from a new connection, within timeout. spaceFD is the memfd of the node's memory.
// The client receives it only in [Link.Serve], so the node can check the secret and the client's user first.
func Accept(socket *net.UnixConn, spaceFD int, timeout time.Duration) (*Link, transport.Secret, error) {
	var secret transport.Secret
	_ = socket.SetReadDeadline(time.Now().Add(timeout))
	if _, err := io.ReadFull(socket, secret[:]); err != nil {
		return nil, secret, err
	}
	return &Link{socket: socket, spaceFD: spaceFD}, secret, socket.SetReadDeadline(time.Time{})
}

// Serve implements [transport.Link]. It sends the client the node's memory and a new ring, and then serves that ring.
func (l *Link) Serve(ctx context.Context, handler transport.Handler) error {
	requests, err := newDoorbell()
	if err != nil {
		return err
	}
	defer requests.Close()
	replies, err := newDoorbell()
	if err != nil {
		return err
	}
	defer replies.Close()
	shared, err := l.sendFiles(requests, replies)
	if err != nil {
		return err
	}
	defer shared.Close()

	// The session ends when anything happens on the socket. Closing the doorbell then wakes serveRing, if it sleeps.
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() { cancel(watchSocket(l.socket)) })
	context.AfterFunc(ctx, func() { _ = requests.Close() })
	cancel(serveRing(ctx, shared.Bytes, requests, replies, handler))
	// Stop the watcher, and wait for it, since Fence reads the socket next.
	_ = l.socket.SetReadDeadline(time.Now())
	watcher.Wait()
	return context.Cause(ctx)
}

// sendFiles creates the session's ring and sends the client its four descriptors. It returns the node's mapping of the
// ring, which the caller closes.
func (l *Link) sendFiles(requests, replies doorbell) (*memory.Mapping, error) {
	fd, err := memory.NewFile("remotedram-ring", ringSize)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	shared, err := memory.MapFile(fd, ringSize, true)
	if err != nil {
		return nil, err
	}
	if _, _, err := l.socket.WriteMsgUnix([]byte{ringVersion}, unix.UnixRights(l.spaceFD, fd, requests.fd, replies.fd), nil); err != nil {
		return nil, errors.Join(fmt.Errorf("pass shared memory: %w", err), shared.Close())
	}
	return shared, nil
}
