// Package node serves callers.
package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/base/loglimit"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

// logSubjects are the attributes that make log lines with one message distinct events, each with its own rate limit.
var logSubjects = []string{"node", "incarnation", "reason"}

// Node is a running node.
type Node struct {
	config  Config
	gateway Gateway
	started time.Time
	// logLimit is the handler of the logger in config.
	logLimit *loglimit.Handler

	listener    *listener
	shmListener *net.UnixListener
	space       *memory.Space
	store       *store.Store
	ucx         *ucx.Host
	grpc        *grpc.Server
	http        *http.Server
	health      *health.Server
	member      *membership.Member
	replicator  *replication.Replicator
	peers       *peers
	// address is the advertised one.
	address string

	guard        Guard
	reloadFailed atomic.Bool

	budget  *budget
	lobby   *lobby
	clients account

	counts   counts
	refusals map[reason]*atomic.Uint64
	waits    prometheus.Histogram

	// alive ends when Close begins.
	alive      context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	closeOnce  sync.Once
	closeErr   error

	mu       sync.Mutex
	sessions map[transport.Secret]*session
	// nodeSessions counts those of them that nodes have opened.
	nodeSessions int
	// unfenced has the ended sessions whose clients may still touch memory.
	unfenced    map[*session]bool
	quarantined atomic.Int64

	windows      windows
	watchedBytes atomic.Int64
}

