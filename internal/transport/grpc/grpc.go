// Package grpc is the path that works everywhere: frames in one gRPC stream.
package grpc

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"google.golang.org/grpc/metadata"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/proto"
)

const (
	frameSize = 520 << 10
	// MaxMessage bounds every gRPC message that a node receives.
	MaxMessage = 1 << 20
	// Window is the flow-control window, which lets all slots be in flight.
	Window = 2 * transport.Slots * frameSize
	// BufferSize is that of a connection's reads and writes.
	BufferSize = 256 << 10
	// SecretHeader is the metadata that names a stream's session.
	SecretHeader = "rdram-secret-bin"
)

var errSlot = errors.New("a frame is too long or names a wrong slot")

func check(frame *proto.Frame) error {
	if frame.GetSlot() >= transport.Slots || len(frame.GetBody()) > frameSize {
		return errSlot
	}
	return nil
}

// Conn is the client's end.
type Conn struct {
	alive      context.Context
	fail       context.CancelCauseFunc
	background sync.WaitGroup
	// outbox keeps Send from waiting on the stream's flow control.
	outbox  chan *proto.Frame
	buffers [transport.Slots][]byte
	replies [transport.Slots]chan []byte
}

// Dial opens a session's stream.
func Dial(ctx context.Context, node proto.NodeClient, secret transport.Secret) (*Conn, error) {
	c := &Conn{outbox: make(chan *proto.Frame, transport.Slots)}
	c.alive, c.fail = context.WithCancelCause(context.Background())
	defer context.AfterFunc(ctx, c.ShutDown)()
	stream, err := node.Exchange(metadata.AppendToOutgoingContext(c.alive, SecretHeader, string(secret[:])))
	if err != nil {
		c.ShutDown()
		return nil, err
	}
	for slot := range c.replies {
		c.replies[slot] = make(chan []byte, 1)
	}
	c.background.Go(func() { c.fail(c.send(stream)) })
	c.background.Go(func() { c.fail(c.receive(stream)) })
	return c, nil
}

func (c *Conn) send(stream proto.Node_ExchangeClient) error {
	for {
		select {
		case <-c.alive.Done():
			return nil
		case frame := <-c.outbox:
			if stream.Send(frame) != nil {
				return transport.ErrPeerGone
			}
		}
	}
}

func (c *Conn) receive(stream proto.Node_ExchangeClient) error {
	for {
		frame, err := stream.Recv()
		if err != nil {
			return fmt.Errorf("%w: %w", transport.ErrPeerGone, err)
		}
		if err := check(frame); err != nil {
			return err
		}
		select {
		case c.replies[frame.GetSlot()] <- frame.GetBody():
		default:
			return errSlot
		}
	}
}

// FrameSize implements [transport.Conn].
func (c *Conn) FrameSize() int { return frameSize }

// Buffer implements [transport.Conn].
func (c *Conn) Buffer(slot int) []byte {
	// After a failure, the sender may still be reading the old buffer.
	if c.buffers[slot] == nil || c.alive.Err() != nil {
		c.buffers[slot] = make([]byte, 0, frameSize)
	}
	return c.buffers[slot]
}

// Send implements [transport.Conn].
func (c *Conn) Send(slot, n int) error {
	if c.alive.Err() == nil {
		select {
		case c.outbox <- &proto.Frame{Slot: uint32(slot), Body: c.buffers[slot][:n]}:
			return nil
		case <-c.alive.Done():
		}
	}
	return context.Cause(c.alive)
}

// Receive implements [transport.Conn].
func (c *Conn) Receive(ctx context.Context, slot int) ([]byte, error) {
	select {
	case reply := <-c.replies[slot]:
		return reply, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-c.alive.Done():
		return nil, context.Cause(c.alive)
	}
}

// Memory implements [transport.Conn].
func (c *Conn) Memory() transport.Memory { return nil }

// ShutDown implements [transport.Conn].
func (c *Conn) ShutDown() { c.fail(transport.ErrShutDown) }

// Close implements [transport.Conn].
func (c *Conn) Close() { c.background.Wait() }

// Link is the node's end.
type Link struct {
	stream proto.Node_ExchangeServer
}

// Greet reads a new stream's secret. The stream's handler must return when the
// session ends, since that is what interrupts [Link.Serve].
func Greet(stream proto.Node_ExchangeServer) (*Link, transport.Secret) {
	var secret transport.Secret
	if values := metadata.ValueFromIncomingContext(stream.Context(), SecretHeader); len(values) == 1 {
		copy(secret[:], values[0])
	}
	return &Link{stream}, secret
}

// Serve implements [transport.Link].
func (l *Link) Serve(ctx context.Context, handle transport.Handler) error {
	buffer := make([]byte, 0, frameSize)
	// It is never closed, since only the end of the stream interrupts a send, and nothing here is freed.
	var late transport.DeferredSender
	var sending sync.Mutex
	send := func(frame *proto.Frame, body []byte) error {
		sending.Lock()
		defer sending.Unlock()
		frame.Body = body
		return l.stream.Send(frame)
	}
	for ctx.Err() == nil {
		frame, err := l.stream.Recv()
		if err != nil {
			return transport.ErrPeerGone
		}
		if err := check(frame); err != nil {
			return err
		}
		reply, later, err := handle(frame.GetBody(), buffer, nil)
		if later != nil {
			err = late.Go(later, func(answer []byte) { _ = send(frame, answer) })
		} else if err == nil && send(frame, reply) != nil {
			err = transport.ErrPeerGone
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// Fence implements [transport.Link]. This client never had the node's memory.
func (l *Link) Fence(context.Context, func(uint64)) {}
