// Package consensus keeps a cluster's map in hashicorp/raft, in memory.
//
// Raft needs its servers to remember their votes. These do for as long as they
// exist: a server's ID is its node's incarnation, so a restarted node is a new
// server, and a stream meant for the old one is refused.
package consensus

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/remotedram/remotedram/internal/partition"
)

// Config names a group and this node in it.
type Config struct {
	Cluster, Era uint64
	ID           partition.NodeID
	Address      string
	Lease        time.Duration
	// Dial opens a stream that the other node will pass to [Group.Accept].
	Dial func(ctx context.Context, address string) (net.Conn, error)
}

// Group is this node's Raft server. It is idle unless the node is a voter.
type Group struct {
	Config
	raft    *raft.Raft
	state   *state
	streams *streams
}

// Start returns a server. If alone, it is the group's first and only voter.
func Start(config Config, alone bool) (*Group, error) {
	g := &Group{Config: config, state: new(state), streams: newStreams(config)}
	// An election must fit well within a lease.
	timeout := min(config.Lease/5, time.Second)
	settings := raft.DefaultConfig()
	settings.LocalID, settings.Logger, settings.NoLegacyTelemetry = serverID(config.ID), hclog.NewNullLogger(), true
	settings.HeartbeatTimeout, settings.ElectionTimeout, settings.LeaderLeaseTimeout, settings.CommitTimeout = 2*timeout, 2*timeout, timeout, timeout
	settings.SnapshotInterval, settings.SnapshotThreshold, settings.TrailingLogs = 10*time.Second, 256, 256
	settings.ShutdownOnRemove = false
	transport := raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream: g.streams, MaxPool: 2, Timeout: max(config.Lease, time.Second), Logger: settings.Logger,
	})
	log, snapshots := raft.NewInmemStore(), &snapshots{store: raft.NewInmemSnapshotStore()}
	var err error
	if alone {
		self := raft.Server{ID: settings.LocalID, Address: serverAddress(config.ID, config.Address)}
		err = raft.BootstrapCluster(settings, log, log, snapshots, transport, raft.Configuration{Servers: []raft.Server{self}})
	}
	if err == nil {
		g.raft, err = raft.NewRaft(settings, g.state, log, log, snapshots, transport)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start Raft: %w", err), transport.Close())
	}
	go g.dropFormerVoters(transport)
	// Shortening the timeout has a lone voter elect itself at once.
	final := g.raft.ReloadableConfig()
	final.HeartbeatTimeout, final.ElectionTimeout = timeout, timeout
	return g, g.raft.ReloadConfig(final)
}

// dropFormerVoters empties Raft's pools of streams, which would grow with every restart of another node.
func (g *Group) dropFormerVoters(transport raft.Transport) {
	ticks := time.NewTicker(5 * time.Second)
	defer ticks.Stop()
	for {
		select {
		case <-ticks.C:
		case <-g.streams.alive.Done():
			return
		}
		for _, to := range g.streams.keepOnly(g.Voters()) {
			// Only a failed call takes a stream and its buffers from the pool. Any server would refuse this one.
			_ = transport.AppendEntries("", to, &raft.AppendEntriesRequest{}, &raft.AppendEntriesResponse{})
		}
	}
}

func serverID(id partition.NodeID) raft.ServerID { return raft.ServerID(id.String()) }

func serverAddress(id partition.NodeID, address string) raft.ServerAddress {
	return raft.ServerAddress(id.String() + "@" + address)
}

func splitAddress(address raft.ServerAddress) (partition.NodeID, string) {
	name, hostPort, _ := strings.Cut(string(address), "@")
	id, _ := strconv.ParseUint(name, 16, 64) // 0 is no node
	return partition.NodeID(id), hostPort
}

// Close stops the server.
func (g *Group) Close() {
	_ = g.streams.Close() // first, since Raft waits for its calls
	_ = g.raft.Shutdown().Error()
}

// Leader returns the address of the leader that this server follows, or "".
func (g *Group) Leader() string {
	leader, _ := g.raft.LeaderWithID()
	_, address := splitAddress(leader)
	return address
}

// Elected yields true when this server becomes the leader.
func (g *Group) Elected() <-chan bool { return g.raft.LeaderCh() }

// Term returns 0 unless this server believes that it leads.
func (g *Group) Term() uint64 {
	if term := g.raft.CurrentTerm(); g.raft.State() == raft.Leader {
		return term
	}
	return 0
}

// Commit logs a change of the map, which may be empty, and returns the map after it. Success
// proves that this server led, in this term, at some moment during the call.
func (g *Group) Commit(term uint64, change []byte) (*partition.Map, error) {
	future := g.raft.Apply(append(binary.BigEndian.AppendUint64(nil, term), change...), g.Lease)
	if err := future.Error(); err != nil {
		return nil, err
	}
	result := future.Response().(applied)
	return result.m, result.err
}

// Voters returns the latest configuration.
func (g *Group) Voters() (voters []partition.NodeID) {
	for _, server := range g.raft.GetConfiguration().Configuration().Servers {
		id, _ := splitAddress(server.Address)
		voters = append(voters, id)
	}
	return voters
}

// Add makes a member a voter.
func (g *Group) Add(m *partition.Member) error {
	return g.raft.AddVoter(serverID(m.ID), serverAddress(m.ID, m.Address), 0, g.Lease).Error()
}

// Remove takes a node's vote away.
func (g *Group) Remove(id partition.NodeID) error {
	return g.raft.RemoveServer(serverID(id), 0, g.Lease).Error()
}

// HandOver makes another voter the leader, with no wait for an election.
func (g *Group) HandOver(to *partition.Member) error {
	return g.raft.LeadershipTransferToServer(serverID(to.ID), serverAddress(to.ID, to.Address)).Error()
}

// Accept takes a stream from another server, if it is meant for this one.
func (g *Group) Accept(conn net.Conn) {
	var got [3]uint64
	_ = conn.SetReadDeadline(time.Now().Add(10 * time.Second))
	if binary.Read(conn, binary.BigEndian, &got) != nil || got != [3]uint64{g.Cluster, g.Era, uint64(g.ID)} {
		_ = conn.Close()
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	select {
	case g.streams.accepted <- g.streams.tie(conn):
	case <-g.streams.alive.Done():
	}
}
