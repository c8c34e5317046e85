package port

import (
	"errors"
	"io"
	"net"
	"testing"
)

func TestAConnectionPastTheLimitIsRefusedUntilOneCloses(t *testing.T) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	l := Limit(t.Context(), socket, 1, func(net.Addr) {})
	defer l.Close()
	accepted := make(chan net.Conn)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			accepted <- conn
		}
	}()
	dial := func() net.Conn {
		conn, err := net.Dial("tcp", l.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	dial()
	first := <-accepted
	if _, err := dial().Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the second connection got %v", err)
	}
	_ = first.Close()
	dial()
	_ = (<-accepted).Close()
}
