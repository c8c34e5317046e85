package nodeconn

import (
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
)

// RemoteBuffer is a pinned or reserved value in a node's memory. The client finds it by Addr, and the node by
// Handle.
type RemoteBuffer struct{ Handle, Addr uint64 }

// SessionBuffer is a RemoteBuffer that outlasts the call which made it. It is a user of its session until Release.
type SessionBuffer struct {
	// Session is nil after Release.
	Session *Session
	RemoteBuffer
}

// RetainBuffer returns the SessionBuffer of a pin or a reservation. The caller must be a user of the session.
func (s *Session) RetainBuffer(handle, addr uint64) SessionBuffer {
	s.users.retain()
	return SessionBuffer{s, RemoteBuffer{handle, addr}}
}

// Transfer moves bytes between p and the buffer, from offset on. p is on the device d, or on the host if d is nil.
func (b *SessionBuffer) Transfer(ctx context.Context, dir Direction, offset int64, p []byte, d *device.Device) error {
	return b.Session.Transfer(ctx, dir, []Extent{{RemoteBuffer: b.RemoteBuffer, Offset: uint64(offset), Buf: p, Device: d}})
}

// Release gives the handle back, unless a commit has used it up and left it 0, and releases the session. It may be repeated.
func (b *SessionBuffer) Release(ctx context.Context) {
	if b.Session == nil {
		return
	} else if b.Handle != 0 {
		b.Session.ReleaseHandles(ctx, b.Handle)
	}
	b.Session.Release()
	b.Session = nil
}

// Extent pairs a local buffer with len(Buf) bytes of a RemoteBuffer, from Offset on.
type Extent struct {
	RemoteBuffer
	Offset uint64
	Buf    []byte
	// Device is nil if Buf is the host's.
	Device *device.Device
}

// Direction says which way a transfer goes.
type Direction bool

// The directions.
const (
	FromNode Direction = false
	ToNode   Direction = true
)

// Transfer moves the bytes of extents, in any order, and in the best way that the path has: one-sided, as bulk payloads
// or in frames. After an error, any of the bytes may have been moved.
//
// The bytes of a cancelled transfer may still be on their way to the node. So a transfer to the node, even an empty one,
// first waits for those. They then cannot overwrite its own, or land in a value that is committed after it.
func (s *Session) Transfer(ctx context.Context, dir Direction, extents []Extent) error {
	if dir == ToNode && s.bulk != nil {
		if err := s.awaitAbandoned(ctx); err != nil {
			return err
		}
	}
	if len(extents) == 0 {
		return nil
	} else if slices.ContainsFunc(extents, func(e Extent) bool { return e.Device != nil }) {
		return s.transferMixed(ctx, dir, extents)
	} else if s.Memory == nil {
		return s.transferTwoSided(ctx, dir, extents)
	}
	move := s.Memory.Read
	if dir == ToNode {
		move = s.Memory.Write
	}
	if err := move(ctx, piecesOf(extents)); err != nil {
		return s.Fail(ctx, err)
	}
	return nil
}

func piecesOf(extents []Extent) []transport.Piece {
	pieces := make([]transport.Piece, len(extents))
	for i, e := range extents {
		pieces[i] = transport.Piece{Addr: e.Addr + e.Offset, Buf: e.Buf, Handle: e.Handle}
	}
	return pieces
}
