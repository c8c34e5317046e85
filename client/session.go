package client

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/control"
	"github.com/remotedram/remotedram/internal/layout"
	"github.com/remotedram/remotedram/internal/lookup"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// session is one connection to one incarnation of a node. Its mappings, rkeys
// and handles go with it: nothing of an ended session is used by the next.
type session struct {
	refCount
	client  *Client
	control *control.Session
	alive   context.Context
	// stopped is closed once the ended session has let go of the node.
	stopped chan struct{}

	path      Path
	conn      transport.Conn
	caller    *transport.Caller
	frameSize int
	// inline is the most bytes of a value that travel in a frame.
	inline int
	// memory is nil on a two-sided path. So is table, which also needs a known layout.
	memory  transport.Memory
	table   *lookup.Table
	handles atomic.Uint64
}

// oneSidedInline is about where two more round trips come to cost less than one more copy.
const oneSidedInline = 32 << 10

func (c *Client) startSession(opened *control.Session, conn transport.Conn, path Path) *session {
	s := &session{
		client: c, control: opened, alive: opened.Alive, stopped: make(chan struct{}),
		path: path, conn: conn, caller: transport.NewCaller(conn), frameSize: conn.FrameSize(),
		inline: conn.FrameSize() - wire.Overhead, memory: conn.Memory(),
	}
	learn := func(uint64) {}
	if s.memory != nil {
		s.inline = oneSidedInline
		if l := opened.Info.GetLayout(); l.GetVersion() == layout.Version {
			geometry := layout.Geometry{Size: l.GetSize(), Seed: l.GetSeed(), Incarnation: l.GetIncarnation()}
			s.table = lookup.NewTable(geometry, opened.Info.GetLease().GetIndexSegments(), s.mapped() == nil)
			learn = s.table.Learn
		}
	}
	c.users.retain()
	s.init(func() {
		s.caller.Close()
		c.users.release()
	})
	go func() {
		defer close(s.stopped)
		defer context.AfterFunc(c.alive, func() { opened.End(kvstore.ErrClosed) })()
		opened.Keep(learn)
		conn.ShutDown()
		opened.Close()
		s.retire()
	}()
	return s
}

// acquire keeps the session's memory mapped until release, unless it has ended.
func (s *session) acquire() bool { return s.alive.Err() == nil && s.refCount.acquire() }

// mapped returns the node's memory if it is in this process's addresses.
func (s *session) mapped() transport.Mapped {
	m, _ := s.memory.(transport.Mapped)
	return m
}

// lostError says that a session ended under a call.
type lostError struct{ cause error }

func (e *lostError) Error() string { return fmt.Sprintf("%v: %v", kvstore.ErrUnavailable, e.cause) }
func (e *lostError) Unwrap() error { return kvstore.ErrUnavailable }

func isLost(err error) bool {
	_, lost := errors.AsType[*lostError](err)
	return lost
}

// failed turns a path's error into the caller's. Unless ctx is to blame, it ends the session.
func (s *session) failed(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return ctx.Err()
	}
	if s.control.End(err); s.client.alive.Err() != nil {
		return kvstore.ErrClosed
	}
	return &lostError{context.Cause(s.alive)}
}

// outcomeUnknown is the error of a write that was sent when err cut its call short.
func outcomeUnknown(err error) error {
	if lost, ok := errors.AsType[*lostError](err); ok {
		// Not wrapped, since ErrUnavailable would say that it was not applied.
		return fmt.Errorf("%w: %s", kvstore.ErrOutcomeUnknown, lost.cause.Error())
	}
	return fmt.Errorf("%w: %w", kvstore.ErrOutcomeUnknown, err)
}

// call runs requests in order and gives each reply, whose bytes it must not keep,
// to receive. An error from receive ends the session. The node may have run
// requests[answered:sent] without an answer coming back, and has seen no later ones.
func (s *session) call(ctx context.Context, requests []wire.Request, receive func(i int, reply wire.Reply) error) (answered, sent int, err error) {
	var framed int
	encode := func(frame []byte) []byte {
		for framed = answered; framed < len(requests) && len(frame)+requests[framed].MaxSize() <= s.frameSize; framed++ {
			frame = requests[framed].Append(frame)
		}
		return frame
	}
	decode := func(frame []byte) (err error) {
		for first := true; first || len(frame) > 0; first = false {
			var reply wire.Reply
			if frame, err = reply.Decode(frame); err != nil || answered == framed {
				return wire.ErrMalformed
			}
			if err := receive(answered, reply); err != nil {
				return err
			}
			answered++
		}
		return nil
	}
	for answered < len(requests) {
		if s.alive.Err() != nil {
			return answered, answered, s.failed(ctx, transport.ErrShutDown)
		}
		if wasSent, err := s.caller.Call(ctx, encode, decode); err != nil {
			if !wasSent {
				framed = answered
			}
			return answered, framed, s.failed(ctx, err)
		}
	}
	return answered, answered, nil
}

// ask runs one request that is safe to give up on, and returns the reply's
// error too. The reply has no Data.
func (s *session) ask(ctx context.Context, request wire.Request) (reply wire.Reply, err error) {
	_, sent, err := s.call(ctx, []wire.Request{request}, func(_ int, r wire.Reply) error {
		reply, reply.Info, reply.Data = r, owned(r.Info), nil
		return nil
	})
	if err == nil {
		return reply, reply.Err
	}
	if sent > 0 && request.Handle != 0 {
		s.drop(ctx, request.Handle)
	}
	return wire.Reply{}, err
}

// owned returns info with a Meta of its own.
func owned(info kvstore.Info) kvstore.Info {
	info.Meta = append([]byte(nil), info.Meta...)
	return info
}

// dropWait is how long a caller waits for the node to take its memory back.
const dropWait = 250 * time.Millisecond

// drop gives back pins and reservations, in the background if the node is slow.
// If the session is lost, the node takes back by itself all but mapped memory.
func (s *session) drop(ctx context.Context, handles ...uint64) {
	if len(handles) == 0 {
		return
	}
	requests := make([]wire.Request, len(handles))
	for i, handle := range handles {
		requests[i] = wire.Request{Op: wire.OpRelease, Handle: handle}
	}
	ignore := func(int, wire.Reply) error { return nil }
	ctx, cancel := context.WithTimeout(ctx, dropWait)
	defer cancel()
	answered, _, err := s.call(ctx, requests, ignore)
	if err == nil {
		return
	}
	s.retain()
	go func() {
		defer s.release()
		_, _, err := s.call(context.WithoutCancel(ctx), requests[answered:], ignore)
		if mapped := s.mapped(); err != nil && mapped != nil {
			mapped.GiveBack(handles[answered:])
		}
	}()
}
