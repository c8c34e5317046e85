package node

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
)

// servePort starts all that answers on the node's port.
func (n *Node) servePort() {
	timeout := n.config.SessionTimeout
	n.grpc = grpc.NewServer(append(n.gateway.ServerOptions,
		grpc.MaxHeaderListSize(maxHeaders),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: timeout}), grpc.ConnectionTimeout(timeout),
		grpc.InTapHandle(n.guard.admit), grpc.UnaryInterceptor(watchUnary), grpc.StreamInterceptor(n.guard.watch))...)
	proto.RegisterNodeServer(n.grpc, service{node: n})
	n.gateway.Register(n.grpc, &n.guard)
	peer.RegisterReplicationServer(n.grpc, replicationService{peers: n.peers})
	peer.RegisterPeerServer(n.grpc, n.member.Service())
	n.health = health.NewServer()
	n.reportHealth()
	grpc_health_v1.RegisterHealthServer(n.grpc, n.health)
	reflection.Register(n.grpc)
	n.http = n.newHTTP()

	calls, pages := n.newInlet(), n.newInlet()
	serve := func(err error) {
		if err != nil && n.alive.Err() == nil {
			n.config.Logger.Error("no longer accepting clients", "error", err)
		}
	}
	n.background.Go(func() { n.demux(calls, pages) })
	n.background.Go(func() { serve(n.grpc.Serve(calls)) })
	n.background.Go(func() { serve(n.http.Serve(pages)) })
}

// reportHealth has gRPC's health service say whether the node has its lease.
func (n *Node) reportHealth() {
	state := grpc_health_v1.HealthCheckResponse_NOT_SERVING
	if n.replicator.LeaseLeft() > 0 {
		state = grpc_health_v1.HealthCheckResponse_SERVING
	}
	n.health.SetServingStatus("", state)
}
