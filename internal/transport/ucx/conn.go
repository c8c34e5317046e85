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

// conn is the client's end of the path. It implements [transport.Conn].
type conn struct {
	link *binding.Link
	// memory is nil unless the session is one-sided.
	memory *remoteMemory
}

// Dial connects a session in the way that choice says. It also returns the transports that UCX picked, each as
// "transport/device". local is this end's address on the session's gRPC connection, and selects the interface for TCP.
//
// An RDMA session is one-sided only if UCX picked a transport with RMA in hardware. Otherwise it carries only frames.
func (f *Fabric) Dial(ctx context.Context, choice Choice, local netip.Addr, secret transport.Secret,
	attach Attach,
) (_ transport.Conn, transports []string, err error) {
	mode := choice.Mode
	context, err := f.context(choice, local)
	if err != nil {
		return nil, nil, err
	}
	link, err := context.NewLink(secret, frameSize, &transport.ClientSpinner)
	if err != nil {
		return nil, nil, err
	}
	c := &conn{link: link}
	regions, err := c.connect(ctx, mode, attach)
	if err == nil {
		transports, err = link.Transports()
	}
	// A TCP context has no transport with RMA, so its sessions are never one-sided.
	if err == nil && (mode == proto.UCXMode_UCX_MODE_EMULATED || slices.ContainsFunc(transports, hasHardwareRMA)) {
		c.memory, err = newRemoteMemory(f, context, link, regions)
	}
	if err != nil {
		c.Close()
		return nil, nil, err
	}
	return c, transports, nil
}

// connect exchanges worker addresses with the node, connects the endpoint, and returns the node's regions.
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
	// UCX wires up an endpoint on first use, which needs the node's CPU. An empty frame gets that done now, so that
	// later RMA works even if the node is stopped.
	if err := c.Send(0, nil); err != nil {
		return nil, err
	}
	_, err = c.Receive(ctx, 0)
	c.Discard(0)
	return node.GetRegions(), err
}

func (c *conn) Slots() int                        { return transport.Slots }
func (c *conn) FrameSize() int                    { return frameSize }
func (c *conn) Buffer(slot int) []byte            { return c.link.Outbox(slot) }
func (c *conn) Send(slot int, frame []byte) error { return c.link.Send(slot, len(frame)) }
func (c *conn) Discard(slot int)                  { c.link.Discard(slot) }
func (c *conn) ShutDown()                         { c.link.ShutDown() }

func (c *conn) Receive(ctx context.Context, slot int) ([]byte, error) {
	return c.link.Receive(ctx, slot)
}

func (c *conn) Memory() transport.Memory {
	if c.memory == nil {
		return nil
	}
	return c.memory
}

// Close destroys the worker before it frees the bounce buffers, so that no operation can still be using them.
func (c *conn) Close() {
	c.link.Close()
	if c.memory != nil {
		c.memory.close()
	}
}
