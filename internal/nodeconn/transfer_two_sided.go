package nodeconn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/transport"
)

const (
	// MinBulkSize is the length from which a bulk payload costs less than the copies through a frame.
	MinBulkSize = 48 << 10
	// callsInFlight keeps both ends of a transfer busy. It leaves bulk connections for the session's other callers.
	callsInFlight = 4
	// maxRequestsPerFrame bounds the requests in one frame of a transfer.
	maxRequestsPerFrame = 512
)

// minStripe is the shortest part of a value that gains from a connection of its own.
const minStripe = 2 << 20

// stripes is over how many connections to spread a long value. A flow keeps a core busy at each end, and on one host
// both ends share the cores. More flows than that only get in each other's way.
var stripes = min(max(runtime.GOMAXPROCS(0)/2, 1), callsInFlight)

// MaxUnstriped returns the length of the longest value that travels as one bulk payload.
func MaxUnstriped() int {
	if stripes == 1 {
		return transport.MaxBulkSize
	}
	return 2 * minStripe
}

// transferTwoSided moves long extents as bulk payloads, if the path has them, and all others in frames.
func (s *Session) transferTwoSided(ctx context.Context, dir Direction, extents []Extent) error {
	var long, short []Extent
	var longBytes int
	for _, e := range extents {
		if s.bulk != nil && len(e.Buf) >= MinBulkSize {
			long, longBytes = append(long, e), longBytes+len(e.Buf)
		} else if len(e.Buf) > 0 {
			short = append(short, e)
		}
	}
	calls := callsInFlight
	if len(long) > 0 && s.isLimitedByCores(longBytes/len(long)) {
		calls = stripes
	}
	// Stripes end where the blocks of a relay do.
	stripe := (longBytes/calls/request.RelayBlock + 1) * request.RelayBlock
	cutter := &extentCutter{maxBytes: min(max(stripe, minStripe), transport.MaxBulkSize), maxPieces: 1, rest: long}
	err := s.inParallel(ctx, cutter, calls, func(pieces []Extent) error { return s.transferBulk(ctx, dir, pieces[0]) })
	if err != nil {
		return err
	}
	return s.transferInFrames(ctx, dir, short)
}

// A flow idles after each payload, for a round trip and for the wake-ups at both ends. That is at most about an eighth of its time
// if the payload has minBusyPayload bytes, and bytesPerIdleMicrosecond for each microsecond of the round trip.
const minBusyPayload, bytesPerIdleMicrosecond = 1 << 20, 32 << 10

// isLimitedByCores reports whether payloads of a length keep a flow busy. Shorter ones are limited by their round trips, and gain
// from more flows than cores.
func (s *Session) isLimitedByCores(length int) bool {
	if length > minStripe || length < minBusyPayload {
		return length > minStripe
	}
	roundTrip := s.bulk.RoundTrip()
	return roundTrip > 0 && roundTrip < time.Duration(length/bytesPerIdleMicrosecond)*time.Microsecond
}

// transferBulk moves one extent as one bulk payload. If the session can get no bulk connection, it uses frames.
func (s *Session) transferBulk(ctx context.Context, dir Direction, e Extent) error {
	payload := &transport.BulkPayload{Bytes: e.Buf, Outgoing: dir == ToNode, WaitForConn: true}
	var req request.Request = &request.ReadAt{Handle: e.Handle, Offset: e.Offset, Size: uint64(len(e.Buf))}
	if dir == ToNode {
		req = &request.WriteAt{Handle: e.Handle, Offset: e.Offset}
	}
	_, _, err := s.CallBulk(ctx, payload, req, func(_ int, reply request.Reply) error {
		if reply.Err == nil && dir == FromNode && payload.Received != len(e.Buf) {
			return wire.ErrMalformed
		}
		return reply.Err
	})
	if errors.Is(err, transport.ErrNoBulkConn) {
		return s.transferInFrames(ctx, dir, []Extent{e})
	}
	return err
}

// transferInFrames moves extents inside requests or replies. It changes the elements of extents.
func (s *Session) transferInFrames(ctx context.Context, dir Direction, extents []Extent) error {
	cutter := &extentCutter{maxBytes: s.Inline, maxPieces: maxRequestsPerFrame, rest: extents}
	return s.inParallel(ctx, cutter, callsInFlight, func(pieces []Extent) error {
		requests := make([]request.Request, len(pieces))
		for i, e := range pieces {
			if dir == ToNode {
				requests[i] = &request.WriteAt{Handle: e.Handle, Offset: e.Offset, Data: e.Buf}
			} else {
				requests[i] = &request.ReadAt{Handle: e.Handle, Offset: e.Offset, Size: uint64(len(e.Buf))}
			}
		}
		_, _, err := s.Call(ctx, requests, func(i int, reply request.Reply) error {
			if dir == FromNode && copy(pieces[i].Buf, reply.Data) != len(pieces[i].Buf) {
				return wire.ErrMalformed
			}
			return reply.Err
		})
		if err != nil && dir == ToNode {
			s.abandonedFrames.Add(1)
		}
		return err
	})
}

// awaitAbandoned waits until the node has finished with the bytes of all transfers to it that have been cancelled so far.
func (s *Session) awaitAbandoned(ctx context.Context) error {
	if err := s.bulk.AwaitAbandoned(ctx); err != nil {
		return s.Fail(ctx, err)
	}
	abandoned := s.abandonedFrames.Load()
	if abandoned == s.finishedFrames.Load() {
		return nil
	}
	// The node takes frames in order, so the reply to any request shows that it has run the earlier ones. No handle is 0.
	_, err := s.Do(ctx, &request.Release{}, 0)
	if err == nil {
		s.finishedFrames.Store(abandoned)
	}
	return err
}

// inParallel moves all groups of a cutter, up to so many at a time.
func (s *Session) inParallel(ctx context.Context, cutter *extentCutter, calls int, move func([]Extent) error) error {
	if len(cutter.rest) == 0 {
		return nil
	}
	var total int
	for _, e := range cutter.rest {
		total += len(e.Buf)
	}
	moreGroups := max((total-1)/cutter.maxBytes, (len(cutter.rest)-1)/cutter.maxPieces)
	work := func() (err error) {
		// A caller cannot recover from a panic on another goroutine, so it becomes an error.
		defer func() {
			if cause := recover(); cause != nil {
				err = s.Fail(ctx, fmt.Errorf("a bug in remotedram: %v", cause))
			}
		}()
		for group := cutter.next(); len(group) > 0; group = cutter.next() {
			if err := move(group); err != nil {
				return err
			}
		}
		return nil
	}
	var workers errgroup.Group
	for range min(moreGroups, calls-1) {
		workers.Go(work)
	}
	return cmp.Or(work(), workers.Wait())
}

// extentCutter hands out extents to the goroutines of a transfer, a group at a time.
type extentCutter struct {
	maxBytes, maxPieces int

	mu   sync.Mutex // guards rest
	rest []Extent
}

// next returns the pieces of one group. It returns none once all are handed out.
func (c *extentCutter) next() (pieces []Extent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for free := c.maxBytes; free > 0 && len(c.rest) > 0 && len(pieces) < c.maxPieces; {
		e := &c.rest[0]
		n := min(len(e.Buf), free)
		pieces = append(pieces, Extent{RemoteBuffer: e.RemoteBuffer, Offset: e.Offset, Buf: e.Buf[:n], Device: e.Device})
		free -= n
		e.Buf, e.Offset = e.Buf[n:], e.Offset+uint64(n)
		if len(e.Buf) == 0 {
			c.rest = c.rest[1:]
		}
	}
	return pieces
}
