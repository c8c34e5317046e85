package membership

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/membership/gossip"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// Config describes a node to its [Member]. No field has a default.
type Config struct {
	// Name is the cluster's name. The others say where this node is.
	Name, Address, Zone, Host string
	// Join has addresses at which other nodes may be.
	Join []string
	// If Expect is above 0, the node may bootstrap a cluster with the settings below, once that many nodes are waiting
	// and NotBefore has passed. Replicas is 0 unless the user has chosen a number. So is Partitions, if Expect is 0.
	Expect, Replicas, Partitions int
	Lease                        time.Duration
	NotBefore                    time.Time
	// Mode is the mode of the empty prefix, or "" if the user has named none.
	Mode string
	// StateDir is the folder for the file that peers_file.go describes. It is "" for a node that would not have the
	// same address after a restart.
	StateDir string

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

// Member is this node as part of a cluster. It is safe for concurrent use. Its parts do not change after [Start].
type Member struct {
	self      *localNode
	leader    *leaderTracker
	eras      *eraManager
	greeter   *greeter
	voter     *voter
	forcer    *quorumForcer
	discovery *discovery
	renewer   *renewer
	// encodings has the maps that this node has sent as the leader.
	encodings clustermap.EncodingCache
}

// Start returns a member that can answer other nodes, but does not look for them until [Member.Run].
func Start(ctx context.Context, config Config) (*Member, error) {
	recovered := config.Store.Recovered()
	self := &localNode{Config: config, voterID: cmp.Or(clustermap.NodeID(recovered.Folder), config.ID)}
	file := &peersFile{self: self}
	book := &addressBook{self: self, voters: map[clustermap.NodeID]string{}}
	leader := &leaderTracker{self: self, renewNow: make(chan struct{}, 1)}
	eras := &eraManager{self: self, peersFile: file, addresses: book, raised: make(chan struct{}, 1)}
	if err := eras.load(recovered); err != nil {
		return nil, errors.Join(err, config.Packets.Close())
	}
	file.load()

	m := &Member{self: self, leader: leader, eras: eras}
	m.greeter = &greeter{self: self, addresses: book, leader: leader, eras: eras, recent: map[uint64]sighting{}}
	m.greeter.refusals.byText = map[string]refusal{}
	progress := newFolderProgress(recovered.Notes[progressNote], config.Store.Note)
	m.voter = &voter{self: self, leader: leader, eras: eras, greeter: m.greeter, progress: progress}
	eras.run = m.voter.run
	m.forcer = &quorumForcer{self: self, peersFile: file, eras: eras, greeter: m.greeter}
	m.discovery = &discovery{self: self, peersFile: file, addresses: book, eras: eras, greeter: m.greeter, forcer: m.forcer}
	m.discovery.joinList = &joinList{self: self, found: map[string]uint64{}}
	m.renewer = &renewer{self: self, leader: leader, eras: eras, refusals: &m.greeter.refusals, local: m.Service()}
	self.mapChanged, self.removed = make(chan struct{}, 1), make(chan struct{})
	self.ctx, self.cancel = context.WithCancel(auth.With(context.WithoutCancel(ctx), config.Keyring.Identity()))

	var err error
	self.gossip, err = gossip.Start(ctx, gossip.Config{
		Self: self.identity, Admit: m.greeter.admitGossiped, Changed: config.OnPeerChange,
		Packets: config.Packets, Dial: dialer(config.Keyring, gossipStream), Key: config.Keyring.GossipKey(),
	})
	if err != nil {
		_ = config.Packets.Close()
		return nil, err
	}
	return m, nil
}

// Run starts the member's background tasks. Call it once the node's port is served. It fails if a node at one of the
// addresses to join belongs to another cluster or has another secret, or if the cluster uses a protocol that this node lacks. Of a
// long list it tries only some addresses.
func (m *Member) Run(ctx context.Context) error {
	if err := m.discovery.checkWelcome(ctx); err != nil {
		return err
	}
	m.self.background.Go(m.discovery.followEras)
	m.self.background.Go(m.discovery.run)
	m.self.background.Go(m.renewer.run)
	return nil
}

// Stop interrupts all that the member does, without waiting. Call [Member.Close] once nothing else uses the member.
func (m *Member) Stop() { m.self.stop() }

// Close stops the member and waits for its goroutines. Unlike [Member.Leave], it tells the other nodes nothing.
func (m *Member) Close() {
	m.self.stop()
	m.self.channels.Close()
	m.self.background.Wait()
	m.voter.progress.flush()
	m.self.gossip.Close()
}

// Identity returns how the node describes itself to others at this moment.
func (m *Member) Identity() *peer.Identity { return m.self.identity() }

// Lease returns the length of the cluster's leases, or this node's setting until it knows a map.
func (m *Member) Lease() time.Duration { return m.self.leaseLength() }

// RetryWait returns the pause before something is tried again, so that it is tried about so many times in a lease.
func (m *Member) RetryWait(timesPerLease int) time.Duration { return m.self.retryWait(timesPerLease) }

// IdleWait returns the pause of a background task that has found nothing to do.
func (m *Member) IdleWait() time.Duration { return m.self.idleWait() }

// Peers returns the other nodes that gossip knows.
func (m *Member) Peers() []*peer.Identity { return m.self.gossip.Peers() }

// Removed is closed once the cluster has removed this node.
func (m *Member) Removed() <-chan struct{} { return m.self.removed }

// IsLeader reports whether this node is the leader.
func (m *Member) IsLeader() bool { return m.voter.leading.Load() != nil }

// RenewLeaseSoon has the node send the leader a report without waiting for the next renewal. It never blocks.
func (m *Member) RenewLeaseSoon() { m.leader.renewSoon() }

// Call makes a call to another node, on a connection that the member keeps. The call must be safe to repeat.
func (m *Member) Call(ctx context.Context, address string, call func(*control.Channel) error) error {
	return m.self.channels.Call(ctx, address, call)
}

// CheckCaller returns an error if a node that has called this one is of another cluster, or of an earlier era.
func (m *Member) CheckCaller(other *peer.Identity) error { return m.greeter.admitInEra(other) }

// Refusals returns the recent refusals between nodes that an operator of this cluster must act on.
func (m *Member) Refusals() []string { return m.greeter.refusals.recent() }

// WaitReason says why a restarted node has no map yet, with or without a data folder. It is empty for any other node.
func (m *Member) WaitReason() string {
	reason, _ := m.self.waitReason.Load().(string)
	return reason
}

// KnowsOtherNodes reports whether the node knows of any other node. Its own previous incarnations do not count.
func (m *Member) KnowsOtherNodes() bool {
	others := m.self.newestMap().MembersWhere(func(member *clustermap.Member) bool {
		return member.ID != m.self.ID && !m.self.wasIncarnation(member.ID)
	})
	return m.discovery.peersFile.waitsForPeers() || len(m.Peers()) > 0 || len(others) > 0
}
