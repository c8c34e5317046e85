package shm

import (
	"context"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
)

// CopyDevice is like Read or Write, for buffers that lie on the device d. The device copies straight from or to the
// node's memory, which is pinned for it on demand. If a piece is not inside that memory, CopyDevice copies nothing and
// returns [transport.ErrOutside]. No other error is a failure of the path.
func (c *Conn) CopyDevice(ctx context.Context, d *device.Device, pieces []transport.Piece, write bool) error {
	spans := make([]device.Span, len(pieces))
	for i, piece := range pieces {
		unpinned, err := c.Slice(piece.Addr, uint64(len(piece.Buf)), write)
		if err != nil {
			return err
		}
		spans[i] = device.Span{OnDevice: piece.Buf, Offset: int(piece.Addr), Unpinned: unpinned}
	}
	// The barrier orders these copies before the caller's next read or its commit request.
	defer layout.Fence()
	return c.pins.Copy(ctx, d, spans, !write)
}
