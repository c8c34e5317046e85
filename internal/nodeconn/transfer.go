package nodeconn

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
)

// RemoteBuffer is a pinned or reserved value.
type RemoteBuffer struct {
	Handle, Addr uint64
}

// Extent pairs a buffer with as many bytes of a held value.
type Extent struct {
	RemoteBuffer
	Offset uint64
	Buf    []byte
	// Device is nil if Buf is the host's.
	Device *device.Device
}

// framePieces bounds the requests of one frame.
const framePieces = 512

// framesInFlight keeps both ends of a two-sided transfer busy.
const framesInFlight = 4

// Transfer moves extents, which op, OpRead or OpWrite, says in which direction.
func (s *Session) Transfer(ctx context.Context, op wire.Op, extents []Extent) error {
	if len(extents) == 0 {
		return nil
	}
	if slices.ContainsFunc(extents, onDevice) {
		return s.transferMixed(ctx, op, extents)
	} else if s.Memory == nil {
		return s.transferTwoSided(ctx, op, extents)
	}
	move := s.Memory.Read
	if op == wire.OpWrite {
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

// cargoFrom returns the length from which the copies that cargo saves are worth more than its waits: unlike
// frames, cargoes go one at a time, and a write of one takes two round trips. To a distant node none is long enough.
func (s *Session) cargoFrom() int {
	const least, bytesPerNanosecond = 512 << 10, 8
	from := max(least, bytesPerNanosecond*int(s.fastestTrip.Load()))
	if !s.SupportsBulk || from > transport.MaxBulkSize {
		return math.MaxInt
	}
	return from
}

func (s *Session) noteTrip(began time.Time) {
	if trip, fastest := int64(time.Since(began)), s.fastestTrip.Load(); fastest == 0 || trip < fastest {
		s.fastestTrip.Store(trip)
	}
}

func (s *Session) transferTwoSided(ctx context.Context, op wire.Op, extents []Extent) error {
	var framed []Extent
	for _, e := range extents {
		for len(e.Buf) >= s.cargoFrom() {
			part := e.Buf[:min(len(e.Buf), transport.MaxBulkSize)]
			if err := s.carry(ctx, op, Extent{RemoteBuffer: e.RemoteBuffer, Offset: e.Offset, Buf: part}); err != nil {
				return err
			}
			e.Buf, e.Offset = e.Buf[len(part):], e.Offset+uint64(len(part))
		}
		if len(e.Buf) > 0 {
			framed = append(framed, e)
		}
	}
	return s.transferInFrames(ctx, op, framed)
}

func (s *Session) carry(ctx context.Context, op wire.Op, e Extent) error {
	cargo := &transport.BulkPayload{Bytes: e.Buf, Outgoing: op == wire.OpWrite}
	req := wire.Request{Op: op, Handle: e.Handle, Offset: e.Offset, Size: uint64(len(e.Buf)), Bulk: true}
	_, _, err := s.CallBulk(ctx, cargo, []wire.Request{req}, func(_ int, reply wire.Reply) error {
		if op == wire.OpRead && cargo.Received != len(e.Buf) {
			return wire.ErrMalformed
		}
		return reply.Err
	})
	return err
}

func (s *Session) transferInFrames(ctx context.Context, op wire.Op, extents []Extent) error {
	var total int
	for _, e := range extents {
		total += len(e.Buf)
	}
	cutter := &frameCutter{op: op, rest: extents, frameBytes: s.Inline}
	work := func() (err error) {
		// No caller can catch the panic of another goroutine.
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
			_, _, err := s.Call(ctx, requests, func(i int, reply wire.Reply) error {
				if op == wire.OpRead && copy(bufs[i], reply.Data) != len(bufs[i]) {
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

// frameCutter hands out extents, a frame's worth at a time.
type frameCutter struct {
	op         wire.Op
	frameBytes int

	mu   sync.Mutex
	rest []Extent
}

func (c *frameCutter) next() (requests []wire.Request, bufs [][]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for room := c.frameBytes; room > 0 && len(c.rest) > 0 && len(requests) < framePieces; {
		e := &c.rest[0]
		buf := e.Buf[:min(len(e.Buf), room)]
		req := wire.Request{Op: c.op, Handle: e.Handle, Offset: e.Offset, Size: uint64(len(buf))}
		if c.op == wire.OpWrite {
			req.Data = buf
		}
		requests, bufs, room = append(requests, req), append(bufs, buf), room-len(buf)
		if e.Buf, e.Offset = e.Buf[len(buf):], e.Offset+uint64(len(buf)); len(e.Buf) == 0 {
			c.rest = c.rest[1:]
		}
	}
	return requests, bufs
}
