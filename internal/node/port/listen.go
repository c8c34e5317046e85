package port

import (
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
)

// Listen opens the same port for TCP and for gossip's UDP. If the kernel is to choose the port, it may choose one that is
// free only for TCP, so Listen then tries again.
func Listen(ctx context.Context, address string) (net.Listener, net.PacketConn, error) {
	const tries = 20
	for try := 1; ; try++ {
		streams, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err != nil {
			return nil, nil, err
		}
		packets, err := new(net.ListenConfig).ListenPacket(ctx, "udp", streams.Addr().String())
		if err == nil {
			return streams, packets, nil
		}
		err = errors.Join(err, streams.Close())
		if try == tries || !strings.HasSuffix(address, ":0") {
			return nil, nil, err
		}
	}
}

// Advertised returns the address at which others reach a node. It is given, with any missing host or port filled in from
// the address that the node listens on.
func Advertised(given string, listening *net.TCPAddr) string {
	host, port, _ := net.SplitHostPort(given)
	if port == "" || port == "0" {
		port = strconv.Itoa(listening.Port)
	}
	if host == "" {
		host = listening.IP.String()
		if listening.IP.IsUnspecified() {
			host = firstOutwardIP()
		}
	}
	return net.JoinHostPort(host, port)
}

// firstOutwardIP returns an address of this host that other hosts may be able to reach.
func firstOutwardIP() string {
	addresses, _ := net.InterfaceAddrs() // with none, loopback is all there is
	for _, address := range addresses {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			return network.IP.String()
		}
	}
	return "127.0.0.1"
}

// Limit returns a listener that keeps at most limit connections open. It closes any further one at once, after calling
// refused. It closes all of them when alive ends, because gRPC's own shutdown would wait for a caller that never sends
// its preface.
func Limit(alive context.Context, socket net.Listener, limit int, refused func(net.Addr)) net.Listener {
	return &limitListener{Listener: socket, alive: alive, limit: int64(limit), refused: refused}
}

type limitListener struct {
	net.Listener
	alive   context.Context
	limit   int64
	open    atomic.Int64
	refused func(net.Addr)
}

func (l *limitListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		open := l.open.Add(1)
		stop := context.AfterFunc(l.alive, func() { _ = conn.Close() })
		counted := &countedConn{Conn: conn, unwatch: stop, uncount: sync.OnceFunc(func() { l.open.Add(-1) })}
		if open <= l.limit {
			return counted, nil
		}
		l.refused(conn.RemoteAddr())
		_ = counted.Close()
	}
}

// countedConn counts toward a listener's limit until it is closed.
type countedConn struct {
	net.Conn
	uncount func()
	// unwatch keeps the end of the listener from closing the connection again.
	unwatch func() bool
}

func (c *countedConn) Close() error {
	c.unwatch()
	c.uncount()
	return c.Conn.Close()
}

// tcp returns the socket of a connection that has come from a [Limit] on a TCP listener.
func (c *Conn) tcp() *net.TCPConn { return c.Conn.(*countedConn).Conn.(*net.TCPConn) }

// LeaveLimit stops counting such a connection toward the limit. It is for one that belongs to a session, since sessions
// have limits of their own.
func (c *Conn) LeaveLimit() { c.Conn.(*countedConn).uncount() }
