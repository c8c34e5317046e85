package tcp

import (
	"context"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/transport"
)

const (
	// MaxBulkConns is the most bulk connections of one session.
	MaxBulkConns = 8
	// bulkBuffer is how many bytes a bulk connection reads at once. It is small, since as much of a payload is copied twice.
	bulkBuffer = 1 << 10
	// refusalPause is how long a client opens no bulk connection after it has failed to.
	refusalPause = time.Second
)

// bulkPool has the client's bulk connections, which it opens as they are needed. It closes one that has been idle for the
// session's timeout, since each takes a descriptor and buffers at both ends, and one burst would otherwise take them for good.
type bulkPool struct {
	dial    Dialer
	secret  transport.Secret
	timeout time.Duration
	// alive ends when the path fails or is shut down, and its cause says why. All its sockets are then closed.
	alive context.Context
	fail  context.CancelCauseFunc
	// background has the goroutines that end idle connections, and those of abandoned calls.
	background sync.WaitGroup

	// mu guards the fields below.
	mu sync.Mutex
	// idle is a stack, so that a lone caller keeps to one connection, whose congestion window stays open.
	idle []*bulkConn
	// expiring is set while a goroutine runs closeExpired.
	expiring bool
	// count includes the connections that are being opened, used or ended.
	count int
	// waiters are the calls that wait for a connection, oldest first. Each is sent one, or nil to look again.
	waiters []chan *bulkConn
	// noDialBefore is the end of the pause after a refusal.
	noDialBefore time.Time
	// abandoned has a channel for each abandoned call that the node may still be handling. It is closed once that has ended.
	abandoned map[chan struct{}]bool
}

// bulkConn is one bulk connection. One goroutine uses it at a time.
type bulkConn struct {
	*stream
	// head is the buffer for a request and the header of its payload.
	head []byte
	// unwatch keeps the end of the path from closing the socket, which has been closed already.
	unwatch func() bool
	// expires is when the connection is closed, if it stays idle.
	expires time.Time
}

func (p *bulkPool) init(dial Dialer, secret transport.Secret, timeout time.Duration) {
	p.dial, p.secret, p.timeout, p.abandoned = dial, secret, timeout, map[chan struct{}]bool{}
	p.alive, p.fail = context.WithCancelCause(context.Background())
}

// open attaches a new connection to the session. The caller must see to it that the end of the path closes it.
func (p *bulkPool) open(ctx context.Context, purpose byte, bufferSize int) (*stream, error) {
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	defer context.AfterFunc(p.alive, cancel)()
	dialed, err := p.dial(ctx)
	if err != nil {
		return nil, err
	}
	var s *stream
	err = sayHello(ctx, dialed, purpose, p.secret)
	if err == nil {
		s, err = takeOver(dialed, bufferSize, p.timeout)
	}
	if err != nil {
		_ = dialed.Socket.Close()
		return nil, err
	}
	s.Socket.reading.spin = transport.ClientSpinner.SpinUnlessCrowded
	return s, nil
}

// closeWithPath has a connection closed when the path ends, unless unwatch is called first.
func (p *bulkPool) closeWithPath(s *stream) (unwatch func() bool) {
	return context.AfterFunc(p.alive, func() { _ = s.Socket.Close() })
}

// acquire returns an idle connection or a new one. If there can be neither, it waits for one in use if wait is set and
// there is any, and otherwise fails with [transport.ErrNoBulkConn].
func (p *bulkPool) acquire(ctx context.Context, wait bool) (*bulkConn, error) {
	for ctx.Err() == nil && p.alive.Err() == nil {
		conn, mayDial, waiter := p.tryAcquire(wait)
		switch {
		case mayDial:
			conn = p.dialBulk(ctx)
		case waiter != nil:
			conn = p.await(ctx, waiter)
		case conn == nil:
			return nil, transport.ErrNoBulkConn
		}
		if conn != nil {
			return conn, nil
		}
	}
	if p.alive.Err() != nil {
		return nil, context.Cause(p.alive)
	}
	return nil, ctx.Err()
}

