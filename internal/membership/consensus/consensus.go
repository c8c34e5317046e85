// Package consensus replicates the cluster map among the voters, with hashicorp/raft.
//
// The state machine is the map, and a log entry is a change to it (fsm.go). The package gives Raft its storage, as
// notes in the node's data folder (disk.go, storage.go, snapshots.go), and its network, as streams on the node's one
// port (streams.go, transport.go). It decides nothing: package coordinator chooses the changes and the voters.
//
// # Invariants
//
//   - A server never forgets a vote or an entry. Its ID therefore belongs to the place that remembers them; see
//     [clustermap.Member.VoterID]. A node with a data folder is the same server after a restart, at any address. A
//     restarted node without one is a new server, and refuses streams that are meant for the old one.
//   - A vote, entry or snapshot is synced before any other server can learn of it. A server whose write fails is
//     halted for good.
//   - Each era is a separate Raft group. Streams do not cross eras, and the disk has the state of only the latest.
//   - A change takes effect only if it is logged in the term in which it was decided.
//
// # Lock order
//
// storage.writeMu, then Disk.mu, then storage.mu. The first two are held while waiting for the disk. storage.mu never
// is, so Raft can read its state while the disk hangs.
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

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Config describes a Raft group, and this node's server in it.
type Config struct {
	GroupSpec
	// ID is the node's [clustermap.Member.VoterID].
	ID      clustermap.NodeID
	Address string
	Disk    *Disk
	// Locate returns the address at which a voter was last heard from. If it returns "", the address that the voter had
	// when it was added is used.
	Locate func(voter clustermap.NodeID) string
	// Dial opens a stream that the other node will pass to [Group.Accept].
	Dial func(ctx context.Context, address string) (net.Conn, error)
	// StaleVoters means that the group is known to have gained voters since the state on the disk, as when a data folder
	// was rolled back. If that state has this server as the only voter, the server could elect itself and fork the
	// history. So it stands for no election until a leader has told it of other voters.
	StaleVoters bool
}

// timeout is the least time that a Raft follower waits for its leader before it stands for election. An election must
// fit well within a lease, since no lease is renewed without a leader.
func (c *Config) timeout() time.Duration { return min(c.Lease/5, time.Second) }

// Group is this node's Raft server for one era. It is idle unless the node is a voter, and is safe for concurrent use.
type Group struct {
	Config
	streams *streams
	// started is closed once raft is set. Raft may use the transport before its constructor has returned.
	started chan struct{}
	raft    *raft.Raft
	// electionDeferred is set while the server waits as [Config.StaleVoters] describes.
	electionDeferred atomic.Bool
}

// never is a timeout that does not expire, yet is small enough for Raft to double without overflow.
const never = 100 * 365 * 24 * time.Hour

// Start starts a server from the state that the disk has of its group. State of an earlier era is deleted. If the disk
// has this era already, the stored [GroupSpec] replaces the one in config. The caller must close the server.
func Start(config Config) (*Group, error) {
	stored, err := config.Disk.open(config.GroupSpec)
	if err != nil {
		return nil, fmt.Errorf("start Raft: %w", err)
	}
	config.GroupSpec = stored.spec
	g := &Group{Config: config, streams: newStreams(config), started: make(chan struct{})}
	stored.onWriteError = g.Halt
	isNew := stored.isEmpty()
	if isNew && config.First != nil {
		if err := g.bootstrap(stored); err != nil {
			return nil, fmt.Errorf("start Raft: %w", err)
		}
	}

	timeout := config.timeout()
	settings := raft.DefaultConfig()
	settings.LocalID = serverID(config.ID)
	settings.Logger, settings.NoLegacyTelemetry = hclog.NewNullLogger(), true
	// These two start out too long, so that shortenTimeouts can trigger the first election.
	settings.HeartbeatTimeout, settings.ElectionTimeout = 2*timeout, 2*timeout
	settings.LeaderLeaseTimeout, settings.CommitTimeout = timeout, timeout
	settings.SnapshotInterval, settings.SnapshotThreshold, settings.TrailingLogs = 10*time.Second, 256, 256
	settings.ShutdownOnRemove = false
	staleVoters := config.StaleVoters && !isNew
	if staleVoters {
		settings.HeartbeatTimeout, settings.ElectionTimeout = never, never
	}
	network := transport{group: g, NetworkTransport: raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream: g.streams, MaxPool: 2, Timeout: max(config.Lease, time.Second), Logger: settings.Logger,
	})}
	g.raft, err = raft.NewRaft(settings, new(fsm), stored, stored, stored, network)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start Raft: %w", err), network.Close())
	}
	close(g.started)
	go network.dropFormerVoters()
	switch {
	case isNew:
		g.shortenTimeouts()
	case staleVoters && g.isOnlyVoter():
		g.electionDeferred.Store(true)
		go g.awaitOtherVoters()
	default:
		// The folder may have been rolled back to when its node was the only voter. So before the server stands for
		// election, the real leader's heartbeats get time to arrive.
		time.AfterFunc(timeout, g.shortenTimeouts)
	}
	return g, nil
}

func (g *Group) isOnlyVoter() bool { return slices.Equal(g.Voters(), []clustermap.NodeID{g.ID}) }

// awaitOtherVoters lets the server stand for election once it can no longer win by its own vote alone.
func (g *Group) awaitOtherVoters() {
	for g.isOnlyVoter() {
		if err := retry.Sleep(g.streams.alive, g.timeout()); err != nil {
			return
		}
	}
	g.electionDeferred.Store(false)
	g.shortenTimeouts()
}

// ElectionDeferred reports whether the server still stands for no election, for the reason given at [Config.StaleVoters].
func (g *Group) ElectionDeferred() bool { return g.electionDeferred.Load() }

