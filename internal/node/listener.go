package node

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
)

// listener hangs up on connections past a limit, and on all of them when the
// node closes. gRPC alone would wait for one that never says hello.
type listener struct {
	net.Listener
	alive   context.Context
	room    atomic.Int64
	refused func(net.Addr)
}

func newListener(alive context.Context, socket net.Listener, limit int64, refused func(net.Addr)) *listener {
	l := &listener{Listener: socket, alive: alive, refused: refused}
	l.room.Store(limit)
	return l
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if l.room.Add(-1) < 0 {
			l.room.Add(1)
			l.refused(conn.RemoteAddr())
			_ = conn.Close()
			continue
		}
		stop := context.AfterFunc(l.alive, func() { _ = conn.Close() })
		return &countedConn{conn, sync.OnceFunc(func() {
			stop()
			l.room.Add(1)
		})}, nil
	}
}

type countedConn struct {
	net.Conn
	uncount func()
}

func (c *countedConn) Close() error {
	c.uncount()
	return c.Conn.Close()
}
