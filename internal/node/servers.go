package node

import (
	"context"
	"errors"
	"fmt"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/node/port"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/tcp"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
)

// spareConnections is how many connections a node takes beyond its clients' sessions: for other nodes, status and handshakes.
const spareConnections = 4096

// startServers begins to serve gRPC, HTTP, the tcp path and membership's streams on the node's port, and shared memory on
// its Unix socket.
func (n *Node) startServers() {
	timeout := n.config.SessionTimeout
	n.grpc = n.gateway.NewServer(n.guard, Self{n}, grpc.MaxHeaderListSize(monitor.MaxHeaderBytes),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: timeout}), grpc.ConnectionTimeout(timeout),
		grpc.InTapHandle(n.guard.admit), grpc.UnaryInterceptor(interceptUnary), grpc.StreamInterceptor(n.guard.interceptStream))
	proto.RegisterNodeServer(n.grpc, service{node: n})
	peer.RegisterReplicationServer(n.grpc, replicationService{peers: n.peers})
	peer.RegisterPeerServer(n.grpc, n.member.Service())
	n.health = health.NewServer()
	n.reportHealth()
	grpc_health_v1.RegisterHealthServer(n.grpc, n.health)
	reflection.Register(n.grpc)
	pages := monitor.NewServer(&monitor.Metrics{
		ClusterName: n.config.Membership.Name, MaxSessions: n.config.MaxSessions, Counters: &n.counters,
		Status: n.status, Map: n.replicator.Map, TensorStoreCalls: n.guard.open[tensorStorePool].Load,
	}, n.config.Keyring, timeout, n.config.Pprof)
	n.onClose(func() { _ = pages.Close() })
	n.onClose(n.grpc.Stop)

	serve := func(server func(net.Listener) error) *port.Queue {
		queue := port.NewQueue(n.alive, n.listener)
		n.background.Go(func() {
			if err := server(queue); err != nil && n.alive.Err() == nil {
				n.config.Logger.Error("no longer accepting clients", "error", err)
			}
		})
		return queue
	}
	demux := port.Demux{
		Keyring: n.config.Keyring, Timeout: timeout, Member: n.member, GRPC: serve(n.grpc.Serve), HTTP: serve(pages.Serve), TCP: n.serveTCP,
	}
	route := func(conn *port.Conn) {
		err := demux.Route(conn)
		if err != nil {
			_ = conn.Close()
		}
		if errors.Is(err, kvstore.ErrDenied) {
			_ = n.counters.Refuse(monitor.RefusedAccess, conn.RemoteAddr().String(), err)
		}
	}
	limit := n.config.MaxSessions + spareConnections
	listener := port.Limit(n.alive, n.listener, limit, func(from net.Addr) {
		err := fmt.Errorf("the node has reached its limit of %d connections; see --max-sessions", limit)
		_ = n.counters.Refuse(monitor.RefusedConnections, from.String(), err)
	})
	lobby := port.NewLobby(n.budget.lobbySize)
	n.background.Go(func() { lobby.Serve(n.alive, listener, &n.background, route) })
	n.background.Go(func() { lobby.Serve(n.alive, n.shmListener, &n.background, n.serveShm) })
}

// serveTCP serves one connection of the tcp path, for the session that its hello names.
func (n *Node) serveTCP(conn *port.Conn, hello *tcp.Hello) {
	defer conn.Close()
	if hello.ForBulk {
		n.serveBulk(conn, hello)
		return
	}
	s := n.sessions.attach(hello.Secret)
	if s == nil {
		hello.Refuse()
		return
	}
	conn.Exempt() // The session's cost includes this connection.
	conn.LeaveLimit()
	zeroCopy := !s.grant.Limited() && n.canSendFile
	link := tcp.NewLink(hello, tcp.LinkConfig{Timeout: n.config.SessionTimeout, ZeroCopy: zeroCopy, SpaceFD: n.space.FD})
	s.tcpLink.Store(link)
	n.serveLink(s, link)
}

// serveBulk adds a bulk connection to a session's link. The session can do without it, so a refusal is not worth a log line.
func (n *Node) serveBulk(conn *port.Conn, hello *tcp.Hello) {
	s := n.sessions.find(hello.Secret)
	if s == nil || s.tcpLink.Load() == nil {
		hello.Refuse()
		return
	}
	if s.grant.Role == auth.Node {
		conn.Exempt()
	} else if err := conn.Promote(n.budget.chargeBulkConn); err != nil {
		hello.Refuse()
		return
	}
	conn.LeaveLimit()
	s.tcpLink.Load().ServeBulk(hello)
}

// serveShm runs the handshake of the shm path on a new connection, and then serves the session that the client names.
func (n *Node) serveShm(conn *port.Conn) {
	defer conn.Close()
	socket := conn.Conn.(*net.UnixConn)
	stop := context.AfterFunc(n.alive, func() { _ = socket.Close() })
	link, secret, err := shm.Accept(socket, n.space.FD, n.config.SessionTimeout)
	stop()
	conn.Exempt() // The session's cost includes this connection.
	if err != nil {
		return
	}
	process, err := shm.Peer(socket)
	s := n.sessions.attach(secret)
	switch {
	case s == nil || err != nil || n.whyNoDirectAccess(s.grant) != "":
		// The caller is told nothing. It has not seen the node's memory, which only Serve passes on.
	case !n.config.ShmUsers.Has(process.Uid):
		_ = s.refuse(monitor.RefusedAccess, fmt.Errorf("user %d gets no shared memory; see --shm-users", process.Uid))
		link.Refuse()
	default:
		s.process.Store(process)
		n.serveLink(s, link)
	}
}

// reportHealth has gRPC's health service say whether the node has its lease.
func (n *Node) reportHealth() {
	state := grpc_health_v1.HealthCheckResponse_NOT_SERVING
	if n.replicator.LeaseLeft() > 0 {
		state = grpc_health_v1.HealthCheckResponse_SERVING
	}
	n.health.SetServingStatus("", state)
}
