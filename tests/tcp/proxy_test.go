package tcp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	tcppath "github.com/remotedram/remotedram/internal/transport/tcp"
)

// connKind is what a connection is for. The two kinds of the tcp path have the numbers of their hellos.
type connKind byte

const (
	// other is gRPC, or anything under TLS.
	other connKind = iota
	frames
	bulk
)

// flow is one direction of the connections of one kind.
type flow struct {
	kind   connKind
	toNode bool
}

// proxy passes connections on to one node. It records their bytes, and stalls or diverts them as a test asks.
type proxy struct {
	t             *testing.T
	address, node string
	running       sync.WaitGroup

	// mu guards the fields below.
	mu       sync.Mutex
	links    []link
	stalls   []*stall
	seen     map[flow][]byte
	diverted map[connKind]string
}

// link is a client's connection, with the proxy's own to the node.
type link struct {
	kind         connKind
	client, node *net.TCPConn
}

// stall stops one connection in one direction. The proxy reads no more of it meanwhile.
type stall struct {
	t    *testing.T
	flow flow
	// after is how many more bytes may pass first. proxy.mu guards it.
	after        int
	began, ended chan struct{}
	end          func()
}

// startProxy listens on loopback until the test ends.
func startProxy(t *testing.T, node string) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	p := &proxy{t: t, address: listener.Addr().String(), node: node, seen: map[flow][]byte{}, diverted: map[connKind]string{}}
	p.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.serve(client.(*net.TCPConn)) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		p.running.Wait()
	})
	return p
}

// serve passes one connection on. Its sockets are closed when the test ends.
func (p *proxy) serve(client *net.TCPConn) {
	closeWithTest(p.t, client)
	start := make([]byte, 2)
	if _, err := io.ReadFull(client, start); err != nil {
		return
	}
	l := link{client: client}
	if start[0] == tcppath.FirstByte {
		l.kind = connKind(start[1])
	}
	p.mu.Lock()
	address := cmp.Or(p.diverted[l.kind], p.node)
	p.mu.Unlock()
	node, err := net.Dial("tcp", address)
	if err != nil {
		_ = client.Close()
		return
	}
	closeWithTest(p.t, node)
	l.node = node.(*net.TCPConn)
	p.mu.Lock()
	p.links = append(p.links, l)
	p.mu.Unlock()
	_, _ = node.Write(start) // pump notices a failure.
	p.running.Go(func() { p.pump(flow{l.kind, true}, l.client, l.node) })
	p.pump(flow{l.kind, false}, l.node, l.client)
}

func closeWithTest(t *testing.T, conn net.Conn) {
	context.AfterFunc(t.Context(), func() { _ = conn.Close() })
}

// pump copies one direction of a connection, and passes its end on. If the proxy itself has closed a socket, the other
// side is told nothing.
func (p *proxy) pump(f flow, from, to *net.TCPConn) {
	buffer := make([]byte, 16<<10)
	for {
		n, err := from.Read(buffer)
		if s := p.record(f, buffer[:n]); s != nil {
			close(s.began)
			select {
			case <-s.ended:
			case <-p.t.Context().Done():
			}
		}
		if err == nil {
			_, err = to.Write(buffer[:n])
		}
		switch {
		case err == nil:
			continue
		case errors.Is(err, io.EOF):
			_ = to.CloseWrite()
		case !errors.Is(err, net.ErrClosed):
			_, _ = from.Close(), to.Close()
		}
		return
	}
}

// record keeps bytes that are about to pass, and returns the stall that they begin, if any.
func (p *proxy) record(f flow, bytes []byte) *stall {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.seen[f] = append(p.seen[f], bytes...)
	i := slices.IndexFunc(p.stalls, func(s *stall) bool { return s.flow == f })
	if i < 0 {
		return nil
	}
	s := p.stalls[i]
	s.after -= len(bytes)
	if s.after >= 0 {
		return nil
	}
	p.stalls = slices.Delete(p.stalls, i, i+1)
	return s
}

// stallAfter stalls the connection that takes a flow past so many more bytes.
func (p *proxy) stallAfter(f flow, bytes int) *stall {
	s := &stall{t: p.t, flow: f, after: bytes, began: make(chan struct{}), ended: make(chan struct{})}
	s.end = func() { close(s.ended) }
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stalls = append(p.stalls, s)
	return s
}

// await returns once the stall has begun.
func (s *stall) await() {
	s.t.Helper()
	select {
	case <-s.began:
	case <-time.After(testutil.Patience):
		s.t.Fatalf("too few bytes have passed in %+v", s.flow)
	}
}

// divert sends further connections of one kind to another node, which knows none of their sessions and so refuses them.
func (p *proxy) divert(kind connKind, node string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.diverted[kind] = node
}

// endSessionsUnnoticed closes the node's side of all connections but the bulk ones. Their clients just hear no more.
func (p *proxy) endSessionsUnnoticed() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.links {
		if l.kind != bulk {
			_ = l.node.Close()
		}
	}
}

// hangUp ends what the clients of one kind of connection read, although the node has not closed them.
func (p *proxy) hangUp(kind connKind) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.links {
		if l.kind == kind {
			_ = l.client.CloseWrite()
		}
	}
}

// bytesOf returns what has been read of a flow so far.
func (p *proxy) bytesOf(f flow) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.seen[f]
}

// sawZeroCopy reports whether the node's first message on a bulk connection was a zero-copy payload.
func (p *proxy) sawZeroCopy() bool {
	const accepted, zeroCopyPayload = 1, 3
	return bytes.HasPrefix(p.bytesOf(flow{bulk, false}), []byte{accepted, zeroCopyPayload, 0})
}
