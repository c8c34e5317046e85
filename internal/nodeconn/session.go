// Package nodeconn connects to one node by the best path, and moves frames and bytes
// over it. Clients use it, and so do nodes to reach each other. It knows no map.
package nodeconn

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/nodeconn/lookup"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// Session is one connection to one incarnation of a node. Its mappings, rkeys
// and handles go with it: nothing of an ended session is used by the next.
type Session struct {
	Control *control.Session
	Path    Path
	// Inline is the most bytes of a value that travel in a frame.
	Inline int
	// Memory is nil on a two-sided path. So is Table, which also needs a known layout.
	Memory transport.Memory
	Table  *lookup.Table
	// SupportsBulk is whether the path is a [transport.BulkConn].
	SupportsBulk bool

	users     refCount
	dialer    *Dialer
	caller    *transport.Caller
	frameSize int
	handles   atomic.Uint64
	watches   watches
	touches   touches
	// fastestTrip is in nanoseconds, and only known where there is cargo.
	fastestTrip  atomic.Int64
	routesLogged sync.Map
	// staging counts the transfers that go through the host.
	staging chan struct{}
}

// OneSidedInline is about where two more round trips come to cost less than one more copy.
const OneSidedInline = 32 << 10

// start runs a session until it fails or its keeper retires. It is called within the dialer's background.
func (k *Conn) start(opened *control.Session, conn transport.Conn, path Path) *Session {
	d := k.dialer
	s := &Session{
		Control: opened, Path: path, Inline: conn.FrameSize() - request.Overhead, Memory: conn.Memory(),
		dialer: d, caller: transport.NewCaller(conn), frameSize: conn.FrameSize(), staging: make(chan struct{}, device.LanesPerNode),
	}
	if _, s.SupportsBulk = conn.(transport.BulkConn); s.Memory != nil {
		s.Inline = OneSidedInline
		if l := opened.Info.GetLayout(); l.GetVersion() == layout.Version {
			geometry := layout.Geometry{Size: l.GetSize(), Seed: l.GetSeed()}
			s.Table = lookup.NewTable(geometry, opened.Info.GetLease().GetIndexSegments(), s.Mapped() == nil)
		}
	}
	d.users.retain()
	s.users.init(func() {
		s.caller.Close()
		d.users.release()
	})
	d.background.Go(func() {
		defer context.AfterFunc(k.alive, func() { opened.End(context.Cause(k.alive)) })()
		opened.KeepAlive(s.users.inUse, func(lease *proto.Lease) {
			if s.Table != nil {
				s.Table.Resize(lease.GetIndexSegments())
			}
			d.heard(lease)
		})
		conn.ShutDown()
		opened.Close()
		s.watches.close()
		s.users.retire()
	})
	return s
}

// acquire keeps the session's memory mapped until Release, unless it has ended.
func (s *Session) acquire() bool {
	if s == nil || s.Control.Alive.Err() != nil || !s.users.acquire() {
		return false
	}
	s.Control.Use()
	return true
}

// Retain adds a user on behalf of one that exists.
func (s *Session) Retain() { s.users.retain() }

// Release ends one user's use.
func (s *Session) Release() { s.users.release() }

// NewHandle returns a name for a pin or reservation.
func (s *Session) NewHandle() uint64 { return s.handles.Add(1) }

// Mapped returns the node's memory if it is in this process's addresses.
func (s *Session) Mapped() transport.Mapped {
	m, _ := s.Memory.(transport.Mapped)
	return m
}

// lostError says that a session ended under a call, or could not be had.
type lostError struct{ cause error }

func (e *lostError) Error() string { return fmt.Sprintf("%v: %v", kvstore.ErrUnavailable, e.cause) }
func (e *lostError) Unwrap() error { return kvstore.ErrUnavailable }

// IsRetryable reports whether an error had no effect and may pass, with a new session or a new map.
func IsRetryable(err error) bool {
	_, lost := errors.AsType[*lostError](err)
	return lost || errors.Is(err, request.ErrRetry)
}

// Cause returns why a session was lost, or else err.
func Cause(err error) error {
	if lost, ok := errors.AsType[*lostError](err); ok {
		return lost.cause
	}
	return err
}

// Fail turns a path's error into the caller's. Unless ctx is to blame, it ends the session.
func (s *Session) Fail(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return ctx.Err()
	}
	if s.Control.End(err); s.dialer.alive.Err() != nil {
		return kvstore.ErrClosed
	}
	return &lostError{context.Cause(s.Control.Alive)}
}

// OutcomeUnknown is the error of a write that was sent when err cut its call short.
func OutcomeUnknown(err error) error {
	if errors.Is(err, kvstore.ErrUnavailable) || errors.Is(err, kvstore.ErrFull) || errors.Is(err, kvstore.ErrDataLost) || errors.Is(err, kvstore.ErrDenied) {
		// Not wrapped, since these would say that it was not applied.
		return fmt.Errorf("%w: %s", kvstore.ErrOutcomeUnknown, Cause(err).Error())
	}
	return fmt.Errorf("%w: %w", kvstore.ErrOutcomeUnknown, err)
}

