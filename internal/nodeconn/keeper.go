package nodeconn

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/kvstore"
)

// Conn has a session with one incarnation of a node, and makes a new one when that is lost.
type Conn struct {
	dialer  *Dialer
	id      clustermap.NodeID
	address string
	// alias is tried before address, if it is set.
	alias  string
	alive  context.Context
	retire context.CancelCauseFunc

	current atomic.Pointer[Session]
	// attempt is the try at a session that is under way, if any. The dialer's mu guards it.
	attempt *attempt

	// others have the sessions of any further UCX workers, and turn says whose is next.
	others []*Conn
	turn   atomic.Uint32
	// nextTry keeps one of those from asking a full node again and again.
	nextTry atomic.Int64
}

// attempt is one try at a new session. All waiting calls share it and it outlives
// them, so calls whose deadlines are shorter than a connect still get one in the end.
type attempt struct {
	// done is closed once err is set.
	done chan struct{}
	err  error
}

// NewConn returns one that connects at its first use. alias, if not empty, is where the node
// was once found instead, as through a tunnel or a load balancer.
func (d *Dialer) NewConn(id clustermap.NodeID, address, alias string) *Conn {
	k := &Conn{dialer: d, id: id, address: address, alias: alias}
	k.alive, k.retire = context.WithCancelCause(d.alive)
	for range d.ucx.Workers - 1 {
		k.others = append(k.others, &Conn{dialer: d, id: id, address: address, alias: alias, alive: k.alive})
	}
	return k
}

// Close ends the keeper and its session. Calls under way fail as if the connection were lost.
func (k *Conn) Close() { k.retire(fmt.Errorf("the node at %s is no longer in use", k.address)) }

// Path returns that of the live session, if there is one.
func (k *Conn) Path() (Path, bool) {
	if s := k.current.Load(); s != nil && s.Control.Alive.Err() == nil {
		return s.Path, true
	}
	return Path{}, false
}

// slowConnect is how often a wait for a session is reported.
const slowConnect = 200 * time.Millisecond

// Session returns a live session, which the caller must release. It tries once to connect.
func (k *Conn) Session(ctx context.Context) (*Session, error) {
	if s := k.inTurn(); s != nil {
		return s, nil
	}
	a := k.reconnect()
	for waiting := true; waiting; {
		select {
		case <-a.done:
			waiting = false
		case <-time.After(slowConnect):
			k.dialer.heard(nil)
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: the node at %s did not answer: %w", kvstore.ErrUnavailable, k.address, ctx.Err())
		}
	}
	switch s := k.current.Load(); {
	case s.acquire():
		return s, nil
	case k.dialer.alive.Err() != nil:
		return nil, kvstore.ErrClosed
	case errors.Is(a.err, kvstore.ErrDenied), errors.Is(a.err, kvstore.ErrFull):
		return nil, a.err
	case a.err != nil:
		return nil, &lostError{a.err}
	default:
		return nil, &lostError{errors.New("the session ended at once")}
	}
}

// inTurn acquires the next worker's session, or else the first's. No call waits for a further one to connect.
func (k *Conn) inTurn() *Session {
	first := k.current.Load()
	if !first.acquire() {
		return nil
	} else if len(k.others) == 0 || first.Path.Name != pathUCX {
		return first
	}
	turn := int(k.turn.Add(1)) % (len(k.others) + 1)
	if turn == len(k.others) {
		return first
	}
	other := k.others[turn]
	if s := other.current.Load(); s.acquire() {
		first.Release()
		return s
	} else if now := time.Now().UnixNano(); now > other.nextTry.Load() {
		other.nextTry.Store(now + int64(time.Second))
		other.reconnect()
	}
	return first
}

// reconnect returns the attempt that is under way, and starts one if none is.
func (k *Conn) reconnect() *attempt {
	d := k.dialer
	d.mu.Lock()
	defer d.mu.Unlock()
	if k.attempt != nil {
		return k.attempt
	}
	a := &attempt{done: make(chan struct{}), err: context.Cause(k.alive)}
	if _, live := k.Path(); live || a.err != nil {
		close(a.done)
		return a
	}
	k.attempt = a
	d.background.Go(func() {
		defer close(a.done)
		var s *Session
		if k.alias != "" && k.alias != k.address {
			s, a.err = k.connect(k.alive, k.alias)
		}
		if s == nil {
			s, a.err = k.connect(k.alive, k.address)
		}
		if a.err == nil {
			if k.current.Store(s); d.hooks.OnConnect != nil {
				d.hooks.OnConnect(k.id, s.Path)
			}
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		k.attempt = nil
	})
	return a
}
