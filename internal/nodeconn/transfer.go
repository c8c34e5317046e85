package nodeconn

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
)

// RemoteBuffer is a pinned or reserved value in a node's memory. A one-sided path finds it by Addr, and a two-sided one
// by Handle.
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

// maxRequestsPerFrame bounds the requests in one frame of a transfer.
const maxRequestsPerFrame = 512

// framesInFlight keeps both ends of a two-sided transfer busy.
const framesInFlight = 4

// Direction says which way a transfer goes.
type Direction bool

// The directions.
const (
	FromNode Direction = false
	ToNode   Direction = true
)

// Transfer moves the bytes of extents, in any order, and in the best way that the path has: one-sided, as bulk payloads
// or in frames. After an error, any of the bytes may have been moved.
func (s *Session) Transfer(ctx context.Context, dir Direction, extents []Extent) error {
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
		pieces[i] = transport.Piece{Addr: e.Addr + e.Offset, Buf: e.Buf}
	}
	return pieces
}

// minBulkSize returns the length from which a bulk payload is faster than frames. A payload saves copies, but it waits
// more: payloads go one at a time, and a write of one takes two round trips. So the length grows with the round trip,
// and for a distant node none is long enough.
func (s *Session) minBulkSize() int {
	const least, bytesPerNanosecond = 512 << 10, 8
	from := max(least, bytesPerNanosecond*int(s.fastestTrip.Load()))
	if !s.SupportsBulk || from > transport.MaxBulkSize {
		return math.MaxInt
	}
	return from
}

// transferTwoSided moves long extents as bulk payloads, and all that remains in frames.
func (s *Session) transferTwoSided(ctx context.Context, dir Direction, extents []Extent) error {
	var framed []Extent
	for _, e := range extents {
		for len(e.Buf) >= s.minBulkSize() {
			part := e.Buf[:min(len(e.Buf), transport.MaxBulkSize)]
			if err := s.transferBulk(ctx, dir, Extent{RemoteBuffer: e.RemoteBuffer, Offset: e.Offset, Buf: part}); err != nil {
				return err
			}
			e.Buf, e.Offset = e.Buf[len(part):], e.Offset+uint64(len(part))
		}
		if len(e.Buf) > 0 {
			framed = append(framed, e)
		}
	}
	return s.transferInFrames(ctx, dir, framed)
}

// transferBulk moves one extent as one bulk payload.
func (s *Session) transferBulk(ctx context.Context, dir Direction, e Extent) error {
	bulk := &transport.BulkPayload{Bytes: e.Buf, Outgoing: dir == ToNode}
	var req request.Request = &request.ReadAt{Handle: e.Handle, Offset: e.Offset, Size: uint64(len(e.Buf)), Bulk: true}
	if dir == ToNode {
		req = &request.WriteAt{Handle: e.Handle, Offset: e.Offset, Size: uint64(len(e.Buf)), Bulk: true}
	}
	_, _, err := s.CallBulk(ctx, bulk, []request.Request{req}, func(_ int, reply request.Reply) error {
		if dir == FromNode && bulk.Received != len(e.Buf) {
			return wire.ErrMalformed
		}
		return reply.Err
	})
	return err
}

// transferInFrames moves extents inside requests or replies, with up to framesInFlight frames under way. It changes the
// elements of extents.
func (s *Session) transferInFrames(ctx context.Context, dir Direction, extents []Extent) error {
	var total int
	for _, e := range extents {
		total += len(e.Buf)
	}
	cutter := &frameCutter{dir: dir, rest: extents, frameBytes: s.Inline}
	work := func() (err error) {
		// A caller cannot recover from a panic on another goroutine, so it becomes an error.
		defer func() {
			if cause := recover(); cause != nil {
				err = s.Fail(ctx, fmt.Errorf("a bug in remotedram: %v", cause))
			}
		}()
		for {
			requests, bufs := cutter.next()
			if len(requests) == 0 {
				return nil
			}
			_, _, err := s.Call(ctx, requests, func(i int, reply request.Reply) error {
				if dir == FromNode && copy(bufs[i], reply.Data) != len(bufs[i]) {
					return wire.ErrMalformed
				}
				return reply.Err
			})
			if err != nil {
				return err
			}
		}
	}
	var workers errgroup.Group
	for range min(total/s.Inline, framesInFlight-1) {
		workers.Go(work)
	}
	return cmp.Or(work(), workers.Wait())
}

// frameCutter hands out extents to the goroutines of a transfer, a frame's worth at a time.
type frameCutter struct {
	dir        Direction
	frameBytes int

	mu   sync.Mutex // guards rest
	rest []Extent
}

// next returns the requests of one frame, and the local bytes of each. It returns none once all are handed out.
func (c *frameCutter) next() (requests []request.Request, bufs [][]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for free := c.frameBytes; free > 0 && len(c.rest) > 0 && len(requests) < maxRequestsPerFrame; {
		e := &c.rest[0]
		buf := e.Buf[:min(len(e.Buf), free)]
		if c.dir == ToNode {
			requests = append(requests, &request.WriteAt{Handle: e.Handle, Offset: e.Offset, Data: buf})
		} else {
			requests = append(requests, &request.ReadAt{Handle: e.Handle, Offset: e.Offset, Size: uint64(len(buf))})
		}
		bufs = append(bufs, buf)
		free -= len(buf)
		e.Buf, e.Offset = e.Buf[len(buf):], e.Offset+uint64(len(buf))
		if len(e.Buf) == 0 {
			c.rest = c.rest[1:]
		}
	}
	return requests, bufs
}
