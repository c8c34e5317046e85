package node

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/base/loglimit"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/node/port"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/tcp"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

// Node is a running node. Its fields are set while it starts, and its parts have their own locks.
type Node struct {
	config Config
	// address is the advertised one.
	address string
	started time.Time

	// These are the node's resources and the layers below it.
	listener, shmListener net.Listener
	space                 *memory.Space
	folder                dataFolder
	store                 *store.Store
	ucx                   *ucx.Host
	peers                 *peers
	replicator            *replication.Replicator
	member                *membership.Member

	// These serve callers.
	grpc     *grpc.Server
	health   *health.Server
	gateway  Gateway
	guard    *Guard
	budget   *budget
	sessions *sessionTable
	windows  windowTable
	counters monitor.Counters
	// encodings has the maps that callers have lately asked for.
	encodings clustermap.EncodingCache
	// canSendFile is whether the kernel can send from the node's memory without a copy.
	canSendFile bool
	// watchedBytes is the cost of all sessions' watches.
	watchedBytes atomic.Int64

	// alive ends when Close begins, or when the disk fails.
	alive context.Context
	stop  context.CancelFunc
	// background has the goroutines that use the layers. Close waits for them before it closes a layer.
	background sync.WaitGroup
	// closers undo the steps of Start. Close runs them from last to first, and they may set closeErr.
	closers   []func()
	closeOnce sync.Once
	closeErr  error
}

