package consensus

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// streams is a [raft.StreamLayer] on the node's one port. Each stream opens with a header that names the cluster, the
// era and the server that it is for, since another server may have taken over the address.
type streams struct {
	config   Config
	accepted chan net.Conn
	// alive ends when the server is halted.
	alive context.Context
	stop  context.CancelFunc
	// link is the current link. It has ended while the server is cut off, whether for a while or for good.
	link atomic.Pointer[link]
	// dialed maps each open stream that this side dialed to its [raft.ServerAddress].
	dialed sync.Map
}

func newStreams(config Config) *streams {
	s := &streams{config: config, accepted: make(chan net.Conn)}
	s.alive, s.stop = context.WithCancel(context.Background())
	s.connect()
	return s
}

// link is one period during which the server is connected. All streams of the period close when it ends.
type link struct {
	context.Context
	cut context.CancelFunc
}

func (s *streams) connect() {
	ctx, cut := context.WithCancel(s.alive)
	s.link.Store(&link{ctx, cut})
}

func (s *streams) isCutOff() bool { return s.link.Load().Err() != nil }

// setCutOff closes all streams and refuses new ones, or allows them again. Only one goroutine may call it.
func (s *streams) setCutOff(cut bool) {
	if cut {
		s.link.Load().cut()
	} else if s.isCutOff() {
		s.connect()
	}
}

// header returns the numbers that open a stream to the server id.
func (s *streams) header(id clustermap.NodeID) [3]uint64 {
	return [3]uint64{s.config.Cluster, s.config.Era, uint64(id)}
}

// admit checks the header of an incoming stream, and passes the stream on to Accept.
func (s *streams) admit(conn net.Conn) {
	var header [3]uint64
	_ = conn.SetReadDeadline(time.Now().Add(10 * time.Second))
	if s.isCutOff() || binary.Read(conn, binary.BigEndian, &header) != nil || header != s.header(s.config.ID) {
		_ = conn.Close()
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	select {
	case s.accepted <- s.track(conn):
	case <-s.alive.Done():
	}
}

func (s *streams) Accept() (net.Conn, error) {
	select {
	case conn := <-s.accepted:
		return conn, nil
	case <-s.alive.Done():
		return nil, net.ErrClosed
	}
}

func (s *streams) Close() error {
	s.stop()
	return nil
}

// address is a [net.Addr] that keeps the form of serverAddress.
type address string

func (address) Network() string  { return "tcp" }
func (a address) String() string { return string(a) }

func (s *streams) Addr() net.Addr { return address(serverAddress(s.config.ID, s.config.Address)) }

func (s *streams) Dial(to raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(s.link.Load(), timeout)
	defer cancel()
	id, hostPort := s.config.locate(to)
	conn, err := s.config.Dial(ctx, hostPort)
	if err != nil {
		return nil, err
	}
	if err := binary.Write(conn, binary.BigEndian, s.header(id)); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	stream := s.track(conn)
	s.dialed.Store(stream, to)
	return stream, nil
}

// keepOnly closes the dialed streams to servers that are not among voters. It returns one address for each stream
// closed.
func (s *streams) keepOnly(voters []clustermap.NodeID) (closed []raft.ServerAddress) {
	for stream, server := range s.dialed.Range {
		to := server.(raft.ServerAddress)
		if id, _ := splitAddress(to); !slices.Contains(voters, id) {
			_ = stream.(net.Conn).Close()
			closed = append(closed, to)
		}
	}
	return closed
}

// track arranges for a stream to be closed when the server is cut off.
func (s *streams) track(conn net.Conn) net.Conn {
	return &trackedConn{conn, s, context.AfterFunc(s.link.Load(), func() { _ = conn.Close() })}
}

// trackedConn is a stream that unregisters itself when it is closed.
type trackedConn struct {
	net.Conn
	layer        *streams
	stopWatching func() bool
}

func (t *trackedConn) Close() error {
	t.layer.dialed.Delete(t)
	t.stopWatching()
	return t.Conn.Close()
}
