package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport"
)

// Link is the node's end.
type Link struct {
	socket  *net.UnixConn
	spaceFD int
}

// Greet reads a new client's secret. It returns the link that will pass that
// client spaceFD, if the node then has it serve.
func Greet(socket *net.UnixConn, spaceFD int, timeout time.Duration) (*Link, transport.Secret, error) {
	var secret transport.Secret
	_ = socket.SetReadDeadline(time.Now().Add(timeout))
	if _, err := io.ReadFull(socket, secret[:]); err != nil {
		return nil, secret, err
	}
	return &Link{socket: socket, spaceFD: spaceFD}, secret, socket.SetReadDeadline(time.Time{})
}

// Serve implements [transport.Link].
func (l *Link) Serve(ctx context.Context, handle transport.Handler) error {
	requests, err := newBell()
	if err != nil {
		return err
	}
	defer requests.Close()
	replies, err := newBell()
	if err != nil {
		return err
	}
	defer replies.Close()
	shared, err := l.share(requests, replies)
	if err != nil {
		return err
	}
	defer shared.Close()

	ctx, cancel := context.WithCancelCause(ctx)
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		cancel(watch(l.socket))
	}()
	context.AfterFunc(ctx, func() { _ = requests.Close() })
	cancel(serve(ctx, shared.Bytes, requests, replies, handle))
	_ = l.socket.SetReadDeadline(time.Now())
	<-watched
	return context.Cause(ctx)
}

func (l *Link) share(requests, replies bell) (*memory.Mapping, error) {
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

func serve(ctx context.Context, r ring, requests, replies bell, handle transport.Handler) error {
	var late transport.DeferredSender
	defer late.Close()
	publish := func(slot int, reply []byte) {
		r.replied(slot).Store(uint32(len(reply)) + 1)
		if r.callersAsleep().Load() != 0 {
			replies.ring()
		}
	}
	for n := uint64(0); ctx.Err() == nil; n++ {
		var word uint32
		arrived := func() bool {
			word = r.entry(n).Load()
			return uint8(word>>lapShift) != lapOf(n)-1
		}
		for !transport.NodeSpinner.Spin(arrived) {
			if r.nodeAsleep().Store(1); !arrived() {
				if err := requests.wait(); err != nil {
					return err
				}
			}
			r.nodeAsleep().Store(0)
		}
		lap, slot, length := unpackEntry(word)
		if lap != lapOf(n) || length > frameSize {
			return errGarbage
		}
		reply, later, err := handle(r.request(slot)[:length], r.reply(slot), nil)
		if later != nil {
			err = late.Go(later, func(answer []byte) { publish(slot, append(r.reply(slot), answer...)) })
		} else if err == nil {
			publish(slot, reply)
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}
