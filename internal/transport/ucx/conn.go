//go:build ucx

package ucx

import (
	"context"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

// conn is the client's end of the path. It implements [transport.Conn].
type conn struct {
	link *link
	// memory is nil unless the session is one-sided.
	memory *remoteMemory
	// These are made at a slot's first use, since most sessions use few slots.
	buffers [transport.Slots][]byte
	replied [transport.Slots]chan struct{}
}

func (c *conn) Slots() int       { return transport.Slots }
func (c *conn) FrameSize() int   { return frameSize }
func (c *conn) Discard(slot int) { c.link.discard(slot) }
func (c *conn) ShutDown()        { c.link.shutDown() }
func (c *conn) Close()           { c.link.close() }

func (c *conn) Buffer(slot int) []byte {
	if c.buffers[slot] == nil {
		c.buffers[slot], c.replied[slot] = make([]byte, 0, frameSize), make(chan struct{}, 1)
	}
	return c.buffers[slot]
}

func (c *conn) Send(slot int, frame []byte) error {
	return c.link.sendRequest(slot, frame, c.replied[slot])
}

func (c *conn) Receive(ctx context.Context, slot int) (reply []byte, err error) {
	arrived := func() (done bool) {
		reply, done, err = c.link.reply(slot)
		return done
	}
	if cause := binding.Await(ctx, &transport.ClientSpinner, []*binding.Worker{c.link.homeWorker()}, c.replied[slot], arrived); cause != nil {
		return nil, cause
	}
	return reply, err
}

func (c *conn) Memory() transport.Memory {
	if c.memory == nil {
		return nil
	}
	return c.memory
}
