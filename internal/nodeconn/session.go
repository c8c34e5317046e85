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
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// Session is one connection to one incarnation of a node. It is safe for concurrent use. Its mappings, rkeys and handles
// go with it: nothing of an ended session is used by the next.
//
// A session ends when Control.Alive does, and its calls fail from then on. Its resources are freed later, when its last
// user has released it.
type Session struct {
	Control *control.Session
	Path    Path
	// Inline is the most bytes of a value that travel in a frame.
	Inline int
	// Memory is nil on a two-sided path. Table is nil then too, and also if the node's layout is of an unknown version.
	Memory transport.Memory
	Table  *lookup.Table

	users     refCount
	dialer    *Dialer
	caller    *transport.Caller
	frameSize int
	// bulk is nil unless the path supports bulk payloads.
	bulk transport.BulkConn
	// abandonedFrames counts the frames of transfers to the node whose replies were not awaited. The node is known to have
	// run the first finishedFrames of them.
	abandonedFrames, finishedFrames atomic.Uint64
	// lastHandle is the latest number that NewHandle has returned.
	lastHandle atomic.Uint64
	watches    watches
	touches    touches
	// reserveFirstUntil is for [Session.ReserveFirst], by [clock.Now].
	reserveFirstUntil atomic.Int64
	// routesLogged has the devices and reasons that logRoute has already logged.
	routesLogged sync.Map
	// staging is a semaphore for the transfers that are staged through the host.
	staging chan struct{}
}

// OneSidedInline is [Session.Inline] on a one-sided path. At about this size, the two further round trips of an upload
// come to cost less than copying the value through a frame.
const OneSidedInline = 32 << 10

// startSession returns the session of a finished handshake, and starts the goroutine that keeps it alive until it fails
// or the Conn is closed. The caller must itself be a goroutine of the dialer's background, so that Close cannot miss the
// new one.
func (c *Conn) startSession(opened *control.Session, conn transport.Conn, path Path) *Session {
	d := c.dialer
	s := &Session{
		Control: opened, Path: path, Inline: conn.FrameSize() - request.Overhead, Memory: conn.Memory(),
		dialer: d, caller: transport.NewCaller(conn), frameSize: conn.FrameSize(), staging: make(chan struct{}, device.MaxTransfersPerNode),
		watches: watches{wake: make(chan struct{}, 1), answers: map[uint64]chan error{}, begin: map[uint64]*proto.Watch{}},
	}
	s.bulk, _ = conn.(transport.BulkConn)
	if s.Memory != nil {
		s.Inline = OneSidedInline
		if l := opened.Info.GetLayout(); l.GetVersion() == layout.Version {
			geometry := layout.Geometry{Size: l.GetSize(), Seed: l.GetSeed(), Incarnation: l.GetIncarnation()}
			s.Table = lookup.NewTable(geometry, opened.Info.GetLease().GetIndexSegments(), s.Mapped() == nil)
		}
	}
	d.users.retain()
	s.users.init(func() {
		s.caller.Close()
		d.users.release()
	})
	d.background.Go(func() {
		defer context.AfterFunc(c.alive, func() { opened.End(context.Cause(c.alive)) })()
		opened.KeepAlive(d.idleTimeout, s.users.inUse, func(lease *proto.Lease) {
			if s.Table != nil {
				s.Table.Resize(lease.GetIndexSegments())
			}
			d.onLease(lease)
		})
		// KeepAlive returns only when the session has ended.
		c.current.CompareAndSwap(s, nil) // so that a Conn which is not used again keeps no buffers
		conn.ShutDown()
		opened.Close()
		s.watches.close()
		s.users.retire()
	})
	return s
}

// acquire adds a user, for whom the node's memory stays mapped until Release. It returns false if the session has ended,
// or is nil.
func (s *Session) acquire() bool {
	if s == nil || s.Control.Alive.Err() != nil || !s.users.acquire() {
		return false
	}
	s.Control.Use()
	return true
}

// Release ends the use that [Conn.Session] began.
func (s *Session) Release() { s.users.release() }

