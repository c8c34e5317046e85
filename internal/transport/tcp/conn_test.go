package tcp

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/remotedram/remotedram/internal/testutil/check"
	"github.com/remotedram/remotedram/internal/transport"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must = check.Must

func listen(t testing.TB) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// streamPair returns the two ends of a new connection.
func streamPair(t *testing.T, listener net.Listener) (client, node Stream) {
	wrap := func(conn net.Conn, err error) Stream {
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		must(t, conn.(*net.TCPConn).SetLinger(0)) // or a fuzzer would use up the ports
		socket := NewSocket(conn, conn.(*net.TCPConn))
		return Stream{Socket: socket, Inner: socket}
	}
	return wrap(net.Dial("tcp", listener.Addr().String())), wrap(listener.Accept())
}

// echo is a handler that answers a frame with itself. It reads half of a payload, and sends one to a bulk call that has none.
type echo struct{}

func (echo) Flush() {}

func (echo) Handle(request, reply []byte, bulk transport.BulkTransfer) (_ []byte, _ transport.DeferredReply, err error) {
	if bulk != nil && bulk.Remaining() > 0 {
		err = bulk.Receive(make([]byte, bulk.Remaining()/2))
	} else if bulk != nil {
		err = bulk.Answer(request, request, 0)
	}
	return append(reply, request...), nil, err
}

// countingConn stands in for TLS, which the path calls once for each write to the socket. It changes no bytes.
type countingConn struct {
	net.Conn
	writes atomic.Int32
	// beforeWrite is given the number of each write. The first is that of the hello, or of its answer.
	beforeWrite func(int32)
}

func (c *countingConn) Write(p []byte) (int, error) {
	c.beforeWrite(c.writes.Add(1))
	return c.Conn.Write(p)
}

func count(s *Stream, beforeWrite func(int32)) *countingConn {
	c := &countingConn{Conn: s.Socket, beforeWrite: beforeWrite}
	s.Inner, s.Encrypted = c, true
	return c
}

// serveEcho runs the node's end of a frame connection until the test ends.
func serveEcho(t *testing.T, node Stream) {
	done := make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		if hello, err := ReadHello(node); err == nil {
			_ = NewLink(hello, LinkConfig{Timeout: time.Hour}).Serve(t.Context(), echo{})
		}
	}()
}

func TestCallersThatSendDuringAWriteShareTheNext(t *testing.T) {
	const callers = 100
	client, node := streamPair(t, listen(t))
	serveEcho(t, node)
	writing, proceed := make(chan struct{}), make(chan struct{})
	counter := count(&client, func(write int32) {
		if write == 2 {
			close(writing)
			<-proceed
		}
	})
	conn, err := Dial(t.Context(), func(context.Context) (Stream, error) { return client, nil }, transport.Secret{}, time.Hour)
	must(t, err)
	defer conn.Close()
	defer conn.ShutDown()
	send := func(slot int) error { return conn.Send(slot, fmt.Append(conn.Buffer(slot), "frame ", slot)) }

	first := make(chan error)
	go func() { first <- send(0) }()
	<-writing
	for slot := 1; slot < callers; slot++ {
		must(t, send(slot))
	}
	close(proceed)
	must(t, <-first)
	// The last caller asks first, and so reads the replies of all the others.
	for slot := callers - 1; slot >= 0; slot-- {
		reply, err := conn.Receive(t.Context(), slot)
		must(t, err)
		if string(reply) != fmt.Sprint("frame ", slot) {
			t.Errorf("slot %d has the reply %q", slot, reply)
		}
	}
	if writes := counter.writes.Load() - 1; writes != 2 {
		t.Errorf("%d frames took %d writes", callers, writes)
	}
}

