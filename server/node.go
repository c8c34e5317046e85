// Package server runs a remotedram node inside any Go program.
//
// A node lends its memory to clients, so it never reuses space that one may
// still touch. What a session holds is freed when its client says so, or once
// the session's link is fenced. Time alone frees nothing.
package server

import (
	"cmp"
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

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/loglimit"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// logSubjects are the attributes that make log lines with one message distinct events, each with its own rate limit.
var logSubjects = []string{"node", "incarnation", "reason"}

// Node is a running node.
type Node struct {
	config  Config
	started time.Time
	// logLimit is the handler of the logger in config.
	logLimit *loglimit.Handler

	listener    *listener
	shmListener *net.UnixListener
	space       *memory.Space
	engine      *memtable.Table
	store       *store.Store
	ucx         *ucx.Host
	grpc        *grpc.Server
	http        *http.Server
	health      *health.Server
	member      *membership.Member
	// address is the advertised one.
	address string

	keyring      *auth.Keyring
	shmUsers     auth.Users
	guard        guard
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

	// own is the node's client of its cluster, made at its first use.
	ownMu sync.Mutex
	own   *client.Client
}

// Start gets a node's memory and returns once it takes clients. A node that is alone
// serves by then; one of several goes on looking for the others, and clients wait
// for that. ctx bounds only the start.
func Start(ctx context.Context, config Config) (*Node, error) {
	numa, err := config.complete()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrConfig, err)
	}
	n := &Node{config: config, sessions: map[transport.Secret]*session{}, unfenced: map[*session]bool{}, refusals: newRefusalCounts(), waits: newWaitHistogram()}
	n.logLimit = loglimit.New(config.Logger.Handler(), logSubjects...)
	n.config.Logger = slog.New(n.logLimit)
	n.windows.byName = map[string]*window{}
	n.shmUsers, err = auth.FindUsers(config.Security.ShmUsers)
	if err != nil {
		return nil, fmt.Errorf("%w: %w to share memory with", ErrConfig, err)
	}
	n.keyring, err = config.Security.keyring(len(config.Join) == 0 && config.BootstrapExpect == 1)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrConfig, err)
	}
	ctx, n.guard.node = auth.With(ctx, n.keyring.Identity()), n
	n.alive, n.stop = context.WithCancel(context.WithoutCancel(ctx))
	if err := n.open(ctx, memory.Shared{NUMA: numa}); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	n.divideLimits()
	n.started = time.Now()
	n.servePort()
	n.background.Go(n.acceptShm)
	n.background.Go(n.tidy)
	if err = n.member.Run(ctx); err == nil && config.BootstrapExpect == 1 {
		err = n.awaitServing(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	n.reportHealth()
	return n, nil
}

// awaitServing waits for a cluster of one to start, unless the node has found another to join.
func (n *Node) awaitServing(ctx context.Context) error {
	for !n.member.KnowsOtherNodes() {
		if n.member.ServesAll() {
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

// client returns the node's own client, for work that may belong to other nodes.
func (n *Node) client(ctx context.Context) (_ *client.Client, err error) {
	n.ownMu.Lock()
	defer n.ownMu.Unlock()
	if n.alive.Err() != nil {
		return nil, kvstore.ErrUnavailable
	} else if n.own == nil {
		// A certificate may name only the advertised address.
		n.own, err = client.Dial(ctx, n.listener.Addr().String()+","+n.address, client.WithTransport(n.config.Transport), client.WithHostMemory(),
			client.WithDevices(n.config.Devices...), client.WithUCXTransports(n.config.UCXTransports...), client.WithUCXWorkers(n.config.UCXWorkers))
	}
	return n.own, err
}

func (n *Node) open(ctx context.Context, provider memory.Provider) error {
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
	if err := n.checkExposure(socket.Addr().(*net.TCPAddr)); err != nil {
		return err
	}
	// The last node on this port is gone, but its memory is readable until its leases end.
	var leasesEnd time.Time
	var stateDir string
	if !strings.HasSuffix(n.config.Listen, ":0") {
		leasesEnd = time.Now().Add(clustermap.WithClockMargin(n.config.Lease))
		stateDir = cmp.Or(n.config.StateDir, membership.DefaultStateDir())
	}

	host := ucx.HostConfig{MaxRegion: uint64(n.config.MaxRegion), Preference: n.config.ucx()}
	if n.config.Security.RequireEncryption {
		host.Devices, host.Transports = []string{ucx.NoDevices}, nil // no rkey is ever given out
	} else if n.config.EmulateRDMA {
		if host.EmulateOn = addressOf(socket.Addr()); !host.EmulateOn.IsLoopback() {
			return fmt.Errorf("%w: --emulate-rdma works only on loopback", ErrConfig)
		}
	}
	if n.space, err = provider.Provide(uint64(n.config.Memory)); err != nil {
		return err
	}
	n.engine, host.Space = memtable.New(n.space.Bytes), n.space.Bytes
	if err := n.openStore(); err != nil {
		return err
	}
	if err := n.checkIdentity(surveyed); err != nil {
		return err
	}
	if n.ucx, err = ucx.NewHost(host, n.config.Logger); err != nil {
		return err
	}
	if err := n.space.Stats.PinError; err != nil {
		n.config.Logger.Warn("memory is not pinned and may be swapped out", "reason", err)
	}
	name := &net.UnixAddr{Net: "unix", Name: shm.SocketPrefix + n.id().String()}
	if n.shmListener, err = net.ListenUnix("unix", name); err != nil {
		return err
	}
	c := &n.config
	n.member, err = membership.Start(ctx, membership.Config{
		Name: c.Cluster, Address: n.address, Zone: c.Zone, Host: clustermap.ThisHost(), Join: c.Join,
		Expect: c.BootstrapExpect, Replicas: c.Replicas, Partitions: c.Partitions, Lease: c.Lease, NotBefore: leasesEnd, StateDir: stateDir,
		Transport: c.Transport, UCX: c.ucx(), CopyRate: c.CopyRate, ScrubRate: c.ScrubRate,
		Mode: c.Mode, Store: n.store, Space: n.space.Bytes, RegionDigest: n.ucx.Digest(), Packets: packets, Keyring: n.keyring, Logger: c.Logger,
	})
	return err
}

func (n *Node) id() clustermap.NodeID { return clustermap.NodeID(n.engine.Geometry().Incarnation) }

func (n *Node) tidy() {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for n.counts.sampled = time.Now(); ; {
		select {
		case <-ticker.C:
			n.counts.sample(n.member.Copied())
			n.reportHealth()
			n.engine.Tidy()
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
		if n.own != nil {
			_ = n.own.Close()
		}
		if n.member != nil {
			n.member.Close()
			n.member.SaveState()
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
