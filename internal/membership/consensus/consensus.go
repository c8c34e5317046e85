// Package consensus keeps a cluster's map in hashicorp/raft.
//
// Raft needs its servers to remember their votes and their logs. So a server's ID is
// that of the place which remembers them: see [clustermap.Member.VoterID]. A node with
// a data folder writes both through to it, and is the same server after a restart,
// at any address. A restarted node without one is a new server, and a stream meant
// for the old one is refused.
package consensus

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Config names a group and this node in it.
type Config struct {
	Charter
	// ID is the node's name as a voter.
	ID      clustermap.NodeID
	Address string
	Disk    *Disk
	// Locate returns where a voter was last heard from, or "" to use the address that it had when it got its vote.
	Locate func(voter clustermap.NodeID) string
	// Dial opens a stream that the other node will pass to [Group.Accept].
	Dial func(ctx context.Context, address string) (net.Conn, error)
	// Outgrown says that the group has had other voters since the disk's state. If that state has this
	// server as the only voter, the server stands for no election until a leader has told it of others.
	Outgrown bool
}

// timeout is the least time for which a follower waits for its leader. An election must fit well within a lease.
func (c *Config) timeout() time.Duration { return min(c.Lease/5, time.Second) }

// Group is this node's Raft server. It is idle unless the node is a voter.
type Group struct {
	Config
	streams *streams
	// started is closed once raft is set.
	started chan struct{}
	raft    *raft.Raft
	// heldBack is set while an outgrown server must not elect itself.
	heldBack atomic.Bool
}

// never is a timeout that does not end, and that Raft can double.
const never = 100 * 365 * 24 * time.Hour

// Start returns a server with the state that the disk has of its group. The state of an earlier era is deleted.
func Start(config Config) (*Group, error) {
	stored, err := config.Disk.open(config.Charter)
	if err != nil {
		return nil, fmt.Errorf("start Raft: %w", err)
	}
	config.Charter = stored.charter
	g := &Group{Config: config, streams: newStreams(config), started: make(chan struct{})}
	stored.failed = g.Halt
	isNew := stored.isEmpty()
	if isNew && config.First != nil {
		if err := g.bootstrap(stored); err != nil {
			return nil, fmt.Errorf("start Raft: %w", err)
		}
	}

	timeout := config.timeout()
	settings := raft.DefaultConfig()
	settings.LocalID, settings.Logger, settings.NoLegacyTelemetry = serverID(config.ID), hclog.NewNullLogger(), true
	settings.HeartbeatTimeout, settings.ElectionTimeout, settings.LeaderLeaseTimeout, settings.CommitTimeout = 2*timeout, 2*timeout, timeout, timeout
	settings.SnapshotInterval, settings.SnapshotThreshold, settings.TrailingLogs = 10*time.Second, 256, 256
	settings.ShutdownOnRemove = false
	outgrown := config.Outgrown && !isNew
	if outgrown {
		settings.HeartbeatTimeout, settings.ElectionTimeout = never, never
	}
	network := transport{group: g, NetworkTransport: raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream: g.streams, MaxPool: 2, Timeout: max(config.Lease, time.Second), Logger: settings.Logger,
	})}
	g.raft, err = raft.NewRaft(settings, new(state), stored, stored, stored, network)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start Raft: %w", err), network.Close())
	}
	close(g.started)
	go network.dropFormerVoters()
	switch {
	case isNew:
		g.shortenTimeouts()
	case outgrown && g.votesAlone():
		g.heldBack.Store(true)
		go g.awaitOtherVoters()
	default:
		// A folder may have been rolled back to when its node was the only voter. The leader's heartbeats get time to arrive.
		time.AfterFunc(timeout, g.shortenTimeouts)
	}
	return g, nil
}

func (g *Group) votesAlone() bool { return slices.Equal(g.Voters(), []clustermap.NodeID{g.ID}) }

// awaitOtherVoters lets the server stand for election once it could no longer win by its own vote.
func (g *Group) awaitOtherVoters() {
	for g.votesAlone() {
		select {
		case <-time.After(g.timeout()):
		case <-g.Done():
			return
		}
	}
	g.heldBack.Store(false)
	g.shortenTimeouts()
}

// HeldBack reports whether the server still waits as [Config.Outgrown] says.
func (g *Group) HeldBack() bool { return g.heldBack.Load() }

// bootstrap makes this server the only voter. Unlike [raft.BootstrapCluster], it can be repeated after a crash halfway.
func (g *Group) bootstrap(stored *storage) error {
	if err := stored.SetUint64([]byte(currentTermKey), 1); err != nil {
		return err
	}
	self := raft.Server{ID: serverID(g.ID), Address: serverAddress(g.ID, g.Address)}
	configuration := raft.EncodeConfiguration(raft.Configuration{Servers: []raft.Server{self}})
	return stored.StoreLog(&raft.Log{Index: 1, Term: 1, Type: raft.LogConfiguration, Data: configuration})
}