// tryAcquire returns at most one of these: an idle connection, the right to dial one, or a place among the waiters.
func (p *bulkPool) tryAcquire(wait bool) (conn *bulkConn, mayDial bool, waiter chan *bulkConn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch last := len(p.idle) - 1; {
	case last >= 0:
		conn = p.idle[last]
		p.idle = slices.Delete(p.idle, last, last+1)
	case p.count < MaxBulkConns && time.Now().After(p.noDialBefore):
		p.count++
		mayDial = true
	case wait && p.count > 0:
		waiter = make(chan *bulkConn, 1)
		p.waiters = append(p.waiters, waiter)
	}
	return conn, mayDial, waiter
}

// dialBulk opens a connection that has been counted already. It returns nil if that fails, as it does when the node is
// short of descriptors. The session does not depend on bulk connections, so that is no failure of the path.
func (p *bulkPool) dialBulk(ctx context.Context) *bulkConn {
	s, err := p.open(ctx, forBulk, bulkBuffer)
	if err != nil {
		p.uncount(ctx.Err() == nil)
		return nil
	}
	return &bulkConn{stream: s, unwatch: p.closeWithPath(s)}
}

// await returns what a waiter is sent, or nil once ctx has ended.
func (p *bulkPool) await(ctx context.Context, waiter chan *bulkConn) *bulkConn {
	select {
	case conn := <-waiter:
		return conn
	case <-ctx.Done():
	}
	p.mu.Lock()
	p.waiters = slices.DeleteFunc(p.waiters, func(w chan *bulkConn) bool { return w == waiter })
	p.mu.Unlock()
	if len(waiter) > 0 {
		return <-waiter
	}
	return nil
}

// release gives a connection to the oldest waiter, or makes it idle.
func (p *bulkPool) release(conn *bulkConn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiters) > 0 {
		p.waiters[0] <- conn
		p.waiters = p.waiters[1:]
		return
	}
	conn.expires = time.Now().Add(p.timeout)
	p.idle = append(p.idle, conn)
	if !p.expiring {
		p.expiring = true
		p.background.Go(p.closeExpired)
	}
}

// closeExpired closes idle connections as they expire. It returns once it finds none that is idle, or the path has ended.
func (p *bulkPool) closeExpired() {
	for {
		conn, pause := p.takeExpired()
		if conn != nil {
			_ = conn.Socket.tcp.CloseWrite() // after an error, the wait for the node ends at once
			p.closeAfterNode(conn)
			p.uncount(false)
		} else if pause == 0 || retry.Sleep(p.alive, pause) != nil {
			return
		}
	}
}

// takeExpired returns the oldest idle connection if that has expired, and otherwise the time until it does. If none is idle, it
// returns neither, and its caller is no longer the goroutine of closeExpired.
func (p *bulkPool) takeExpired() (_ *bulkConn, pause time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		p.expiring = false
		return nil, 0
	}
	oldest := p.idle[0]
	if left := time.Until(oldest.expires); left > 0 {
		return nil, left
	}
	p.idle = slices.Delete(p.idle, 0, 1)
	return oldest, 0
}

// closeAfterNode closes a connection whose sending half is closed. It waits for the node, which counts the connection against
// [MaxBulkConns] until it has closed its own end.
func (p *bulkPool) closeAfterNode(conn *bulkConn) {
	_, _ = io.Copy(io.Discard, conn.Socket.tcp)
	conn.unwatch()
	_ = conn.Socket.tcp.Close()
}

// uncount forgets a connection that has been closed or could not be opened, and has all waiters look again.
func (p *bulkPool) uncount(refused bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.count--
	if refused {
		p.noDialBefore = time.Now().Add(refusalPause)
	}
	for _, waiter := range p.waiters {
		waiter <- nil
	}
	p.waiters = nil
}

