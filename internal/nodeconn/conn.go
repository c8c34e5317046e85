package nodeconn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/kvstore"
)

// Conn has a session with one incarnation of a node, and opens a new one when that is lost. It is safe for concurrent use.
type Conn struct {
	dialer  *Dialer
	id      clustermap.NodeID
	address string
	// alias is tried before address, if it is set.
	alias string
	// alive ends when the Conn or its dialer is closed, and ends the session with it.
	alive context.Context
	stop  context.CancelCauseFunc

	// current is the latest session, or nil. It may have ended.
	current atomic.Pointer[Session]
	// connecting is the attempt that is under way, if any. The dialer's mu guards it.
	connecting *connectAttempt

	// workers has a Conn for each UCX worker past the first, and turn counts the calls that are spread over them.
	workers []*Conn
	turn    atomic.Uint32
	// nextTry is when such a worker may next try to connect, in Unix nanoseconds. A full node refuses it each time.
	nextTry atomic.Int64
}

// connectAttempt is one try at a new session. All waiting calls share it, and it outlives them. So even calls whose
// deadlines are shorter than a connect get a session in the end.
type connectAttempt struct {
	// done is closed once err is set.
	done chan struct{}
	err  error
}

// NewConn returns a Conn that connects at its first use. alias, if not empty, is another address at which the node was
// once reached, as through a tunnel or a load balancer.
func (d *Dialer) NewConn(id clustermap.NodeID, address, alias string) *Conn {
	c := &Conn{dialer: d, id: id, address: address, alias: alias}
	c.alive, c.stop = context.WithCancelCause(d.alive)
	for range d.ucx.Workers - 1 {
		c.workers = append(c.workers, &Conn{dialer: d, id: id, address: address, alias: alias, alive: c.alive})
	}
	return c
}

// Close ends the Conn and its session. Calls under way fail as if the connection were lost.
func (c *Conn) Close() { c.stop(fmt.Errorf("the node at %s is no longer in use", c.address)) }

// Path returns the path of the live session, if there is one.
func (c *Conn) Path() (Path, bool) {
	if s := c.peek(); s != nil {
		return s.Path, true
	}
	return Path{}, false
}

// Protocol returns the version of the protocol that the live session has, or 0 if there is none.
func (c *Conn) Protocol() compat.Version {
	if s := c.peek(); s != nil {
		return s.Control.Protocol
	}
	return 0
}

// peek returns the live session, or nil. It does not acquire the session, so the caller may only describe it.
func (c *Conn) peek() *Session {
	s := c.current.Load()
	if s == nil || s.Control.Alive.Err() != nil {
		return nil
	}
	return s
}

// slowConnect is how often a call that waits for a session reports the node as slow, through [Hooks.OnLease].
const slowConnect = 200 * time.Millisecond

// Session returns a live session, which the caller must release. If there is none, it waits for one attempt to connect.
// With a live session it takes no lock and allocates nothing.
func (c *Conn) Session(ctx context.Context) (*Session, error) {
	if s := c.LiveSession(); s != nil {
		return s, nil
	}
	a := c.reconnect()
	for {
		select {
		case <-a.done:
			return c.acquireAfter(a)
		case <-time.After(slowConnect):
			c.dialer.onLease(nil)
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: the node at %s did not answer: %w", kvstore.ErrUnavailable, c.address, ctx.Err())
		}
	}
}

// acquireAfter returns the session that a finished attempt has opened, or the reason why there is none.
func (c *Conn) acquireAfter(a *connectAttempt) (*Session, error) {
	switch s := c.current.Load(); {
	case s.acquire():
		return s, nil
	case c.dialer.alive.Err() != nil:
		return nil, kvstore.ErrClosed
	case errors.Is(a.err, kvstore.ErrDenied), errors.Is(a.err, kvstore.ErrFull):
		return nil, a.err
	default:
		return nil, &sessionLostError{cmp.Or(a.err, errors.New("the session ended at once"))}
	}
}

// LiveSession is Session without any waiting: it returns nil if the first worker has no session. The UCX workers take
// turns. One that has no session starts to connect, and leaves its turn to the first.
func (c *Conn) LiveSession() *Session {
	first := c.current.Load()
	if !first.acquire() {
		return nil
	} else if len(c.workers) == 0 || first.Path.Name != pathUCX {
		return first
	}
	turn := int(c.turn.Add(1)) % (len(c.workers) + 1)
	if turn == len(c.workers) {
		return first
	}
	worker := c.workers[turn]
	if s := worker.current.Load(); s.acquire() {
		first.Release()
		return s
	} else if now := time.Now().UnixNano(); now > worker.nextTry.Load() {
		worker.nextTry.Store(now + int64(time.Second))
		worker.reconnect()
	}
	return first
}

// SoleSession is LiveSession for a caller that makes a handle for a later call to use. A handle is valid only in its own
// session, so SoleSession returns nil if several UCX workers take turns.
func (c *Conn) SoleSession() *Session {
	s := c.current.Load()
	if s != nil && len(c.workers) > 0 && s.Path.Name == pathUCX || !s.acquire() {
		return nil
	}
	return s
}

// reconnect returns the attempt that is under way, and starts one if there is none. If a session is live or the Conn is
// closed, it returns an attempt that is already done.
func (c *Conn) reconnect() *connectAttempt {
	d := c.dialer
	d.mu.Lock()
	defer d.mu.Unlock()
	if c.connecting != nil {
		return c.connecting
	}
	a := &connectAttempt{done: make(chan struct{}), err: context.Cause(c.alive)}
	if _, live := c.Path(); live || a.err != nil {
		close(a.done)
		return a
	}
	c.connecting = a
	d.background.Go(func() {
		defer close(a.done)
		var s *Session
		if c.alias != "" && c.alias != c.address {
			s, a.err = c.connect(c.alive, c.alias)
		}
		if s == nil {
			s, a.err = c.connect(c.alive, c.address)
		}
		if a.err == nil {
			c.current.Store(s)
			if d.hooks.OnConnect != nil {
				d.hooks.OnConnect(c.id, s.Path)
			}
			// A caller that has had no session may have missed maps, and need not wait for a renewal to learn that.
			d.onLease(s.Control.Info.GetLease())
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		c.connecting = nil
	})
	return a
}
