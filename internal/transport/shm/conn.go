package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/fork"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport"
)

// SocketPrefix starts the name of every node's socket, which is abstract.
const SocketPrefix = "@remotedram/"

// Conn is the client's end.
type Conn struct {
	space
	socket            *net.UnixConn
	mappings          []*memory.Mapping
	ring              ring
	requests, replies bell

	// alive ends when the path fails.
	alive      context.Context
	fail       context.CancelCauseFunc
	background sync.WaitGroup
	wake       [transport.Slots]chan struct{}

	mu   sync.Mutex
	sent uint64

	givingBack     sync.Mutex
	giveBackFailed bool
}

// Dial connects to the socket of a node that runs as user, and maps its memory, of size bytes.
func Dial(ctx context.Context, socket string, user uint32, secret transport.Secret, size uint64) (*Conn, error) {
	// The name comes from the network, and must not lead to some other service.
	if !strings.HasPrefix(socket, SocketPrefix) {
		return nil, fmt.Errorf("%q is not the socket of a node", socket)
	}
	conn, err := fork.Dial(ctx, "unix", socket)
	if err != nil {
		return nil, fmt.Errorf("the node is not on this host, or not in this network namespace: %w", err)
	}
	c := &Conn{socket: conn.(*net.UnixConn)}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	if err = checkNode(c.socket, user); err == nil {
		err = c.attach(secret, size)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	c.alive, c.fail = context.WithCancelCause(context.Background())
	for slot := range c.wake {
		c.wake[slot] = make(chan struct{}, 1)
	}
	c.background.Go(func() { c.fail(watch(c.socket)) })
	c.background.Go(c.wakeCallers)
	return c, nil
}

func (c *Conn) attach(secret transport.Secret, size uint64) error {
	if _, err := c.socket.Write(secret[:]); err != nil {
		return err
	}
	// Until the descriptors are closed and the mappings marked, a forked child would keep the node's memory.
	// The answer is awaited first, so that no fork waits for the node.
	_ = watch(c.socket) // receiveFiles says what has come
	defer fork.Delay()()
	fds, err := receiveFiles(c.socket)
	if err != nil {
		return err
	}
	defer unix.Close(fds[0])
	defer unix.Close(fds[1])
	c.requests, c.replies = bellOf(fds[2]), bellOf(fds[3])
	for _, m := range []struct {
		into     *[]byte
		fd       int
		size     uint64
		writable bool
	}{{&c.readOnly, fds[0], size, false}, {&c.writable, fds[0], size, true}, {(*[]byte)(&c.ring), fds[1], ringSize, true}} {
		mapping, err := memory.MapFile(m.fd, m.size, m.writable)
		if err != nil {
			return err
		}
		c.mappings, *m.into = append(c.mappings, mapping), mapping.Bytes
	}
	return nil
}

func receiveFiles(socket *net.UnixConn) ([]int, error) {
	const count = 4
	version, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4*count))
	_, n, _, _, err := socket.ReadMsgUnix(version, control)
	if err != nil {
		return nil, fmt.Errorf("receive shared memory: %w", err)
	}
	var fds []int
	if version[0] == refusedUser && n == 0 {
		return nil, errRefusedUser()
	} else if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) != count || version[0] != ringVersion {
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
		return nil, errors.New("the node sent no shared memory that this client can use")
	}
	return fds, nil
}

func (c *Conn) wakeCallers() {
	for c.replies.wait() == nil {
		for _, wake := range c.wake {
			parallel.Wake(wake)
		}
	}
}

// FrameSize implements [transport.Conn].
func (c *Conn) FrameSize() int { return frameSize }

// Buffer implements [transport.Conn].
func (c *Conn) Buffer(slot int) []byte { return c.ring.request(slot) }

// Send implements [transport.Conn].
func (c *Conn) Send(slot, n int) error {
	if c.alive.Err() != nil {
		return context.Cause(c.alive)
	}
	c.ring.replied(slot).Store(0)
	c.mu.Lock()
	c.ring.entry(c.sent).Store(packEntry(c.sent, slot, n))
	c.sent++
	c.mu.Unlock()
	if asleep := c.ring.nodeAsleep(); asleep.Load() != 0 && asleep.Swap(0) != 0 {
		c.requests.ring()
	}
	return nil
}

// Receive implements [transport.Conn].
func (c *Conn) Receive(ctx context.Context, slot int) ([]byte, error) {
	var word uint32
	arrived := func() bool {
		word = c.ring.replied(slot).Load()
		return word != 0
	}
	if !transport.ClientSpinner.Spin(arrived) {
		c.ring.callersAsleep().Add(1)
		defer c.ring.callersAsleep().Add(^uint32(0))
		for !arrived() {
			select {
			case <-c.wake[slot]:
			case <-ctx.Done():
				return nil, ctx.Err()
			case <-c.alive.Done():
				if !arrived() {
					return nil, context.Cause(c.alive)
				}
			}
		}
	}
	if word-1 > frameSize {
		c.fail(errGarbage)
		return nil, errGarbage
	}
	return c.ring.reply(slot)[:word-1], nil
}

// Memory implements [transport.Conn].
func (c *Conn) Memory() transport.Memory { return c }

// ShutDown implements [transport.Conn].
func (c *Conn) ShutDown() { c.fail(transport.ErrShutDown) }

// Close implements [transport.Conn]. The socket goes last: it is the fence.
func (c *Conn) Close() {
	for _, m := range c.mappings {
		_ = m.Close()
	}
	_ = c.requests.Close()
	_ = c.replies.Close()
	_ = c.socket.Close()
	c.background.Wait()
}
