package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/fork"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// SocketPrefix starts the name of every node's socket. The "@" makes the name abstract, so it has no file and is
// visible only within one network namespace.
const SocketPrefix = "@remotedram/"

// Conn is the client's end of the path. It implements [transport.Conn] and [transport.Mapped].
type Conn struct {
	space
	socket            *net.UnixConn
	mappings          []*memory.Mapping
	ring              ring
	requests, replies doorbell
	// pins has a third mapping of the node's memory, which only devices copy from and to. Users get slices of the other
	// two, and their own CUDA copies could fail if parts of those were pinned. It is nil until the memory is mapped.
	pins *device.PinCache

	// alive ends when the path fails or is shut down, and its cause says why.
	alive context.Context
	fail  context.CancelCauseFunc
	// watcher waits for the goroutine that watches the socket, and waker for the one that runs wakeCallers.
	watcher, waker sync.WaitGroup
	// wake has a channel for each slot, on which the slot's caller sleeps.
	wake [transport.Slots]chan struct{}

	// sendMu guards sent, the number of requests so far, and makes callers fill the queue's entries in order.
	sendMu sync.Mutex
	sent   uint64

	// releaseMu serializes the writes of handles to the socket, and guards releaseFailed.
	releaseMu     sync.Mutex
	releaseFailed bool
}

// Dial connects to a node's socket and maps its memory, which has size bytes. It fails unless the process that listens
// on the socket runs as user. ctx limits only the dialing.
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
	err = checkNodeUser(c.socket, user)
	if err == nil {
		err = c.mapMemory(secret, size)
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
	c.watcher.Go(func() { c.fail(watchSocket(c.socket)) })
	c.waker.Go(c.wakeCallers)
	return c, nil
}

// mapMemory sends the secret, receives the node's descriptors, and maps the node's memory and the ring. After an error
// the caller must call Close, which frees whatever was set up.
func (c *Conn) mapMemory(secret transport.Secret, size uint64) error {
	if _, err := c.socket.Write(secret[:]); err != nil {
		return err
	}
	// Forks are delayed until the memfds are closed and the mappings are marked as not inherited, or a child would
	// keep the node's memory. Wait for the node's answer before that, so that no fork has to wait for the node.
	_ = watchSocket(c.socket) // receiveFiles reports any failure.
	defer fork.Delay()()
	fds, err := receiveFiles(c.socket)
	if err != nil {
		return err
	}
	defer unix.Close(fds[0])
	defer unix.Close(fds[1])
	c.requests, c.replies = doorbellOf(fds[2]), doorbellOf(fds[3])
	for _, m := range []struct {
		into     *[]byte
		fd       int
		size     uint64
		writable bool
	}{
		{&c.readOnly, fds[0], size, false},
		{&c.writable, fds[0], size, true},
		{(*[]byte)(&c.ring), fds[1], ringSize, true},
	} {
		mapping, err := memory.MapFile(m.fd, m.size, m.writable)
		if err != nil {
			return err
		}
		c.mappings = append(c.mappings, mapping)
		*m.into = mapping.Bytes
	}
	c.pins = device.NewPinCache(c.mapForPins(fds[0], size))
	return nil
}

// mapForPins maps the node's memory once more, or returns nil. Pins only make a device's copies faster, so they do not get
// address space that is limited.
func (c *Conn) mapForPins(fd int, size uint64) []byte {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_AS, &limit) // It fails only for wrong arguments.
	if limit.Cur != unix.RLIM_INFINITY {
		return nil
	}
	mapping, err := memory.MapFile(fd, size, true)
	if err != nil {
		return nil
	}
	c.mappings = append(c.mappings, mapping)
	return mapping.Bytes
}

