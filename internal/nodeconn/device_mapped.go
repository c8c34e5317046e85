package nodeconn

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/shm"
)

// transferMapped has the device d copy extents to or from the node's mapped memory. The session's path must be shm. A
// failure of the device does not end the session, but an address outside the node's memory does.
func (s *Session) transferMapped(ctx context.Context, dir Direction, d *device.Device, extents []Extent) error {
	err := s.Memory.(*shm.Conn).CopyDevice(ctx, d, piecesOf(extents), dir == ToNode)
	if errors.Is(err, transport.ErrOutside) {
		return s.Fail(ctx, err)
	}
	return err
}
