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

	"github.com/remotedram/remotedram/internal/protocol/request"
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

// Direction says which way a transfer goes.
type Direction bool

// The directions.
const (
	FromNode Direction = false
	ToNode   Direction = true
)

// Transfer moves the bytes of extents.
func (s *Session) Transfer(ctx context.Context, dir Direction, extents []Extent) error {
	if len(extents) == 0 {
		return nil
	}
	if slices.ContainsFunc(extents, onDevice) {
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

func (s *Session) transferTwoSided(ctx context.Context, dir Direction, extents []Extent) error {
	var framed []Extent
	for _, e := range extents {
		for len(e.Buf) >= s.cargoFrom() {
			part := e.Buf[:min(len(e.Buf), transport.MaxBulkSize)]
			if err := s.carry(ctx, dir, Extent{RemoteBuffer: e.RemoteBuffer, Offset: e.Offset, Buf: part}); err != nil {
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

func (s *Session) carry(ctx context.Context, dir Direction, e Extent) error {
	cargo := &transport.BulkPayload{Bytes: e.Buf, Outgoing: dir == ToNode}
	var req request.Request = &request.ReadAt{Handle: e.Handle, Offset: e.Offset, Size: uint64(len(e.Buf)), Bulk: true}
	if dir == ToNode {
		req = &request.WriteAt{Handle: e.Handle, Offset: e.Offset, Size: uint64(len(e.Buf)), Bulk: true}
	}
	_, _, err := s.CallBulk(ctx, cargo, []request.Request{req}, func(_ int, reply request.Reply) error {
		if dir == FromNode && cargo.Received != len(e.Buf) {
			return wire.ErrMalformed
		}
		return reply.Err
	})
	return err
}

func (s *Session) transferInFrames(ctx context.Context, dir Direction, extents []Extent) error {
	var total int
	for _, e := range extents {
		total += len(e.Buf)
	}
	cutter := &frameCutter{dir: dir, rest: extents, frameBytes: s.Inline}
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

// frameCutter hands out extents, a frame's worth at a time.
type frameCutter struct {
	dir        Direction
	frameBytes int

	mu   sync.Mutex
	rest []Extent
}

func (c *frameCutter) next() (requests []request.Request, bufs [][]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for room := c.frameBytes; room > 0 && len(c.rest) > 0 && len(requests) < framePieces; {
		e := &c.rest[0]
		buf := e.Buf[:min(len(e.Buf), room)]
		if c.dir == ToNode {
			requests = append(requests, &request.WriteAt{Handle: e.Handle, Offset: e.Offset, Data: buf})
		} else {
			requests = append(requests, &request.ReadAt{Handle: e.Handle, Offset: e.Offset, Size: uint64(len(buf))})
		}
		bufs = append(bufs, buf)
		room -= len(buf)
		if e.Buf, e.Offset = e.Buf[len(buf):], e.Offset+uint64(len(buf)); len(e.Buf) == 0 {
			c.rest = c.rest[1:]
		}
	}
	return requests, bufs
}