// Open gets a node's port, memory and data folder, and builds its layers. The node serves nobody before [Node.Run].
// ctx bounds only the call.
func Open(ctx context.Context, config Config) (*Node, error) {
	n := &Node{config: config, sessions: map[transport.Secret]*session{}, unfenced: map[*session]bool{}, refusals: newRefusalCounts(), waits: newWaitHistogram()}
	n.logLimit = loglimit.New(config.Logger.Handler(), logSubjects...)
	n.config.Logger = slog.New(n.logLimit)
	n.windows.byName = map[string]*window{}
	n.guard.node = n
	ctx = auth.With(ctx, config.Keyring.Identity())
	n.alive, n.stop = context.WithCancel(context.WithoutCancel(ctx))
	if err := n.open(ctx); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// Run starts serving, and looking for the cluster. A node that is alone has started its cluster when Run returns.
// ctx bounds only the call. After an error the caller closes the node.
func (n *Node) Run(ctx context.Context, gateway Gateway) error {
	n.gateway, n.started = gateway, time.Now()
	n.divideLimits()
	n.servePort()
	n.background.Go(n.acceptShm)
	n.background.Go(n.tidy)
	if err := n.member.Run(auth.With(ctx, n.config.Keyring.Identity())); err != nil {
		return err
	}
	n.peers.startTasks(&n.background)
	defer n.reportHealth()
	if n.config.Membership.Expect == 1 {
		return n.awaitServing(ctx)
	}
	return nil
}

// awaitServing waits for a cluster of one to start, unless the node has found another to join.
func (n *Node) awaitServing(ctx context.Context) error {
	for !n.member.KnowsOtherNodes() {
		if n.replicator.ServesAll() {
			break
		}
		select {
		case <-time.After(time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		case <-n.store.Failed():
			return errors.New("the disk has failed")
		}
	}
	return nil
}

// OwnAddresses returns the addresses at which the node's own client finds it, and whether the node is still running.
// There are two, because a certificate may name only the advertised one.
func (n *Node) OwnAddresses() (addresses string, running bool) {
	return n.listener.Addr().String() + "," + n.address, n.alive.Err() == nil
}

// Reload reads the files of tokens and certificates again.
func (n *Node) Reload() error {
	err := n.config.Keyring.Reload()
	n.reloadFailed.Store(err != nil)
	return err
}

func (n *Node) open(ctx context.Context) error {
	surveyed, err := n.checkFolder(ctx)
	if err != nil {
		return err
	}
	socket, packets, err := listen(ctx, n.config.Listen)
	if err != nil {
		return err
	}
	defer func() {
		if n.member == nil {
			_ = packets.Close()
		}
	}()
	n.address = advertised(n.config.Advertise, socket.Addr().(*net.TCPAddr))
	limit := n.config.MaxSessions + spareConnections
	n.listener = newListener(n.alive, socket, int64(limit), func(from net.Addr) {
		_ = n.refuse(refusedConnections, from.String(), fmt.Errorf("the node has reached its limit of %d connections; see --max-sessions", limit))
	})
	if err := n.config.CheckAddress(socket.Addr().(*net.TCPAddr)); err != nil {
		return err
	}
	c := n.config.Membership
	if strings.HasSuffix(n.config.Listen, ":0") {
		c.StateDir = "" // no restart would give the node this address
	} else {
		// The last node on this port is gone, but its memory is readable until its leases end.
		c.NotBefore = time.Now().Add(clustermap.WithClockMargin(c.Lease))
	}
	n.space, err = memory.Shared{NUMA: n.config.NUMA}.Provide(uint64(n.config.Memory))
	if err != nil {
		return err
	}
	offer := ucx.HostConfig{Space: n.space.Bytes, MaxRegion: uint64(n.config.MaxRegion), Preference: n.config.UCX}
	if n.config.RequireEncryption {
		offer.Devices, offer.Transports = []string{ucx.NoDevices}, nil // no rkey is ever given out
	} else if n.config.EmulateRDMA {
		offer.EmulateOn = addressOf(socket.Addr())
	}
	if err := n.openStore(); err != nil {
		return err
	}
	if err := n.checkIdentity(surveyed); err != nil {
		return err
	}
	if n.ucx, err = ucx.NewHost(offer, n.config.Logger); err != nil {
		return err
	}
	if err := n.space.Stats.PinError; err != nil {
		n.config.Logger.Warn("memory is not pinned and may be swapped out", "reason", err)
	}
	name := &net.UnixAddr{Net: "unix", Name: shm.SocketPrefix + n.id().String()}
	if n.shmListener, err = net.ListenUnix("unix", name); err != nil {
		return err
	}
	n.peers, err = newPeers(n.alive, &n.config, n.space.Bytes, n.store)
	if err != nil {
		return err
	}
	n.replicator = replication.New(n.id(), n.store, n.store.Recovered(), n.peers)
	n.peers.replicator = n.replicator
	c.ID, c.Address, c.Host, c.RegionDigest = n.id(), n.address, host.ID(), n.ucx.Digest()
	c.Store, c.Replicator, c.Packets, c.Keyring, c.Logger = n.store, n.replicator, packets, n.config.Keyring, n.config.Logger
	c.OnMapChange, c.OnPeerChange = n.peers.mapChanged, n.peers.forget
	n.member, err = membership.Start(ctx, c)
	n.peers.member = n.member
	return err
}

func (n *Node) id() clustermap.NodeID { return clustermap.NodeID(n.store.Geometry().Incarnation) }

func (n *Node) tidy() {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for n.counts.sampled = time.Now(); ; {
		select {
		case <-ticker.C:
			n.counts.sample(n.peers.copied.Load())
			n.reportHealth()
			n.store.Maintain()
		case <-n.store.Failed():
			// Its lease ends, and its backups take over.
			n.config.Logger.Error("no longer serving: the disk has failed")
			n.stop()
			n.member.Stop()
			n.noteDiskFailure()
			return
		case <-n.alive.Done():
			return
		}
	}
}

// Addr returns the address to give to clients, as HOST:PORT.
func (n *Node) Addr() string { return n.address }

// Leave hands the node's partitions to the other nodes, while it goes on serving, and takes
// it out of the cluster. With no other node staying, or no quorum, it does nothing. Close the node afterwards.
func (n *Node) Leave(ctx context.Context) error { return n.member.Leave(ctx) }

// Removed is closed once the node is no longer part of its cluster, and so of no more use.
func (n *Node) Removed() <-chan struct{} { return n.member.Removed() }

// Failed is closed if the node's disk fails for good. It has then stopped serving, and Close says why.
func (n *Node) Failed() <-chan struct{} { return n.store.Failed() }

// Close ends all sessions, saves every key to the data folder if there is one, and frees the memory.
// To its cluster that is a crash, unless it has left.
func (n *Node) Close() error {
	n.closeOnce.Do(func() {
		n.stop()
		if n.member != nil {
			n.member.Stop()
		}
		if n.grpc != nil {
			n.grpc.Stop()
			_ = n.http.Close()
		}
		if n.listener != nil {
			_ = n.listener.Close()
		}
		if n.shmListener != nil {
			_ = n.shmListener.Close()
		}
		n.background.Wait()
		if n.member != nil {
			n.member.Close()
			n.replicator.SaveState()
		}
		if n.peers != nil {
			n.peers.close()
		}
		if n.ucx != nil {
			n.ucx.Close()
		}
		if n.store != nil {
			n.closeErr = n.store.Close()
		}
		// A full disk counts too, since a sync can fail for that, and the kernel then drops the pages.
		if n.closeErr != nil {
			n.noteDiskFailure()
		}
		if n.space != nil {
			n.closeErr = errors.Join(n.closeErr, n.space.Close())
		}
		n.logLimit.Flush()
	})
	return n.closeErr
}