// Call runs requests in order and gives each reply, whose bytes it must not keep,
// to receive. An error from receive ends the session. The node may have run
// requests[answered:sent] without an answer coming back, and has seen no later ones.
func (s *Session) Call(ctx context.Context, requests []request.Request, receive func(i int, reply request.Reply) error) (answered, sent int, err error) {
	return s.CallBulk(ctx, nil, requests, receive)
}

// CallBulk is Call with cargo, if that is not nil, for a single request.
func (s *Session) CallBulk(ctx context.Context, cargo *transport.BulkPayload, requests []request.Request,
	receive func(i int, reply request.Reply) error,
) (answered, sent int, err error) {
	var framed int
	// ticket is set while the latest frame's answer is parked at the node.
	var ticket uint64
	encode := func(frame []byte) []byte {
		if ticket != 0 {
			return request.Append(frame, &request.Collect{ReplyID: ticket})
		}
		for framed = answered; framed < len(requests); framed++ {
			longer, fits := request.AppendWithin(frame, requests[framed], s.frameSize)
			if !fits {
				break
			}
			frame = longer
		}
		return frame
	}
	decode := func(frame []byte) (err error) {
		for first := true; first || len(frame) > 0; first = false {
			var reply request.Reply
			if frame, err = reply.Decode(frame); err != nil || answered == framed {
				return wire.ErrMalformed
			}
			if ticket = reply.ReplyID; ticket != 0 {
				return nil
			}
			if err := receive(answered, reply); err != nil {
				return err
			}
			answered++
		}
		return nil
	}
	for pause := time.Duration(0); answered < len(requests); {
		wasSent := ticket != 0
		if wasSent {
			pause = min(pause+time.Millisecond, maxCollectPause)
			select {
			case <-time.After(pause):
			case <-ctx.Done():
			}
		}
		if err = transport.ErrShutDown; s.Control.Alive.Err() == nil {
			var sentNow bool
			sentNow, err = s.exchange(ctx, cargo, encode, decode)
			wasSent, cargo = wasSent || sentNow, nil
		}
		if err != nil && wasSent {
			return answered, framed, s.Fail(ctx, err)
		} else if err != nil {
			return answered, answered, s.Fail(ctx, err)
		}
	}
	return answered, answered, nil
}

func (s *Session) exchange(ctx context.Context, cargo *transport.BulkPayload, encode func([]byte) []byte, decode func([]byte) error) (sent bool, err error) {
	if s.dialer.frames.Add(1); !s.SupportsBulk {
		return s.caller.Call(ctx, nil, encode, decode)
	}
	began := time.Now()
	if sent, err = s.caller.Call(ctx, cargo, encode, decode); err == nil {
		s.noteTrip(began)
	}
	return sent, err
}

const maxCollectPause = 20 * time.Millisecond

// Do runs one request that is safe to give up on, and returns the reply's
// error too. The reply has no Data. handle is the one that the request names, or 0. It is released if no reply comes.
func (s *Session) Do(ctx context.Context, req request.Request, handle uint64) (reply request.Reply, err error) {
	_, sent, err := s.Call(ctx, []request.Request{req}, func(_ int, r request.Reply) error {
		reply, reply.Info, reply.Data = r, CloneInfo(r.Info), nil
		return nil
	})
	if err == nil {
		return reply, reply.Err
	}
	if sent > 0 && handle != 0 {
		s.ReleaseHandles(ctx, handle)
	}
	return request.Reply{}, err
}

// CloneInfo returns info with a Meta of its own.
func CloneInfo(info kvstore.Info) kvstore.Info {
	info.Meta = append([]byte(nil), info.Meta...)
	return info
}

// dropWait is how long a caller waits for the node to take its memory back.
const dropWait = 250 * time.Millisecond

// ReleaseHandles gives back pins and reservations, in the background if the node is slow.
// If the session is lost, the node takes back by itself all but mapped memory.
func (s *Session) ReleaseHandles(ctx context.Context, handles ...uint64) {
	if len(handles) == 0 {
		return
	}
	requests := make([]request.Request, len(handles))
	for i, handle := range handles {
		requests[i] = &request.Release{Handle: handle}
	}
	ignore := func(int, request.Reply) error { return nil }
	ctx, cancel := context.WithTimeout(ctx, dropWait)
	defer cancel()
	answered, _, err := s.Call(ctx, requests, ignore)
	if err == nil {
		return
	}
	s.Retain()
	go func() {
		defer s.Release()
		_, _, err := s.Call(context.WithoutCancel(ctx), requests[answered:], ignore)
		if mapped := s.Mapped(); err != nil && mapped != nil {
			mapped.ReleaseHandles(handles[answered:])
		}
	}()
}
