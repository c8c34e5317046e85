// Package grpc is the path of last resort, which passes even a proxy that knows only gRPC: frames travel in one
// bidirectional gRPC stream. It is two-sided. The stream shares the session's gRPC connection, with its TLS, and names its
// session by a secret in its metadata.
//
// The client's end has no locks: one goroutine sends and one receives. The node's end has one leaf lock, which
// serializes the sends on the stream.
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
	// MaxMessage is the size limit of a gRPC message for the node's own services. It is well above a full frame.
	MaxMessage = 1 << 20
	// Window is the flow-control window of a stream. It is large enough for all slots to be in flight.
	Window = 2 * transport.Slots * frameSize
	// BufferSize is the size of a gRPC connection's read buffer and of its write buffer.
	BufferSize = 256 << 10
	// SecretHeader is the metadata key under which a stream carries its session's secret.
	SecretHeader = "rdram-secret-bin"
)

var errBadFrame = errors.New("a frame is too long or names a wrong slot")

// checkFrame validates a frame from the peer, before its slot is used as an index.
func checkFrame(frame *proto.Frame) error {
	if frame.GetSlot() >= transport.Slots || len(frame.GetBody()) > frameSize {
		return errBadFrame
	}
	return nil
}

// Conn is the client's end of the path. It implements [transport.Conn].
type Conn struct {
	// alive ends when the path fails or is shut down, and its cause says why.
	alive      context.Context
	fail       context.CancelCauseFunc
	background sync.WaitGroup
	// outbox has room for every slot, so that Send never waits for the stream's flow control.
	outbox chan *proto.Frame
	// buffers are allocated on first use, since most sessions use few slots.
	buffers [transport.Slots][]byte
	replies [transport.Slots]chan []byte
}

// Dial opens the stream for the session that has this secret. ctx limits only the dialing.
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

// send writes the outbox to the stream until the path ends.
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

// receive passes each reply to its slot until the stream fails. A slot that already has an unread reply is a protocol
// error.
func (c *Conn) receive(stream proto.Node_ExchangeClient) error {
	for {
		frame, err := stream.Recv()
		if err != nil {
			return fmt.Errorf("%w: %w", transport.ErrPeerGone, err)
		}
		if err := checkFrame(frame); err != nil {
			return err
		}
		select {
		case c.replies[frame.GetSlot()] <- frame.GetBody():
		default:
			return errBadFrame
		}
	}
}

// Slots implements [transport.Conn].
func (c *Conn) Slots() int { return transport.Slots }

// FrameSize implements [transport.Conn].
func (c *Conn) FrameSize() int { return frameSize }

// Buffer implements [transport.Conn].
func (c *Conn) Buffer(slot int) []byte {
	// After a failure the send goroutine may still be reading the old buffer, so it cannot be reused.
	if c.buffers[slot] == nil || c.alive.Err() != nil {
		c.buffers[slot] = make([]byte, 0, frameSize)
	}
	return c.buffers[slot]
}

// Send implements [transport.Conn].
func (c *Conn) Send(slot int, frame []byte) error {
	if c.alive.Err() == nil {
		select {
		case c.outbox <- &proto.Frame{Slot: uint32(slot), Body: frame}:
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

// Discard implements [transport.Conn].
func (c *Conn) Discard(int) {}

// Memory implements [transport.Conn].
func (c *Conn) Memory() transport.Memory { return nil }

// ShutDown implements [transport.Conn].
func (c *Conn) ShutDown() { c.fail(transport.ErrShutDown) }

// Close implements [transport.Conn].
func (c *Conn) Close() { c.background.Wait() }

// Link is the node's end of the path. It implements [transport.Link].
type Link struct {
	stream proto.Node_ExchangeServer
}

// Accept returns the link for a new stream, and the secret in the stream's metadata, which is zero if there is none. The
// stream's gRPC handler must return when the session ends, since only that interrupts [Link.Serve].
func Accept(stream proto.Node_ExchangeServer) (*Link, transport.Secret) {
	var secret transport.Secret
	if values := metadata.ValueFromIncomingContext(stream.Context(), SecretHeader); len(values) == 1 {
		copy(secret[:], values[0])
	}
	return &Link{stream}, secret
}

// Serve implements [transport.Link].
func (l *Link) Serve(ctx context.Context, handler transport.Handler) error {
	buffer := make([]byte, 0, frameSize)
	// A gRPC stream allows one sender at a time, and deferred replies are sent from other goroutines.
	var sendMu sync.Mutex
	send := func(slot int, body []byte) error {
		sendMu.Lock()
		defer sendMu.Unlock()
		return l.stream.Send(&proto.Frame{Slot: uint32(slot), Body: body})
	}
	// A send may wait for the stream's flow control, which a responder must not. The sender is never closed, because this
	// link has no buffers that a late send could outlive.
	var deferredSender transport.DeferredSender
	deferredSender.Init(transport.Slots, func(slot int, answer []byte) { go func() { _ = send(slot, answer) }() }, func() {})
	for ctx.Err() == nil {
		frame, err := l.stream.Recv()
		if err != nil {
			return transport.ErrPeerGone
		}
		if err := checkFrame(frame); err != nil {
			return err
		}
		slot := int(frame.GetSlot())
		reply, deferred, err := handler.Handle(frame.GetBody(), buffer, nil)
		if deferred != nil {
			err = deferredSender.Start(slot, deferred)
			handler.Flush()
		} else if err == nil && send(slot, reply) != nil {
			err = transport.ErrPeerGone
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// Fence implements [transport.Link]. It has nothing to do, because the client never had access to the node's memory.
func (l *Link) Fence(context.Context, func(uint64)) {}