// CallBulk implements [transport.BulkConn].
func (p *bulkPool) CallBulk(ctx context.Context, payload *transport.BulkPayload, encode func([]byte) []byte, decode func([]byte) error,
) (sent bool, err error) {
	conn, err := p.acquire(ctx, payload.WaitForConn)
	if err != nil {
		return false, err
	}
	transport.BeginCall()
	defer transport.EndCall()
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = conn.Socket.SetDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	reply, err := conn.exchange(payload, encode)
	cancelled := !stop()
	if cancelled {
		<-interrupted
		_ = conn.Socket.SetDeadline(time.Time{})
	}
	switch {
	case err == nil:
		defer p.release(conn)
		return true, decode(reply)
	case cancelled:
		p.abandon(conn, payload.Outgoing)
		return true, ctx.Err()
	default:
		p.fail(peerGone(err))
		p.uncount(false)
		return true, context.Cause(p.alive)
	}
}

// exchange sends a request with any outgoing payload, receives any incoming one, and returns the reply.
func (c *bulkConn) exchange(payload *transport.BulkPayload, encode func([]byte) []byte) ([]byte, error) {
	var outgoing, incoming []byte
	if payload.Outgoing {
		outgoing = payload.Bytes
	} else {
		incoming = payload.Bytes
	}
	// The frame's header is filled in once its length is known.
	c.head = encode(append(c.head[:0], make([]byte, headerSize)...))
	header{kind: kindFrame, length: len(c.head) - headerSize}.appendTo(c.head[:0])
	c.head = header{kind: kindPayload, length: len(outgoing)}.appendTo(c.head)
	if err := c.write(c.head, outgoing, nil); err != nil {
		return nil, err
	}
	h, err := c.in.peekHeader()
	if err == nil && h.kind != kindFrame {
		payload.Received = h.length
		err = c.receivePayload(h, incoming)
	}
	if err != nil {
		return nil, err
	}
	_, reply, err := c.in.frame()
	return reply, err
}

// receivePayload reads the message that starts with h into the start of buffer, and sends any receipt for it.
func (c *bulkConn) receivePayload(h header, buffer []byte) error {
	if h.kind == kindReceipt || h.length > len(buffer) {
		return errGarbage
	}
	_, err := c.in.begin(h.kind)
	if err == nil {
		_, err = io.ReadFull(&c.in, buffer[:h.length])
	}
	if err == nil && h.kind == kindZeroCopyPayload {
		err = c.write(header{kind: kindReceipt}.appendTo(c.head[:0]), nil, nil)
	}
	return err
}

// abandon ends the connection of a cancelled call, which may have stopped in the middle of a message. The node goes on reading
// what it has been sent. After an outgoing payload, only its reply proves that it has finished: a proxy may close the connection
// before that. If no reply comes, the path fails.
func (p *bulkPool) abandon(conn *bulkConn, outgoing bool) {
	ended := make(chan struct{})
	p.mu.Lock()
	p.abandoned[ended] = true
	p.mu.Unlock()
	p.background.Go(func() {
		err := conn.Socket.tcp.CloseWrite()
		if err == nil && outgoing {
			_, _, err = conn.in.frame()
		}
		if err != nil && outgoing {
			p.fail(peerGone(err))
		}
		p.closeAfterNode(conn)
		p.mu.Lock()
		delete(p.abandoned, ended)
		p.mu.Unlock()
		close(ended)
		p.uncount(false)
	})
}

// AwaitAbandoned implements [transport.BulkConn].
func (p *bulkPool) AwaitAbandoned(ctx context.Context) error {
	p.mu.Lock()
	calls := slices.Collect(maps.Keys(p.abandoned))
	p.mu.Unlock()
	for _, ended := range calls {
		select {
		case <-ended:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return context.Cause(p.alive)
}
