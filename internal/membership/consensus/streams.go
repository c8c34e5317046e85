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

// streams is a [raft.StreamLayer] on the node's one port. A stream opens with the cluster, era and node that it is for.
type streams struct {
	config   Config
	accepted chan net.Conn
	alive    context.Context
	stop     context.CancelFunc
	// link ends when the server is cut off, for a while or for good.
	link atomic.Pointer[link]
	// dialed has each open stream that this side began, and its server.
	dialed sync.Map
}

func newStreams(config Config) *streams {
	s := &streams{config: config, accepted: make(chan net.Conn)}
	s.alive, s.stop = context.WithCancel(context.Background())
	s.connect()
	return s
}

// link is a time during which the server may have streams.
type link struct {
	context.Context
	cut context.CancelFunc
}

func (s *streams) connect() {
	ctx, cut := context.WithCancel(s.alive)
	s.link.Store(&link{ctx, cut})
}

func (s *streams) isCut() bool { return s.link.Load().Err() != nil }

// setCut closes all streams and refuses new ones, or allows them again. It is for one goroutine.
func (s *streams) setCut(cut bool) {
	if cut {
		s.link.Load().cut()
	} else if s.isCut() {
		s.connect()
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
	if err := binary.Write(conn, binary.BigEndian, [3]uint64{s.config.Cluster, s.config.Era, uint64(id)}); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	stream := s.tie(conn)
	s.dialed.Store(stream, to)
	return stream, nil
}

// keepOnly closes the streams to other servers than these, and returns the server of each.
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

// tie has a stream close when the server is cut off.
func (s *streams) tie(conn net.Conn) net.Conn {
	return &tied{conn, s, context.AfterFunc(s.link.Load(), func() { _ = conn.Close() })}
}

type tied struct {
	net.Conn
	layer *streams
	untie func() bool
}

func (t *tied) Close() error {
	t.layer.dialed.Delete(t)
	t.untie()
	return t.Conn.Close()
}
