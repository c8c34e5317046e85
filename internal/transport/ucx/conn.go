//go:build ucx

package ucx

import (
	"context"
	"net/netip"
	"slices"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// conn is the client's end.
type conn struct {
	link      *binding.Link
	frameSize int
	memory    *remoteMemory
}

// Dial connects a session in one mode and returns the transports that UCX chose.
// local is this end's address on the way to the node.
func (f *Fabric) Dial(ctx context.Context, choice Choice, local netip.Addr, secret transport.Secret,
	attach Attach,
) (_ transport.Conn, transports []string, err error) {
	mode := choice.Mode
	context, err := f.context(choice, local)
	if err != nil {
		return nil, nil, err
	}
	c := &conn{frameSize: frameSize(mode)}
	if c.link, err = context.NewLink(secret, c.frameSize, &transport.ClientSpinner); err != nil {
		return nil, nil, err
	}
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	regions, err := c.connect(ctx, mode, attach)
	if err != nil {
		return nil, nil, err
	}
	if transports, err = c.link.Transports(); err != nil {
		return nil, nil, err
	}
	if mode == proto.UCXMode_UCX_MODE_TCP {
		return &carrier{conn: c}, transports, nil
	} else if mode == proto.UCXMode_UCX_MODE_EMULATED || slices.ContainsFunc(transports, hasHardwareRMA) {
		if c.memory, err = newRemoteMemory(f, context, c.link, regions); err != nil {
			return nil, nil, err
		}
	}
	return c, transports, nil
}

func (c *conn) connect(ctx context.Context, mode proto.UCXMode, attach Attach) ([]*proto.Region, error) {
	address, err := c.link.Address()
	if err != nil {
		return nil, err
	}
	node, err := attach(ctx, &proto.AttachUCX{Mode: mode, WorkerAddress: address})
	if err != nil {
		return nil, err
	}
	if err := c.link.Connect(node.GetWorkerAddress()); err != nil {
		return nil, err
	}
	// Wiring up needs the node's CPU, so an empty frame gets it done now.
	if err := c.Send(0, 0); err != nil {
		return nil, err
	}
	_, err = c.Receive(ctx, 0)
	return node.GetRegions(), err
}

func (c *conn) FrameSize() int         { return c.frameSize }
func (c *conn) Buffer(slot int) []byte { return c.link.Outbox(slot) }
func (c *conn) ShutDown()              { c.link.ShutDown() }

func (c *conn) Send(slot, n int) error {
	c.link.Discard(slot)
	return c.link.Send(slot, n)
}

func (c *conn) Receive(ctx context.Context, slot int) ([]byte, error) {
	return c.link.Receive(ctx, slot, nil)
}

func (c *conn) Memory() transport.Memory {
	if c.memory == nil {
		return nil
	}
	return c.memory
}

func (c *conn) Close() {
	c.link.Close()
	if c.memory != nil {
		c.memory.close()
	}
}
