//go:build ucx

package ucx

import (
	"context"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

// bulkConn is the client's end of a two-sided session. It adds [transport.BulkConn] to conn.
type bulkConn struct {
	*conn
	// payloads has each slot's payload, from SendWith until the next Receive returns. Only the slot's user touches it.
	payloads [transport.Slots]*transport.BulkPayload
}

// SendWith sets the destination of an incoming payload before it sends the frame, since the payload may follow at once.
func (c *bulkConn) SendWith(slot, n int, payload *transport.BulkPayload) error {
	c.payloads[slot] = payload
	if !payload.Outgoing {
		c.link.ExpectBulk(slot, payload.Bytes)
	}
	err := c.Send(slot, n)
	if err != nil {
		c.detachPayload(slot)
	}
	return err
}

// Receive also sends an outgoing payload, if the node asks for it. It detaches the payload even if ctx has ended. A
// repeated Receive then drops what the node sends, and answers a request for the payload with an empty one.
func (c *bulkConn) Receive(ctx context.Context, slot int) ([]byte, error) {
	var outgoing []byte
	if payload := c.payloads[slot]; payload != nil {
		defer c.detachPayload(slot)
		if payload.Outgoing {
			outgoing = payload.Bytes
		}
	}
	return c.link.Receive(ctx, slot, outgoing)
}

// detachPayload records how much was received. Afterwards the link no longer touches the payload.
func (c *bulkConn) detachPayload(slot int) {
	c.payloads[slot].Received = c.link.StopExpectingBulk(slot)
	c.payloads[slot] = nil
}

// bulkTransfer implements [transport.BulkTransfer] for one slot at the node.
type bulkTransfer struct {
	alive context.Context
	link  *binding.Link
	slot  int
}

func (t *bulkTransfer) Send(p []byte) error            { return t.link.SendBulk(t.alive, t.slot, p) }
func (t *bulkTransfer) Receive(p []byte) (bool, error) { return t.link.FetchBulk(t.alive, t.slot, p) }