// shortenTimeouts gives them their final lengths, which has a voter that knows no leader stand for election at once.
func (g *Group) shortenTimeouts() {
	final := g.raft.ReloadableConfig()
	final.HeartbeatTimeout, final.ElectionTimeout = g.timeout(), g.timeout()
	_ = g.raft.ReloadConfig(final) // Raft has accepted the same length as its LeaderLeaseTimeout
}

func serverID(id clustermap.NodeID) raft.ServerID { return raft.ServerID(id.String()) }

func serverAddress(id clustermap.NodeID, address string) raft.ServerAddress {
	return raft.ServerAddress(id.String() + "@" + address)
}

func splitAddress(address raft.ServerAddress) (clustermap.NodeID, string) {
	name, hostPort, _ := strings.Cut(string(address), "@")
	id, _ := strconv.ParseUint(name, 16, 64) // 0 is no node
	return clustermap.NodeID(id), hostPort
}

func (c *Config) locate(server raft.ServerAddress) (clustermap.NodeID, string) {
	id, configured := splitAddress(server)
	return id, cmp.Or(c.Locate(id), configured)
}

// Halt silences the server for good, without waiting for anything. It must still be closed.
func (g *Group) Halt() { _ = g.streams.Close() }

// Done is closed once the server is halted, which a failed write to the disk also does.
func (g *Group) Done() <-chan struct{} { return g.streams.alive.Done() }

// Close stops the server.
func (g *Group) Close() {
	g.Halt() // first, since Raft waits for its calls
	_ = g.raft.Shutdown().Error()
}

// SetDiskHung cuts the server off from the others while its disk holds them up. One goroutine must call it regularly.
//
// A leader that is blocked on its disk still sends heartbeats, so the others would never replace it. It gives way only
// if replaceable reports that they can elect another, since all leases end without a leader. A blocked follower
// would collect a stream for every call that times out.
func (g *Group) SetDiskHung(hung bool, replaceable func() bool) {
	if g.raft.State() == raft.Leader {
		g.streams.setCut(hung && replaceable())
	} else {
		g.streams.setCut(hung && g.Disk.writers.Load() > 0)
	}
}

// Leader returns the address of the leader that this server follows, or "".
func (g *Group) Leader() string {
	if g.streams.isCut() {
		return ""
	}
	leader, _ := g.raft.LeaderWithID()
	_, address := splitAddress(leader)
	return address
}

// Elected yields true when this server becomes the leader.
func (g *Group) Elected() <-chan bool { return g.raft.LeaderCh() }

// Term returns 0 unless this server believes that it leads.
func (g *Group) Term() uint64 {
	term := g.raft.CurrentTerm()
	if g.raft.State() != raft.Leader || g.streams.isCut() {
		return 0
	}
	return term
}

// LatestTerm returns the highest term that this server has seen. It has voted in no later one.
func (g *Group) LatestTerm() uint64 { return g.raft.CurrentTerm() }

// Commit logs a change from [clustermap.Map.EncodeStored], and returns the map after it. An empty
// change tells a new leader which map it starts from. The call lasts as long as a disk hangs.
func (g *Group) Commit(term uint64, change []byte) (*clustermap.Map, error) {
	future := g.raft.Apply(append(binary.BigEndian.AppendUint64(nil, term), change...), g.Lease)
	if err := future.Error(); err != nil {
		return nil, err
	}
	result := future.Response().(applied)
	return result.m, result.err
}

// Voters returns the latest configuration.
func (g *Group) Voters() (voters []clustermap.NodeID) {
	for _, server := range g.raft.GetConfiguration().Configuration().Servers {
		id, _ := splitAddress(server.Address)
		voters = append(voters, id)
	}
	return voters
}

// Addresses returns where each voter is likely to be.
func (g *Group) Addresses() map[clustermap.NodeID]string {
	addresses := map[clustermap.NodeID]string{}
	for _, server := range g.raft.GetConfiguration().Configuration().Servers {
		id, address := g.locate(server.Address)
		addresses[id] = address
	}
	return addresses
}

// Add makes a member a voter.
func (g *Group) Add(m *clustermap.Member) error {
	return g.raft.AddVoter(serverID(m.VoterID()), serverAddress(m.VoterID(), m.Address), 0, g.Lease).Error()
}

// Remove takes a node's vote away.
func (g *Group) Remove(id clustermap.NodeID) error {
	return g.raft.RemoveServer(serverID(id), 0, g.Lease).Error()
}

// HandOver makes another voter the leader, with no wait for an election.
func (g *Group) HandOver(to *clustermap.Member) error {
	return g.raft.LeadershipTransferToServer(serverID(to.VoterID()), serverAddress(to.VoterID(), to.Address)).Error()
}

// Accept takes a stream from another server, if it is meant for this one.
func (g *Group) Accept(conn net.Conn) {
	var got [3]uint64
	_ = conn.SetReadDeadline(time.Now().Add(10 * time.Second))
	if g.streams.isCut() || binary.Read(conn, binary.BigEndian, &got) != nil || got != [3]uint64{g.Cluster, g.Era, uint64(g.ID)} {
		_ = conn.Close()
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	select {
	case g.streams.accepted <- g.streams.tie(conn):
	case <-g.streams.alive.Done():
	}
}
