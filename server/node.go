// Package server runs a remotedram node inside any Go program.
//
// A node lends its memory to clients, so it never reuses space that one may
// still touch. What a session holds is freed when its client says so, or once
// the session's link is fenced. Time alone frees nothing.
package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cluster"
	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tensorstore"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// emulateRMA, if set to 1, has a node offer one-sided access through UCX's
// emulation over TCP. That checks no bounds, so it is for tests on loopback.
const emulateRMA = "RDRAM_TEST_EMULATE_RMA"

// Node is a running node.
type Node struct {
	config  Config
	started time.Time

	listener    *listener
	shmListener *net.UnixListener
	space       *memory.Space
	engine      *engine.Engine
	ucx         *ucx.Host
	grpc        *grpc.Server
	member      *cluster.Member
	// address is the advertised one.
	address string
	counts  counts

	// alive ends when Close begins.
	alive      context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	closeOnce  sync.Once
	closeErr   error

	mu       sync.Mutex
	sessions map[transport.Secret]*session
	// unfenced counts the ended sessions whose clients may still touch memory.
	unfenced    atomic.Int64
	quarantined atomic.Int64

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
	n := &Node{config: config, sessions: map[transport.Secret]*session{}}
	n.alive, n.stop = context.WithCancel(context.WithoutCancel(ctx))
	if err := n.open(ctx, memory.Shared{NUMA: numa}); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	n.started = time.Now()
	n.grpc = grpc.NewServer(
		grpc.MaxRecvMsgSize(max(grpcpath.MaxMessage, tensorstore.MaxMessage)), grpc.MaxConcurrentStreams(maxStreams),
		grpc.StaticStreamWindowSize(grpcpath.Window), grpc.StaticConnWindowSize(2*grpcpath.Window),
		grpc.ReadBufferSize(grpcpath.BufferSize), grpc.WriteBufferSize(grpcpath.BufferSize),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: config.SessionTimeout}),
		grpc.ConnectionTimeout(config.SessionTimeout), grpc.WaitForHandlers(true))
	proto.RegisterNodeServer(n.grpc, service{node: n})
	tsgrpc.RegisterKvStoreServiceServer(n.grpc, tensorstore.NewService(n.client, config.ClockSkew))
	peer.RegisterPeerServer(n.grpc, n.member.Service())
	streams := newDemux(n.alive, n.listener, config.SessionTimeout, &n.background, n.member.Divert)
	n.background.Go(func() {
		if err := n.grpc.Serve(streams); err != nil && n.alive.Err() == nil {
			config.Logger.Error("no longer accepting clients", "error", err)
		}
	})
	n.background.Go(n.acceptShm)
	n.background.Go(n.tidy)
	if err = n.member.Run(ctx); err == nil && config.BootstrapExpect == 1 {
		err = n.awaitServing(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// awaitServing waits for a cluster of one to start, unless the node has found another to join.
func (n *Node) awaitServing(ctx context.Context) error {
	for len(n.member.Peers()) == 0 {
		if m, loan := n.member.Map(), n.member.Lend(); m != nil && (len(m.Members) > 1 || loan.Partitions.Has(len(m.Partitions)-1)) {
			break
		}
		select {
		case <-time.After(time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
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
		n.own, err = client.Dial(ctx, n.listener.Addr().String(), client.WithTransport(n.config.Transport), client.WithDevices(n.config.Devices...))
	}
	return n.own, err
}

func (n *Node) open(ctx context.Context, provider memory.Provider) error {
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
	n.listener = newListener(n.alive, socket, maxConnections)
	// The last node on this port is gone, but its memory is readable until its leases end.
	var leasesEnd time.Time
	if !strings.HasSuffix(n.config.Listen, ":0") {
		leasesEnd = time.Now().Add(partition.WaitOut(n.config.Lease))
	}

	host := ucx.HostConfig{MaxRegion: uint64(n.config.MaxRegion), Devices: n.config.Devices}
	if os.Getenv(emulateRMA) == "1" {
		if host.EmulateOn = addressOf(socket.Addr()); !host.EmulateOn.IsLoopback() {
			return fmt.Errorf("%w: %s works only on loopback", ErrConfig, emulateRMA)
		}
	}
	if n.space, err = provider.Provide(uint64(n.config.Memory)); err != nil {
		return err
	}
	n.engine, host.Space = engine.New(n.space.Bytes), n.space.Bytes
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
	n.member, err = cluster.Start(ctx, cluster.Config{
		Name: c.Cluster, Address: n.address, Zone: c.Zone, Host: hostName(), Join: c.Join,
		Expect: c.BootstrapExpect, Replicas: c.Replicas, Partitions: c.Partitions, Lease: c.Lease, NotBefore: leasesEnd,
		Transport: c.Transport, Devices: c.Devices, CopyRate: c.CopyRate,
		Engine: n.engine, Space: n.space.Bytes, RegionDigest: n.ucx.Digest(), Packets: packets, Logger: c.Logger,
	})
	return err
}

func (n *Node) id() partition.NodeID { return partition.NodeID(n.engine.Geometry().Incarnation) }

func (n *Node) tidy() {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for n.counts.sampled = time.Now(); ; {
		select {
		case <-ticker.C:
			n.counts.sample(n.member.Copied())
			n.engine.Tidy()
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

// Close ends all sessions and frees the memory. To its cluster that is a crash, unless it has left.
func (n *Node) Close() error {
	n.closeOnce.Do(func() {
		n.stop()
		if n.member != nil {
			n.member.Stop()
		}
		if n.grpc != nil {
			n.grpc.Stop()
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
		}
		if n.ucx != nil {
			n.ucx.Close()
		}
		if n.space != nil {
			n.closeErr = n.space.Close()
		}
	})
	return n.closeErr
}
