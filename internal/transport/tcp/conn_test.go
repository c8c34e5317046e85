package tcp

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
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