// bootstrap makes this server the only voter. Unlike [raft.BootstrapCluster], it can be repeated after a crash halfway.
func (g *Group) bootstrap(stored *storage) error {
	if err := stored.SetUint64([]byte(currentTermKey), 1); err != nil {
		return err
	}
	self := raft.Server{ID: serverID(g.ID), Address: serverAddress(g.ID, g.Address)}
	configuration := raft.EncodeConfiguration(raft.Configuration{Servers: []raft.Server{self}})
	return stored.StoreLog(&raft.Log{Index: 1, Term: 1, Type: raft.LogConfiguration, Data: configuration})
}

// shortenTimeouts gives the timeouts their final lengths. When its heartbeat timeout shrinks, Raft checks it at once,
// so a voter that knows no leader stands for election without further delay.
func (g *Group) shortenTimeouts() {
	final := g.raft.ReloadableConfig()
	final.HeartbeatTimeout, final.ElectionTimeout = g.timeout(), g.timeout()
	_ = g.raft.ReloadConfig(final) // cannot fail: Raft has accepted the same length as LeaderLeaseTimeout
}

func serverID(id clustermap.NodeID) raft.ServerID { return raft.ServerID(id.String()) }

// serverAddress returns "ID@host:port". Raft gives its stream layer only the address, and dialing needs the ID too.
func serverAddress(id clustermap.NodeID, address string) raft.ServerAddress {
	return raft.ServerAddress(id.String() + "@" + address)
}

// splitAddress is the inverse of serverAddress.
func splitAddress(address raft.ServerAddress) (clustermap.NodeID, string) {
	name, hostPort, _ := strings.Cut(string(address), "@")
	id, _ := strconv.ParseUint(name, 16, 64) // 0 is no node
	return clustermap.NodeID(id), hostPort
}

// locate returns a server's ID, and the address at which it is most likely to be now.
func (c *Config) locate(server raft.ServerAddress) (clustermap.NodeID, string) {
	id, configured := splitAddress(server)
	return id, cmp.Or(c.Locate(id), configured)
}

// Halt cuts the server off from all others for good, without waiting for anything. It must still be closed.
func (g *Group) Halt() { _ = g.streams.Close() }

// Done is closed once the server is halted, by [Group.Halt] or by a failed write to the disk.
func (g *Group) Done() <-chan struct{} { return g.streams.alive.Done() }

// Close halts the server, and waits for Raft to shut down.
func (g *Group) Close() {
	g.Halt() // first, since Raft's shutdown waits for its calls to other servers
	_ = g.raft.Shutdown().Error()
}

// SetDiskHung cuts the server off from the others while its disk hangs, and reconnects it afterwards. A single
// goroutine must call it regularly.
//
// A leader that is blocked on its disk still sends heartbeats, so the others would never replace it. It is cut off only
// if replaceable reports that they can elect another, since all leases end without a leader. A follower is cut off
// while one of its writes is blocked, since it would otherwise pile up a stream for every call that times out.
func (g *Group) SetDiskHung(hung bool, replaceable func() bool) {
	if g.raft.State() == raft.Leader {
		g.streams.setCutOff(hung && replaceable())
	} else {
		g.streams.setCutOff(hung && g.Disk.writers.Load() > 0)
	}
}

// Leader returns the address of the leader that this server follows, or "".
func (g *Group) Leader() string {
	if g.streams.isCutOff() {
		return ""
	}
	leader, _ := g.raft.LeaderWithID()
	_, address := splitAddress(leader)
	return address
}

// Elected yields true when this server becomes the leader, and false when it stops leading.
func (g *Group) Elected() <-chan bool { return g.raft.LeaderCh() }

// Term returns the current term if this server believes that it leads, and otherwise 0.
func (g *Group) Term() uint64 {
	term := g.raft.CurrentTerm()
	if g.raft.State() != raft.Leader || g.streams.isCutOff() {
		return 0
	}
	return term
}

// LatestTerm returns the highest term that this server has seen. It has voted in no later one.
func (g *Group) LatestTerm() uint64 { return g.raft.CurrentTerm() }

// Commit logs a change that [clustermap.Map.Encode] has encoded, and returns the map after it. term is the term
// in which the change was decided, and the call fails if the entry lands in another. A new leader commits an empty
// change to learn which map it starts from, which is nil in a new group. A hung disk blocks the call without limit.
func (g *Group) Commit(term uint64, change []byte) (*clustermap.Map, error) {
	future := g.raft.Apply(append(binary.BigEndian.AppendUint64(nil, term), change...), g.Lease)
	if err := future.Error(); err != nil {
		return nil, err
	}
	result := future.Response().(applyResult)
	return result.m, result.err
}

// Voters returns the voters in the server's latest configuration, which may not be committed yet.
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

// AddVoter makes a member a voter, and waits until that is committed. Only the leader may call it.
func (g *Group) AddVoter(m *clustermap.Member) error {
	return g.raft.AddVoter(serverID(m.VoterID()), serverAddress(m.VoterID(), m.Address), 0, g.Lease).Error()
}

// RemoveVoter takes away the vote of a voter ID, and waits until that is committed. Only the leader may call it.
func (g *Group) RemoveVoter(id clustermap.NodeID) error {
	return g.raft.RemoveServer(serverID(id), 0, g.Lease).Error()
}

// TransferLeadership makes another voter the leader, without waiting for an election timeout.
func (g *Group) TransferLeadership(to *clustermap.Member) error {
	return g.raft.LeadershipTransferToServer(serverID(to.VoterID()), serverAddress(to.VoterID(), to.Address)).Error()
}

// Accept takes ownership of a stream that another server has dialed. It closes a stream that is not meant for this one.
func (g *Group) Accept(conn net.Conn) { g.streams.admit(conn) }