// Start opens a node and begins to serve. A node that is alone has started its cluster when Start returns, and any other goes
// on looking for its cluster. ctx bounds only the call.
func Start(ctx context.Context, config Config) (*Node, error) {
	// Lines with one message are distinct events, each with its own rate limit, if they differ in these attributes.
	logLimit := loglimit.New(config.Logger.Handler(), "node", "incarnation", "reason")
	config.Logger = slog.New(logLimit)
	n := &Node{config: config, windows: windowTable{byName: map[string]*window{}}}
	n.onClose(logLimit.Flush)
	n.folder = dataFolder{config: &n.config}
	n.counters.Init(config.Logger)
	ctx = auth.With(ctx, config.Keyring.Identity())
	n.alive, n.stop = context.WithCancel(context.WithoutCancel(ctx))
	err := n.open(ctx)
	if err == nil {
		err = n.run(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// onClose has Close call undo, before all that was registered earlier.
func (n *Node) onClose(undo func()) { n.closers = append(n.closers, undo) }

// open gets the node's port, memory and data folder, and builds its layers from the bottom up.
func (n *Node) open(ctx context.Context) error {
	if err := n.folder.check(ctx); err != nil {
		return err
	}
	listener, packets, err := port.Listen(ctx, n.config.Listen)
	if err != nil {
		return err
	}
	n.onClose(func() { _, _ = listener.Close(), packets.Close() }) // Their users may have closed them already.
	local := listener.Addr().(*net.TCPAddr)
	n.listener, n.address = listener, port.Advertised(n.config.Advertise, local)
	if err := n.config.CheckAddress(local); err != nil {
		return err
	}
	cluster := n.config.Membership
	if strings.HasSuffix(n.config.Listen, ":0") {
		cluster.StateDir = "" // No restart would give the node this address.
	} else {
		// The previous node on this port is gone, but its clients may read its memory until their leases end.
		cluster.NotBefore = time.Now().Add(clustermap.WithClockMargin(cluster.Lease))
	}
	// A mistyped device is refused now, since taking the memory may last for minutes.
	if err := n.ucxOffer().CheckNames(); err != nil {
		return err
	}
	if err := n.openStore(ctx); err != nil {
		return err
	}
	if err := n.openPaths(ctx); err != nil {
		return err
	}
	n.peers, err = newPeers(n.alive, &n.config, n.space.Bytes, n.store)
	if err != nil {
		return err
	}
	n.onClose(n.peers.close)
	n.replicator = replication.New(n.id(), n.store, n.store.Recovered(), n.peers)
	n.peers.replicator = n.replicator

	cluster.ID, cluster.Address, cluster.Host, cluster.RegionDigest = n.id(), n.address, host.ID(), n.ucx.Digest()
	cluster.Store, cluster.Replicator, cluster.Packets = n.store, n.replicator, packets
	cluster.Keyring, cluster.Logger = n.config.Keyring, n.config.Logger
	cluster.OnMapChange, cluster.OnPeerChange = n.peers.mapChanged, n.peers.forget
	n.member, err = membership.Start(ctx, cluster)
	if err != nil {
		return err
	}
	n.peers.member = n.member
	// Close runs these in reverse, so the state is saved once no new map can change it.
	n.onClose(n.replicator.SaveState)
	n.onClose(n.member.Close)
	return nil
}

// openStore gets the node's memory, and builds the store on that and on the data folder.
func (n *Node) openStore(ctx context.Context) (err error) {
	n.space, err = memory.NewSpace(ctx, uint64(n.config.Memory), n.config.NUMA)
	if err != nil {
		return err
	}
	n.onClose(func() { n.closeErr = errors.Join(n.closeErr, n.space.Close()) })
	n.store, err = n.folder.openStore(n.space.Bytes, n.address)
	if err != nil {
		return err
	}
	n.onClose(func() {
		n.closeErr = n.store.Close()
		// Any error counts, even a full disk: a sync can fail for that reason, and the kernel then drops the pages.
		if n.closeErr != nil {
			n.folder.recordDiskFailure(n.id())
		}
	})
	return n.folder.checkIdentity(n.store.Recovered().Folder)
}

// openPaths prepares the node's end of the paths tcp, ucx and shm.
func (n *Node) openPaths(ctx context.Context) (err error) {
	n.canSendFile = tcp.CanSendFrom(n.space.FD)
	n.ucx, err = ucx.NewHost(ctx, n.ucxOffer(), n.config.Logger)
	if err != nil {
		return err
	}
	n.onClose(n.ucx.Close)
	if err := n.space.PinError; err != nil {
		n.config.Logger.Warn("memory is not pinned and may be swapped out", "reason", err)
	}
	n.shmListener, err = net.Listen("unix", shm.SocketPrefix+n.id().String())
	if err != nil {
		return err
	}
	n.onClose(func() { _ = n.shmListener.Close() })
	return nil
}

// ucxOffer returns what the node offers over UCX. Its Space is nil until the store has been opened.
func (n *Node) ucxOffer() ucx.HostConfig {
	offer := ucx.HostConfig{Space: n.space, MaxRegion: uint64(n.config.MaxRegion), Preference: n.config.UCX}
	if n.config.RequireEncryption {
		offer.Devices, offer.Transports = []string{ucx.NoDevices}, nil // No rkey is ever given out.
	} else if n.config.EmulateRDMA {
		offer.EmulateOn = ipOf(n.listener.Addr())
	}
	return offer
}

// run starts the node's goroutines. It serves before it joins, because the other nodes call back.
func (n *Node) run(ctx context.Context) error {
	n.started = time.Now()
	n.budget = newBudget(&n.config, n.space, n.ucx, n.replicator.Map)
	n.sessions = newSessionTable(n.config.MaxSessions, n.budget)
	n.guard = &Guard{config: &n.config, budget: n.budget, counters: &n.counters}
	// The gateway gets both addresses, because a certificate may name only the advertised one.
	n.gateway = n.config.NewGateway(n.alive, n.listener.Addr().String()+","+n.address)
	// Close runs these in reverse: it stops the member and the servers, waits for their goroutines, and then closes the
	// gateway, which those goroutines use.
	n.onClose(n.gateway.Close)
	n.onClose(n.background.Wait)
	n.startServers()
	n.onClose(n.member.Stop)
	n.background.Go(n.housekeep)
	if err := n.member.Run(ctx); err != nil {
		return err
	}
	n.peers.startTasks(&n.background)
	n.startBacking()
	n.background.Go(func() { n.gateway.Collect(HiddenKeys{n}) })
	// Wait for a cluster of one to start, unless the node finds another to join.
	for n.config.Membership.Expect == 1 && !n.member.KnowsOtherNodes() && !n.replicator.ServesAll() {
		select {
		case <-time.After(time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		case <-n.store.Failed():
			return errors.New("the disk has failed")
		}
	}
	n.reportHealth()
	return nil
}

// id returns the node's incarnation, which is its name in the cluster map.
func (n *Node) id() clustermap.NodeID { return clustermap.NodeID(n.store.Geometry().Incarnation) }

// housekeep does the work that is due once a second. If the disk fails, it stops the node from serving.
func (n *Node) housekeep() {
	ticks, sampled := time.Tick(time.Second), time.Now()
	for {
		select {
		case <-ticks:
			n.counters.Sample(n.peers.copied.Load(), time.Since(sampled))
			sampled = time.Now()
			n.reportHealth()
			n.store.Maintain()
		case <-n.store.Failed():
			// The node's lease will end, and its backups then take over.
			n.config.Logger.Error("no longer serving: the disk has failed")
			n.stop()
			n.member.Stop()
			n.folder.recordDiskFailure(n.id())
			return
		case <-n.alive.Done():
			return
		}
	}
}

// Addr returns the advertised address.
func (n *Node) Addr() string { return n.address }

// Leave hands the node's partitions to the other nodes, and takes it out of the cluster. It writes back the dirty keys of any that it keeps.
func (n *Node) Leave(ctx context.Context) error {
	err := n.member.Leave(ctx)
	return errors.Join(err, n.writeBackBeforeStop(ctx))
}

// Removed is closed once the node is no longer part of its cluster.
func (n *Node) Removed() <-chan struct{} { return n.member.Removed() }

// Failed is closed if the node's disk fails for good.
func (n *Node) Failed() <-chan struct{} { return n.store.Failed() }

// Reload reads the files of tokens and certificates again.
func (n *Node) Reload() error {
	err := n.config.Keyring.Reload()
	n.counters.ReloadFailed.Store(err != nil)
	return err
}

// Close lets the calls of the stable service finish. It then stops the servers, waits for the node's goroutines, and closes
// its layers from the top down. It may be repeated.
func (n *Node) Close() error {
	n.closeOnce.Do(func() {
		if n.guard != nil {
			n.guard.finishStableCalls()
		}
		n.stop()
		for _, undo := range slices.Backward(n.closers) {
			undo()
		}
	})
	return n.closeErr
}
