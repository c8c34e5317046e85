//go:build ucx

package ucx

import (
	"context"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

// carrier is the client's end over TCP.
type carrier struct {
	*conn
	cargo [transport.Slots]*transport.BulkPayload
}

func (c *carrier) SendWith(slot, n int, cargo *transport.BulkPayload) error {
	if c.cargo[slot] = cargo; !cargo.Outgoing {
		c.link.Expect(slot, cargo.Bytes)
	}
	err := c.Send(slot, n)
	if err != nil {
		c.unload(slot)
	}
	return err
}

func (c *carrier) Receive(ctx context.Context, slot int) ([]byte, error) {
	var outgoing []byte
	if cargo := c.cargo[slot]; cargo != nil {
		defer c.unload(slot)
		if cargo.Outgoing {
			outgoing = cargo.Bytes
		}
	}
	return c.link.Receive(ctx, slot, outgoing)
}

func (c *carrier) unload(slot int) {
	c.cargo[slot].Received = c.link.StopExpecting(slot)
	c.cargo[slot] = nil
}

// dock is the node's end, for one slot.
type dock struct {
	alive context.Context
	link  *binding.Link
	slot  int
}

func (d *dock) Send(p []byte) error            { return d.link.SendCargo(d.alive, d.slot, p) }
func (d *dock) Receive(p []byte) (bool, error) { return d.link.FetchCargo(d.alive, d.slot, p) }