// NewHandle returns a new number for a pin, a reservation, a window or a watch. It is never 0.
func (s *Session) NewHandle() uint64 { return s.lastHandle.Add(1) }

// Mapped returns the node's memory if it is mapped into this process, and otherwise nil.
func (s *Session) Mapped() transport.Mapped {
	m, _ := s.Memory.(transport.Mapped)
	return m
}

// SupportsBulk reports whether [Session.CallBulk] may be used.
func (s *Session) SupportsBulk() bool { return s.bulk != nil }

// sessionLostError says that a session ended during a call, or could not be opened.
type sessionLostError struct{ cause error }

func (e *sessionLostError) Error() string {
	return fmt.Sprintf("%v: %v", kvstore.ErrUnavailable, e.cause)
}
func (e *sessionLostError) Unwrap() error { return kvstore.ErrUnavailable }

// IsRetryable reports whether an error may pass with a new session or a new map: it is a lost session, or a refusal of
// the kind [request.ErrRetry].
func IsRetryable(err error) bool {
	_, lost := errors.AsType[*sessionLostError](err)
	return lost || errors.Is(err, request.ErrRetry)
}

// Cause returns why a session was lost, or else err.
func Cause(err error) error {
	if lost, ok := errors.AsType[*sessionLostError](err); ok {
		return lost.cause
	}
	return err
}

// Fail turns an error of the path into the error for the caller. Unless the end of ctx caused it, Fail also ends the
// session, since the state of the path is then unknown. It does so too if the path had to shut down to stop the call.
func (s *Session) Fail(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		if errors.Is(err, transport.ErrShutDown) {
			s.Control.End(transport.ErrShutDown)
		}
		return ctx.Err()
	}
	s.Control.End(err)
	if s.dialer.alive.Err() != nil {
		return kvstore.ErrClosed
	}
	return &sessionLostError{context.Cause(s.Control.Alive)}
}

// OutcomeUnknown returns the error for a write that had been sent when err cut its call short.
func OutcomeUnknown(err error) error {
	if errors.Is(err, kvstore.ErrUnavailable) || errors.Is(err, kvstore.ErrFull) ||
		errors.Is(err, kvstore.ErrDataLost) || errors.Is(err, kvstore.ErrDenied) {
		// Each of these tells a user that the write was not applied, so only its text is kept.
		return fmt.Errorf("%w: %s", kvstore.ErrOutcomeUnknown, Cause(err).Error())
	}
	return fmt.Errorf("%w: %w", kvstore.ErrOutcomeUnknown, err)
}

// Do runs one request, and returns the error of the call or of the reply. It does not say whether a failed request was
// sent, so it is not for writes. The reply has no Data.
//
// handle is the handle that the request names, or 0. If no reply comes, Do releases it.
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

// CloneInfo returns info with a copy of its Meta, which would otherwise point into a frame or a record.
func CloneInfo(info kvstore.Info) kvstore.Info {
	info.Meta = append([]byte(nil), info.Meta...)
	return info
}

// releaseTimeout is how long a caller waits for the node to take its memory back.
const releaseTimeout = 250 * time.Millisecond

// ReleaseHandles gives back pins and reservations. It goes on in the background if the node is slow or ctx ends.
//
// If the session is lost, the node takes them back by itself, except where its memory is mapped. There it cannot know
// that the client has stopped using them, so it is told through the mapping's own socket.
func (s *Session) ReleaseHandles(ctx context.Context, handles ...uint64) {
	if len(handles) == 0 {
		return
	}
	requests := make([]request.Request, len(handles))
	for i, handle := range handles {
		requests[i] = &request.Release{Handle: handle}
	}
	ignore := func(int, request.Reply) error { return nil }
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	answered, _, err := s.Call(ctx, requests, ignore)
	if err == nil {
		return
	}
	s.users.retain()
	go func() {
		defer s.Release()
		_, _, err := s.Call(context.WithoutCancel(ctx), requests[answered:], ignore)
		if mapped := s.Mapped(); err != nil && mapped != nil {
			mapped.ReleaseHandles(handles[answered:])
		}
	}()
}
