// Package membership makes a node a member: it finds the others, keeps its lease, leads
// when it is elected, and carries replication. The decisions are made in packages
// coordinator, placement and replica; this one gives them clocks, sockets and goroutines.
package membership

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/membership/consensus"
	"github.com/remotedram/remotedram/internal/membership/gossip"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// protocol changes whenever what nodes say to each other does.
const protocol = 5

// Config has no defaults.
type Config struct {
	Name, Address, Zone, Host string
	Join                      []string
	// With Expect above 0, so many nodes start a cluster with the settings below, no earlier than NotBefore.
	// Otherwise Partitions is 0 unless the user has asked for some. Replicas always is.
	Expect, Replicas, Partitions int
	Lease                        time.Duration
	NotBefore                    time.Time
	// StateDir is where a node that could found a cluster alone notes the one that it is in: see hint.go.
	// It is "" for a node that no restart would give the same address.
	StateDir string
	// Mode is that of the empty prefix, or "" if the user has named none.
	Mode string

	// ID is the node's incarnation.
	ID           clustermap.NodeID
	Store        *store.Store
	Replicator   Replicator
	RegionDigest uint64
	// OnMapChange is called after the node has taken a new map, and OnPeerChange when gossip finds that a node has
	// changed. Neither may block.
	OnMapChange  func(*clustermap.Map)
	OnPeerChange func(*peer.Identity)
	// Packets is the UDP socket of the node's port. The member closes it.
	Packets net.PacketConn
	Keyring *auth.Keyring
	Logger  *slog.Logger
}

// Replicator is the replication layer as membership sees it. That layer keeps the node's map and its lease, because
// it checks both on every request. Package replication documents the methods.
type Replicator interface {
	Map() *clustermap.Map
	LeaseLeft() time.Duration
	Report(*peer.Report)
	ApplyGrant(grant *peer.Grant, sent time.Duration) error
	DropLease()
	PreviousIncarnations() []*peer.PreviousIncarnation
}

// Member is this node, as part of a cluster.
type Member struct {
	replicator Replicator
	config     Config
	id         clustermap.NodeID
	// voter is the node's name in Raft.
	voter clustermap.NodeID
	// renewal wakes the goroutine that renews the lease, and mapChanged the one that looks for other nodes.
	renewal, mapChanged chan struct{}
	gossip              *gossip.Gossip
	calls               control.Channels

	alive      context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	// removed is closed once the map says that this node is out.
	removed chan struct{}
	leaving atomic.Bool

	// cluster is 0 until the node has founded or joined one.
	cluster atomic.Uint64
	eras    eras
	group   atomic.Pointer[consensus.Group]
	witness *witness
	hint    hint
	// diskStuck is set while the disk would hold up an election.
	diskStuck atomic.Bool
	// office is nil unless this node leads.
	office      atomic.Pointer[office]
	restoration restoration

	mu sync.Mutex
	// leader is the address last known to lead, and interrupt ends a renewal that went elsewhere.
	leader    string
	interrupt context.CancelFunc
	// callers has the nodes that have lately said hello.
	callers map[uint64]caller
	// refusals has the recent ones, by their text.
	refusals map[string]complaint
	// located has the address at which each voter, or node that may become one, was last heard from.
	located map[clustermap.NodeID]string
	// former has the addresses of members of earlier eras that are not known to have been fenced.
	former []string
}

