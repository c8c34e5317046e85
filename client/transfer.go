package client

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/wire"
)

// held is a pinned or reserved value.
type held struct {
	handle, addr uint64
}

// extent pairs a buffer with as many bytes of a held value.
type extent struct {
	held
	offset uint64
	buf    []byte
}

// framesInFlight keeps both ends of a two-sided transfer busy.
const framesInFlight = 4

// transfer moves extents, which op, OpRead or OpWrite, says in which direction.
func (s *session) transfer(ctx context.Context, op wire.Op, extents []extent) error {
	if len(extents) == 0 {
		return nil
	}
	if s.memory == nil {
		return s.transferInFrames(ctx, op, extents)
	}
	pieces := make([]transport.Piece, len(extents))
	for i, e := range extents {
		pieces[i] = transport.Piece{Addr: e.addr + e.offset, Buf: e.buf}
	}
	move := s.memory.Read
	if op == wire.OpWrite {
		move = s.memory.Write
	}
	if err := move(ctx, pieces); err != nil {
		return s.failed(ctx, err)
	}
	return nil
}

func (s *session) transferInFrames(ctx context.Context, op wire.Op, extents []extent) error {
	var total int
	for _, e := range extents {
		total += len(e.buf)
	}
	cutter := &frameCutter{op: op, rest: extents, frameBytes: s.inline}
	work := func() (err error) {
		// No caller can catch the panic of another goroutine.
		defer func() {
			if cause := recover(); cause != nil {
				err = s.failed(ctx, fmt.Errorf("a bug in remotedram: %v", cause))
			}
		}()
		for {
			requests, bufs := cutter.next()
			if len(requests) == 0 {
				return nil
			}
			_, _, err := s.call(ctx, requests, func(i int, reply wire.Reply) error {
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
	for range min(total/s.inline, framesInFlight-1) {
		workers.Go(work)
	}
	return cmp.Or(work(), workers.Wait())
}

// frameCutter hands out extents, a frame's worth at a time.
type frameCutter struct {
	op         wire.Op
	frameBytes int

	mu   sync.Mutex
	rest []extent
}

func (c *frameCutter) next() (requests []wire.Request, bufs [][]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for room := c.frameBytes; room > 0 && len(c.rest) > 0 && len(requests) < groupSize; {
		e := &c.rest[0]
		buf := e.buf[:min(len(e.buf), room)]
		request := wire.Request{Op: c.op, Handle: e.handle, Offset: e.offset, Size: uint64(len(buf))}
		if c.op == wire.OpWrite {
			request.Data = buf
		}
		requests, bufs, room = append(requests, request), append(bufs, buf), room-len(buf)
		if e.buf, e.offset = e.buf[len(buf):], e.offset+uint64(len(buf)); len(e.buf) == 0 {
			c.rest = c.rest[1:]
		}
	}
	return requests, bufs
}
