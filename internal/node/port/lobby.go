package port

import (
	"container/list"
	"context"
	"net"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/retry"
)

// A connection may be idle in a full lobby for lobbyGrace before it is closed to make way. A caller that finds it closed
// connects again. Before its first call it has newcomerGrace, because a client on a busy host may be slow to start, and
// treats a new connection that is closed as a failure.
const (
	lobbyGrace    = time.Second
	newcomerGrace = 5 * time.Second
)

// Lobby bounds the connections whose descriptors nothing else accounts for: those that have not yet shown whose they are,
// and those that make only short calls. When it is full, new connections wait in the kernel's backlog, where they take no
// descriptor, and the one that has been idle for too long is closed. So a crowd of clients delays another node or an
// operator but does not shut them out, and each client in the crowd still gets an answer.
type Lobby struct {
	limit int
	// changed wakes a waiter when a connection has left the lobby or become idle.
	changed chan struct{}

	// mu guards the fields below, and those fields of every Conn that say so.
	mu sync.Mutex
	// taken is the number of connections in the lobby.
	taken int
	// Each *Conn in the lobby that has no call under way is in one of these lists, oldest first. Newcomers are those that
	// have never had a call.
	idle, newcomers list.List
}

// NewLobby returns a lobby for limit connections.
func NewLobby(limit int) *Lobby { return &Lobby{limit: limit, changed: make(chan struct{}, 1)} }

// Conn is a connection that came in through a [Lobby]. Closing it frees its place.
type Conn struct {
	net.Conn
	lobby *Lobby

	// Lobby.mu guards these. The connection is in the lobby while exemptions is 0. Each session on it adds 1, and so does
	// promoting or closing it.
	exemptions, calls int
	hasCalled         bool
	graceEnds         time.Time
	idleEntry         *list.Element

	// mu guards refund, which is nil until the connection has left the lobby for good, and never changes after that.
	mu     sync.Mutex
	refund func()
}

// Serve accepts connections into the lobby until ctx ends, and then closes the listener. It calls serve for each, in a new
// goroutine of the group. serve must see to it that the connection is closed. Several listeners may share a lobby.
func (l *Lobby) Serve(ctx context.Context, listener net.Listener, group *sync.WaitGroup, serve func(*Conn)) {
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for ctx.Err() == nil {
		socket, err := listener.Accept()
		if err != nil {
			_ = retry.Sleep(ctx, 10*time.Millisecond) // The process is out of descriptors, or ctx has ended.
		} else if conn := l.enter(ctx, socket); conn != nil {
			group.Go(func() { serve(conn) })
		}
	}
}

// enter waits for a place for a new connection. If ctx ends first, it closes the connection and returns nil.
func (l *Lobby) enter(ctx context.Context, socket net.Conn) *Conn {
	c := &Conn{Conn: socket, lobby: l}
	for {
		entered, oldest, wait := l.tryEnter(c)
		if entered {
			return c
		}
		if wait <= 0 {
			_ = oldest.Close()
			continue
		}
		retry.SleepUnless(ctx, wait, l.changed)
		if ctx.Err() != nil {
			_ = socket.Close()
			return nil
		}
	}
}

// tryEnter gives c a place if there is one. Otherwise it returns how long to wait. If that is not positive, the grace of
// the connection oldest has ended, and the caller closes it.
func (l *Lobby) tryEnter(c *Conn) (entered bool, oldest *Conn, wait time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.taken < l.limit {
		c.count()
		return true, nil, 0
	}
	wait = lobbyGrace
	for _, front := range []*list.Element{l.idle.Front(), l.newcomers.Front()} {
		if front == nil {
			continue
		}
		candidate := front.Value.(*Conn)
		if left := time.Until(candidate.graceEnds); left < wait {
			oldest, wait = candidate, left
		}
	}
	return false, oldest, wait
}

// idleQueue returns the list that the connection is in while it is idle, and its grace there. It needs Lobby.mu.
func (c *Conn) idleQueue() (*list.List, time.Duration) {
	if c.hasCalled {
		return &c.lobby.idle, lobbyGrace
	}
	return &c.lobby.newcomers, newcomerGrace
}

// count puts the connection in the lobby, unless it is exempt. It needs Lobby.mu.
func (c *Conn) count() {
	if c.exemptions > 0 {
		return
	}
	c.lobby.taken++
	if c.calls == 0 {
		queue, grace := c.idleQueue()
		c.graceEnds = time.Now().Add(grace)
		c.idleEntry = queue.PushBack(c)
	}
}

// add changes c.calls or c.exemptions. It takes the connection out of the lobby, and counts it again in its new state.
func (c *Conn) add(counter *int, delta int) {
	l := c.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.exemptions == 0 {
		l.taken--
		queue, _ := c.idleQueue()
		queue.Remove(c.idleEntry) // This does nothing if the connection has calls, and so is not in the queue.
	}
	*counter += delta
	c.hasCalled = true
	c.count()
	parallel.Wake(l.changed)
}

// BeginCall keeps the connection from being closed as idle, until done is called.
func (c *Conn) BeginCall() (done func()) {
	c.add(&c.calls, 1)
	return func() { c.add(&c.calls, -1) }
}

// BeginSession takes the connection out of the lobby until done is called, because a session's cost includes it.
func (c *Conn) BeginSession() (done func()) {
	c.add(&c.exemptions, 1)
	return func() { c.add(&c.exemptions, -1) }
}

// Promote takes the connection out of the lobby for good, unless charge fails. charge accounts for the connection
// elsewhere, and is not called if the connection has been promoted already. Its refund is called once, when the
// connection closes.
func (c *Conn) Promote(charge func() (refund func(), err error)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.refund != nil {
		return nil
	}
	refund, err := charge()
	if err != nil {
		return err
	}
	c.refund = sync.OnceFunc(refund)
	c.add(&c.exemptions, 1)
	return nil
}

// Exempt takes the connection out of the lobby for good, at no charge.
func (c *Conn) Exempt() {
	_ = c.Promote(func() (func(), error) { return func() {}, nil }) // Only a charge can fail.
}

// Close closes the connection, and frees its place or refunds its charge. It may be repeated.
func (c *Conn) Close() error {
	err := c.Conn.Close()
	c.Exempt() // This sets refund, unless Promote has.
	c.refund()
	return err
}