// Start returns a member that can answer other nodes.
func Start(ctx context.Context, config Config) (_ *Member, err error) {
	m := &Member{
		config: config, id: config.ID, replicator: config.Replicator, renewal: make(chan struct{}, 1), mapChanged: make(chan struct{}, 1),
		removed: make(chan struct{}), callers: map[uint64]caller{}, refusals: map[string]complaint{}, located: map[clustermap.NodeID]string{},
	}
	past := config.Store.Recovered()
	m.voter = cmp.Or(clustermap.NodeID(past.Folder), m.id)
	m.witness = newWitness(past.Notes[progressNote], config.Store.Note)
	if err := m.recall(past); err != nil {
		return nil, errors.Join(err, config.Packets.Close())
	}
	m.readHint()
	m.alive, m.stop = context.WithCancel(auth.With(context.WithoutCancel(ctx), config.Keyring.Identity()))
	m.gossip, err = gossip.Start(ctx, gossip.Config{
		Self: m.Identity, Admit: m.admitRumor, Changed: config.OnPeerChange, Packets: config.Packets, Dial: m.dialer(gossipStream), Key: config.Keyring.GossipKey(),
	})
	if err != nil {
		_ = config.Packets.Close()
		return nil, err
	}
	return m, nil
}

// Run starts looking for the cluster, once the node's port is served. It fails if a node to join belongs to another.
func (m *Member) Run(ctx context.Context) error {
	for _, greeting := range m.greet(ctx, m.config.Join, 0) {
		if greeting.refusal != nil {
			return greeting.refusal
		}
	}
	for _, loop := range []func(){m.followEras, m.seek, m.renew} {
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

// spawn runs work in the background, unless the member has been stopped.
func (m *Member) spawn(work func()) (started bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.alive.Err() != nil {
		return false
	}
	m.background.Go(work)
	return true
}

// Close stops the member without a word to the others.
func (m *Member) Close() {
	m.Stop()
	m.calls.Close()
	m.background.Wait()
	m.witness.save()
	m.gossip.Close()
}

// Removed is closed once the cluster has removed this node.
func (m *Member) Removed() <-chan struct{} { return m.removed }

// IsLeader reports whether this node is the leader.
func (m *Member) IsLeader() bool { return m.office.Load() != nil }

// RenewLeaseSoon has the node send the leader a report without waiting for the next renewal. It never blocks.
func (m *Member) RenewLeaseSoon() { parallel.Wake(m.renewal) }

// Call makes a call to another node, on a connection that the member keeps. The call must be safe to repeat.
func (m *Member) Call(ctx context.Context, address string, call func(*control.Channel) error) error {
	return m.calls.Call(ctx, address, call)
}

// IdleWait returns the pause of a background task that has found nothing to do. Only a new map gives a node that is
// alone any work.
func (m *Member) IdleWait() time.Duration {
	if m.alone() {
		return time.Minute
	}
	return m.Lease() / 4
}

func (m *Member) alone() bool {
	current := m.replicator.Map()
	return current != nil && len(current.Members) == 1
}

// Peers returns the nodes that gossip knows.
func (m *Member) Peers() []*peer.Identity { return m.gossip.Peers() }

// Lease returns the cluster's, or this node's setting until it knows a map.
func (m *Member) Lease() time.Duration {
	if current := m.newestMap(); current != nil {
		return current.Lease
	}
	return m.config.Lease
}

func (m *Member) Identity() *peer.Identity {
	c := &m.config
	return &peer.Identity{
		Protocol: protocol, ClusterName: c.Name, Cluster: m.cluster.Load(), Incarnation: uint64(m.id), Address: c.Address,
		Capacity: c.Store.Capacity(), RegionDigest: c.RegionDigest, Zone: c.Zone, Host: c.Host, CanBootstrap: c.Expect > 0, Durable: c.Store.Durable(),
		Folder: c.Store.Recovered().Folder, Era: m.eras.latest.Load(),
	}
}

// maxRetryWait keeps a long lease from slowing down what need not wait for one.
const maxRetryWait = time.Second

// RetryWait returns the pause before something is tried or checked again, which is about so many times in a lease.
func (m *Member) RetryWait(timesPerLease int) time.Duration {
	return min(m.Lease()/time.Duration(timesPerLease), maxRetryWait)
}

// pause reports whether the member is still alive after so long.
func (m *Member) pause(d time.Duration) bool { return retry.Sleep(m.alive, d) == nil }