func TestFramesThatArriveTogetherAreAnsweredInOneWrite(t *testing.T) {
	client, node := streamPair(t, listen(t))
	counter := count(&node, func(int32) {})
	serveEcho(t, node)
	must(t, sayHello(t.Context(), client, forFrames, transport.Secret{}))
	var frames []byte
	for slot := range 50 {
		frames = appendFrame(frames, slot, fmt.Append(nil, slot))
	}
	_, err := client.Inner.Write(frames)
	must(t, err)
	replies := make([]byte, len(frames))
	_, err = io.ReadFull(client.Inner, replies)
	must(t, err)
	if writes := counter.writes.Load() - 1; writes != 1 || !bytes.Equal(replies, frames) {
		t.Errorf("%d writes have carried %q", writes, replies)
	}
}

// dialEcho returns the client's end of a session with an echo, and the node's end. With encrypted, the client's writes are sealed.
func dialEcho(t *testing.T, timeout time.Duration, encrypted bool) (*Conn, *Link) {
	listener, links := listen(t), make(chan *Link, 1)
	var link atomic.Pointer[Link]
	var servers sync.WaitGroup
	t.Cleanup(servers.Wait)
	dial := func(context.Context) (Stream, error) {
		client, node := streamPair(t, listener)
		if encrypted {
			count(&client, func(int32) {})
		}
		servers.Go(func() {
			defer node.Socket.Close()
			hello, err := ReadHello(node)
			if err == nil && hello.ForBulk {
				link.Load().ServeBulk(hello)
			} else if err == nil {
				link.Store(NewLink(hello, LinkConfig{Timeout: time.Hour}))
				links <- link.Load()
				_ = link.Load().Serve(t.Context(), echo{})
			}
		})
		return client, nil
	}
	conn, err := Dial(t.Context(), dial, transport.Secret{}, timeout)
	must(t, err)
	t.Cleanup(conn.Close)
	t.Cleanup(conn.ShutDown)
	return conn, <-links
}

func TestIdleBulkConnectionsAreClosedAndOpenedAgain(t *testing.T) {
	conn, link := dialEcho(t, time.Second, false)
	open := func() (atClient, atNode int) {
		conn.mu.Lock()
		defer conn.mu.Unlock()
		link.mu.Lock()
		defer link.mu.Unlock()
		return conn.count, link.bulkConns
	}
	for range 2 {
		var burst []*bulkConn
		for range MaxBulkConns {
			bulk, err := conn.acquire(t.Context(), false)
			must(t, err)
			burst = append(burst, bulk)
		}
		for _, bulk := range burst {
			conn.release(bulk)
		}
		// A lone caller keeps one connection in use, and must never find it closed.
		request := func(b []byte) []byte { return append(b, "request"...) }
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
			_, err := conn.CallBulk(t.Context(), &transport.BulkPayload{Bytes: make([]byte, 100)}, request, func([]byte) error { return nil })
			must(t, err)
			atClient, atNode := open()
			if atClient == 1 && atNode == 1 {
				break
			} else if time.Now().After(deadline) {
				t.Fatalf("the client still has %d bulk connections, and the node %d", atClient, atNode)
			}
		}
	}
}

func TestAnIdleConnectionKeepsNoLargeBufferForSending(t *testing.T) {
	conn, _ := dialEcho(t, time.Hour, true)
	for _, size := range []int{200_000, 100, 100_000, 200_000} {
		frame := bytes.Repeat([]byte{byte(size)}, size)
		must(t, conn.Send(0, append(conn.Buffer(0), frame...)))
		reply, err := conn.Receive(t.Context(), 0)
		must(t, err)
		if !bytes.Equal(reply, frame) {
			t.Fatalf("a frame of %d bytes has come back changed", size)
		}
		conn.Discard(0)
		conn.out.awaitBacklog()
		if kept := max(cap(conn.out.queued), cap(conn.out.batch), cap(conn.frames.sealed), cap(conn.frames.Socket.sealed)); kept > maxOwned {
			t.Errorf("after a frame of %d bytes, a buffer of %d is kept", size, kept)
		}
	}
}
