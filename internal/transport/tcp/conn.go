package tcp

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/transport"
)

// Conn is the client's end of the path. It implements [transport.Conn] and [transport.BulkConn].
//
// It has no goroutine that reads. The callers that wait for replies take turns: one reads until its own reply has come,
// and passes on those of the others meanwhile. So a lone caller gets its reply with no switch between goroutines.
type Conn struct {
	bulkPool
	frames *stream
	out    outbox
	// turn has one element while nobody is reading. Whoever takes it may use the reading side of frames.
	turn  chan struct{}
	calls [slots]call
	// busy counts the slots in use.
	busy atomic.Int32
}

// call is the state of one slot.
type call struct {
	// buffer has the request until Send, and then the reply. It is nil while the slot is free.
	buffer *[]byte
	// inFlight is set from Send until the reply is in buffer. arrived is then signalled.
	inFlight atomic.Bool
	arrived  chan struct{}
}

// callBuffers lets free slots do without buffers. They grow as their frames need.
var callBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Dialer opens a connection to the node's port, with TLS if the session has it.
type Dialer func(context.Context) (Stream, error)

// frameBuffer is how many bytes a frame connection reads at once, until it meets a longer frame.
const frameBuffer = 32 << 10

// Dial opens the frame connection of the session that has this secret. timeout is the session's. ctx limits only the
// dialing, and the Conn keeps dial for its bulk connections.
func Dial(ctx context.Context, dial Dialer, secret transport.Secret, timeout time.Duration) (*Conn, error) {
	c := &Conn{turn: make(chan struct{}, 1)}
	c.init(dial, secret, timeout)
	var err error
	c.frames, err = c.open(ctx, forFrames, frameBuffer)
	if err != nil {
		c.ShutDown()
		return nil, err
	}
	c.closeWithPath(c.frames)
	c.out.stream, c.out.fail = c.frames, c.fail
	c.turn <- struct{}{}
	return c, nil
}

// Slots implements [transport.Conn].
func (c *Conn) Slots() int { return slots }

// FrameSize implements [transport.Conn].
func (c *Conn) FrameSize() int { return frameSize }

// Buffer implements [transport.Conn].
func (c *Conn) Buffer(slot int) []byte {
	call := &c.calls[slot]
	call.buffer = callBuffers.Get().(*[]byte)
	c.busy.Add(1)
	if call.arrived == nil {
		call.arrived = make(chan struct{}, 1)
	}
	return (*call.buffer)[:0]
}

// Send implements [transport.Conn].
func (c *Conn) Send(slot int, frame []byte) error {
	if c.alive.Err() != nil {
		return context.Cause(c.alive)
	}
	call := &c.calls[slot]
	*call.buffer = frame
	call.inFlight.Store(true)
	c.out.add(slot, frame)
	// Other slots in use may be those of callers that have just had their replies, and are about to send again.
	c.out.flush(c.busy.Load() > 1)
	return nil
}

// Receive implements [transport.Conn].
func (c *Conn) Receive(ctx context.Context, slot int) ([]byte, error) {
	call := &c.calls[slot]
	select {
	case <-c.turn:
	default:
		// If the connection fails, the reader passes its turn on, and each caller finds the failure for itself.
		select {
		case <-c.turn:
		case <-call.arrived:
			return *call.buffer, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	err := c.readUntil(ctx, call)
	c.turn <- struct{}{}
	if err != nil {
		return nil, err
	}
	return *call.buffer, nil
}

// readUntil passes replies to their callers until it has passed on this call's, and any that came with it. It needs the turn.
func (c *Conn) readUntil(ctx context.Context, mine *call) error {
	c.frames.Socket.reading.ctx = ctx
	defer func() { c.frames.Socket.reading.ctx = nil }()
	for len(mine.arrived) == 0 || c.frames.in.hasMessage() && c.alive.Err() == nil {
		if c.alive.Err() != nil {
			return context.Cause(c.alive)
		} else if len(mine.arrived) == 0 && ctx.Err() != nil {
			return ctx.Err()
		}
		if err := c.passOnReply(); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			c.fail(peerGone(err))
		}
	}
	<-mine.arrived
	return nil
}

// passOnReply reads one reply into its slot. It needs the turn.
func (c *Conn) passOnReply() error {
	slot, reply, err := c.frames.in.frame()
	if err != nil {
		return err
	}
	call := &c.calls[slot]
	if expected := call.inFlight.Swap(false); !expected {
		return errGarbage
	}
	*call.buffer = append((*call.buffer)[:0], reply...)
	call.arrived <- struct{}{}
	return nil
}

// Discard implements [transport.Conn].
func (c *Conn) Discard(slot int) {
	call := &c.calls[slot]
	callBuffers.Put(call.buffer)
	call.buffer = nil
	c.busy.Add(-1)
}

// Memory implements [transport.Conn].
func (c *Conn) Memory() transport.Memory { return nil }

// ShutDown implements [transport.Conn].
func (c *Conn) ShutDown() { c.fail(transport.ErrShutDown) }

// Close implements [transport.Conn].
func (c *Conn) Close() {
	c.frames.Socket.stopWatching()
	c.out.awaitBacklog()
	c.background.Wait()
}

// RoundTrip implements [transport.BulkConn].
func (c *Conn) RoundTrip() time.Duration { return c.frames.Socket.roundTrip() }
