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

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/internal/tensorstore"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/proto"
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
}

// Start gets a node's memory and returns once it serves. ctx bounds only the start.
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
	tsgrpc.RegisterKvStoreServiceServer(n.grpc, tensorstore.NewService(n.engine, config.ClockSkew))
	n.background.Go(func() {
		if err := n.grpc.Serve(n.listener); err != nil && n.alive.Err() == nil {
			config.Logger.Error("no longer accepting clients", "error", err)
		}
	})
	n.background.Go(n.acceptShm)
	n.background.Go(n.tidy)
	return n, nil
}

func (n *Node) open(ctx context.Context, provider memory.Provider) error {
	socket, err := new(net.ListenConfig).Listen(ctx, "tcp", n.config.Listen)
	if err != nil {
		return err
	}
	n.listener = newListener(n.alive, socket, maxConnections)
	// The last node on this port is gone, but its memory is readable until its
	// leases end. A tenth more covers clock drift.
	leasesEnd := time.After(n.config.Lease + n.config.Lease/10)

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
	name := &net.UnixAddr{Net: "unix", Name: shm.SocketPrefix + n.incarnation()}
	if n.shmListener, err = net.ListenUnix("unix", name); err != nil {
		return err
	}
	if strings.HasSuffix(n.config.Listen, ":0") {
		return ctx.Err()
	}
	select {
	case <-leasesEnd:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (n *Node) incarnation() string { return fmt.Sprintf("%016x", n.engine.Geometry().Incarnation) }

func (n *Node) tidy() {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			n.engine.Tidy()
		case <-n.alive.Done():
			return
		}
	}
}

// Addr returns the address to give to clients, as HOST:PORT.
func (n *Node) Addr() string { return n.listener.Addr().String() }

// Close ends all sessions and frees the memory. The node's values are lost.
func (n *Node) Close() error {
	n.closeOnce.Do(func() {
		n.stop()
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
		if n.ucx != nil {
			n.ucx.Close()
		}
		if n.space != nil {
			n.closeErr = n.space.Close()
		}
	})
	return n.closeErr
}
