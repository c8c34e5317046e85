// Package cluster makes a node a member: it finds the others, keeps its lease, leads
// when it is elected, and carries replication. The decisions are made in packages
// coordinator, placement and replica; this one gives them clocks, sockets and goroutines.
package cluster

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/cluster/consensus"
	"github.com/remotedram/remotedram/internal/cluster/gossip"
	"github.com/remotedram/remotedram/internal/cluster/replica"
	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/proto/peer"
)

// protocol changes whenever what nodes say to each other does.
const protocol = 1

// Config has no defaults.
type Config struct {
	Name, Address, Zone, Host string
	Join                      []string
	// With Expect above 0, so many nodes start a cluster with the settings below, no earlier than NotBefore.
	// Otherwise Replicas and Partitions are 0 unless the user has asked for some.
	Expect, Replicas, Partitions int
	Lease                        time.Duration
	NotBefore                    time.Time

	// Transport and Devices choose the paths to other nodes.
	Transport string
	Devices   []string
	// CopyRate bounds the bytes a second that are sent to learners.
	CopyRate int64

	Engine       *engine.Engine
	Space        []byte
	RegionDigest uint64
	// Packets is the UDP socket of the node's port. The member closes it.
	Packets net.PacketConn
	Logger  *slog.Logger
}

// Member is this node, as part of a cluster.
type Member struct {
	*replica.Node
	config Config
	id     partition.NodeID
	world  *world
	gossip *gossip.Gossip
	calls  channels

	alive      context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	// removed is closed once the map says that this node is out.
	removed chan struct{}
	leaving atomic.Bool
	copied  atomic.Uint64

	// cluster is 0 until the node has founded or joined one.
	cluster atomic.Uint64
	group   atomic.Pointer[consensus.Group]
	// office is nil unless this node leads.
	office atomic.Pointer[office]

	mu sync.Mutex
	// leader is the address last known to lead, and interrupt ends a renewal that went elsewhere.
	leader    string
	interrupt context.CancelFunc
	// callers has the nodes that have lately said hello.
	callers map[uint64]caller
	// refusals has the recent ones, by their text.
	refusals map[string]complaint
	// dismissGroup ends the goroutine that leads for group.
	dismissGroup context.CancelFunc
}

// Start returns a member that can answer other nodes.
func Start(ctx context.Context, config Config) (_ *Member, err error) {
	m := &Member{
		config: config, id: partition.NodeID(config.Engine.Geometry().Incarnation),
		removed: make(chan struct{}), callers: map[uint64]caller{}, refusals: map[string]complaint{},
	}
	m.alive, m.stop = context.WithCancel(context.WithoutCancel(ctx))
	if m.world, err = newWorld(m); err != nil {
		return nil, errors.Join(err, config.Packets.Close())
	}
	m.Node = replica.New(m.id, config.Engine, m.world)
	m.gossip, err = gossip.Start(ctx, gossip.Config{
		Self: m.identity, Admit: m.admit, Changed: m.world.forget, Packets: config.Packets, Dial: dialer(gossipStream),
	})
	if err != nil {
		m.world.close()
		_ = config.Packets.Close()
		return nil, err
	}
	return m, nil
}

// Run starts looking for the cluster, once the node's port is served. It fails if a node to join belongs to another.
func (m *Member) Run(ctx context.Context) error {
	for _, greeting := range m.greet(ctx, m.config.Join) {
		if greeting.refusal != nil {
			return greeting.refusal
		}
	}
	for _, loop := range []func(){m.seek, m.renew, m.tend, m.teach, m.sweep} {
		m.background.Go(loop)
	}
	return nil
}

// Stop interrupts all that the member does. Call Close once nothing else uses it.
func (m *Member) Stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stop()
}

// Close stops the member without a word to the others.
func (m *Member) Close() {
	m.Stop()
	if g := m.group.Load(); g != nil {
		g.Close()
	}
	m.calls.close()
	m.background.Wait()
	m.gossip.Close()
	m.world.close()
}

// Removed is closed once the cluster has removed this node.
func (m *Member) Removed() <-chan struct{} { return m.removed }

// Copied returns how many bytes have been sent to learners.
func (m *Member) Copied() uint64 { return m.copied.Load() }

// Leads reports whether this node is the leader.
func (m *Member) Leads() bool { return m.office.Load() != nil }

// Paths returns the names of the paths in use to other nodes.
func (m *Member) Paths() []string { return m.world.paths() }

// Peers returns the nodes that gossip knows.
func (m *Member) Peers() []*peer.Identity { return m.gossip.Peers() }

// Lease returns the cluster's, or this node's setting until it has a map.
func (m *Member) Lease() time.Duration {
	if current := m.Map(); current != nil {
		return current.Lease
	}
	return m.config.Lease
}

func (m *Member) identity() *peer.Identity {
	c := &m.config
	return &peer.Identity{
		Protocol: protocol, ClusterName: c.Name, Cluster: m.cluster.Load(), Incarnation: uint64(m.id), Address: c.Address,
		Capacity: uint64(len(c.Space)), RegionDigest: c.RegionDigest, Zone: c.Zone, Host: c.Host, Founds: c.Expect > 0,
	}
}

// A stream on the node's port that starts with one of these is not gRPC.
const gossipStream, raftStream = 1, 2

func dialer(kind byte) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		if _, err := conn.Write([]byte{kind}); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	}
}

// Divert takes a stream whose first byte has been read, if that makes it the member's.
func (m *Member) Divert(first byte, conn net.Conn) bool {
	switch g := m.group.Load(); {
	case first == gossipStream:
		m.gossip.Accept(conn)
	case first == raftStream && g != nil:
		g.Accept(conn)
	case first == raftStream:
		_ = conn.Close()
	default:
		return false
	}
	return true
}

// pause reports whether the member is still alive after so long.
func (m *Member) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-m.alive.Done():
		return false
	}
}
