package server

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"time"
)

// demux shares the node's one port. It is the listener of the streams that divert leaves.
type demux struct {
	net.Listener
	alive context.Context
	rest  chan net.Conn
}

// newDemux sorts streams by their first byte, until the listener is closed.
func newDemux(alive context.Context, l net.Listener, timeout time.Duration, background *sync.WaitGroup, divert func(byte, net.Conn) bool) *demux {
	d := &demux{l, alive, make(chan net.Conn)}
	background.Go(func() {
		for alive.Err() == nil {
			conn, err := l.Accept()
			if err != nil {
				time.Sleep(10 * time.Millisecond) // out of descriptors, or closing
				continue
			}
			background.Go(func() { d.sort(conn, timeout, divert) })
		}
	})
	return d
}

func (d *demux) sort(conn net.Conn, timeout time.Duration, divert func(byte, net.Conn) bool) {
	first := make([]byte, 1)
	_ = conn.SetReadDeadline(time.Now().Add(timeout))
	if _, err := io.ReadFull(conn, first); err != nil {
		_ = conn.Close()
		return
	}
	if _ = conn.SetReadDeadline(time.Time{}); divert(first[0], conn) {
		return
	}
	select {
	case d.rest <- &unread{conn, io.MultiReader(bytes.NewReader(first), conn)}:
	case <-d.alive.Done():
	}
}

func (d *demux) Accept() (net.Conn, error) {
	select {
	case conn := <-d.rest:
		return conn, nil
	case <-d.alive.Done():
		return nil, net.ErrClosed
	}
}

// unread is a connection with its first byte put back.
type unread struct {
	net.Conn
	whole io.Reader
}

func (u *unread) Read(p []byte) (int, error) { return u.whole.Read(p) }