// receiveFiles reads the message of [Link.sendFiles]. It returns the descriptors of the node's memory, the ring, the
// request doorbell and the reply doorbell, in that order. The caller owns them.
func receiveFiles(socket *net.UnixConn) ([]int, error) {
	const count = 4
	version, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4*count))
	_, n, _, _, err := socket.ReadMsgUnix(version, control)
	if err != nil {
		return nil, fmt.Errorf("receive shared memory: %w", err)
	}
	if version[0] == refusedUser && n == 0 {
		return nil, fmt.Errorf("%w: the node shares no memory with user %d; see its --shm-users", kvstore.ErrDenied, os.Geteuid())
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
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

// wakeCallers runs until Close. The doorbell does not say which slots have replies, so it looks at each.
func (c *Conn) wakeCallers() {
	_ = c.replies.listen(func() error {
		for slot, wake := range c.wake {
			if c.ring.replyWord(slot).Load() != 0 {
				parallel.Wake(wake)
			}
		}
		return nil
	})
}

// Slots implements [transport.Conn].
func (c *Conn) Slots() int { return transport.Slots }

// FrameSize implements [transport.Conn].
func (c *Conn) FrameSize() int { return frameSize }

// Buffer implements [transport.Conn].
func (c *Conn) Buffer(slot int) []byte { return c.ring.request(slot) }

// Send implements [transport.Conn].
func (c *Conn) Send(slot int, frame []byte) error {
	if c.alive.Err() != nil {
		return context.Cause(c.alive)
	}
	c.ring.replyWord(slot).Store(0)
	c.sendMu.Lock()
	c.ring.entry(c.sent).Store(packEntry(c.sent, slot, len(frame)))
	c.sent++
	c.sendMu.Unlock()
	// The loads keep the usual case free of writes to words that the node reads.
	if due := c.ring.requestDue(); due.Load() != 0 {
		due.Store(0)
	}
	// Only the caller that clears the flag rings.
	if asleep := c.ring.nodeAsleep(); asleep.Load() != 0 && asleep.Swap(0) != 0 {
		c.requests.ring()
	}
	return nil
}

// maxAnnounced is the longest write that the node stays awake for. After a longer one, its wake-up counts for little.
const maxAnnounced = 16 << 20

// Write implements [transport.Memory]. A commit mostly follows, so it announces a request, and the node goes on spinning for that.
func (c *Conn) Write(ctx context.Context, pieces []transport.Piece) error {
	var bytes int
	for _, piece := range pieces {
		bytes += len(piece.Buf)
	}
	if bytes <= maxAnnounced && !transport.Crowded() && !transport.Copying() {
		c.ring.requestDue().Store(1)
	}
	return c.transfer(ctx, pieces, true)
}

// Receive implements [transport.Conn].
func (c *Conn) Receive(ctx context.Context, slot int) ([]byte, error) {
	var word uint32
	arrived := func() bool {
		word = c.ring.replyWord(slot).Load()
		return word != 0
	}
	if !transport.ClientSpinner.SpinUnlessCrowded(arrived) {
		// Announce the sleep before checking again, so that the node cannot miss it.
		c.ring.callersAsleep().Add(1)
		defer c.ring.callersAsleep().Add(^uint32(0))
		for !arrived() {
			select {
			case <-c.wake[slot]:
			case <-ctx.Done():
				return nil, ctx.Err()
			case <-c.alive.Done():
				// A reply that came before the failure still counts.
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

// Discard implements [transport.Conn].
func (c *Conn) Discard(int) {}

// Memory implements [transport.Conn].
func (c *Conn) Memory() transport.Memory { return c }

// ShutDown implements [transport.Conn].
func (c *Conn) ShutDown() { c.fail(transport.ErrShutDown) }

// Close implements [transport.Conn]. It unpins the memory, unmaps it, and only then closes the socket, because the node
// takes the closed socket as proof that this client can no longer write.
func (c *Conn) Close() {
	_ = c.requests.Close()
	_ = c.replies.Close()
	c.waker.Wait() // it reads the ring
	if c.pins != nil {
		c.pins.Close()
	}
	for _, m := range c.mappings {
		_ = m.Close()
	}
	_ = c.socket.Close()
	c.watcher.Wait()
}
