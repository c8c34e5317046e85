package server

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/layout"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/proto"
)

// service is the node's gRPC face.
type service struct {
	proto.UnimplementedNodeServer
	node *Node
}

func (v service) Map(_ context.Context, request *proto.MapRequest) (*proto.MapResponse, error) {
	n := v.node
	response := &proto.MapResponse{Incarnation: n.engine.Geometry().Incarnation, Leased: n.member.LeaseLeft() > 0}
	switch m := n.member.Map(); {
	case m == nil:
	case m.Cluster != request.GetCluster():
		response.Cluster, response.Map = m.Cluster, m.Encode(0)
	case m.Version > request.GetVersion():
		response.Cluster, response.Map = m.Cluster, m.Encode(request.GetVersion())
	default:
		response.Cluster = m.Cluster
	}
	return response, nil
}

func (v service) Order(ctx context.Context, request *proto.OrderRequest) (*proto.OrderResponse, error) {
	response, err := v.node.member.Order(ctx, request)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return response, nil
}

func (v service) Exchange(stream proto.Node_ExchangeServer) error {
	link, secret := grpcpath.Greet(stream)
	s := v.node.claim(secret)
	if s == nil {
		return status.Error(codes.Unauthenticated, "no session is waiting for this stream")
	}
	v.node.background.Go(func() { v.node.serve(s, link, false) })
	<-s.alive.Done()
	return status.Error(codes.Aborted, context.Cause(s.alive).Error())
}

func (v service) Session(stream proto.Node_SessionServer) error {
	client, _ := peer.FromContext(stream.Context())
	n := v.node
	s, err := n.openSession(client.Addr.String())
	if err != nil {
		return status.Error(codes.ResourceExhausted, err.Error())
	}
	expiry := time.AfterFunc(n.config.SessionTimeout, func() {
		s.end(fmt.Errorf("the client was silent for %v", n.config.SessionTimeout))
	})
	defer expiry.Stop()
	// Only returning interrupts a stream's Recv and Send, so those run apart.
	n.background.Go(func() { s.end(n.converse(s, stream, client, expiry)) })
	<-s.alive.Done()
	n.closeSession(s)
	return status.Error(codes.Aborted, context.Cause(s.alive).Error())
}

func (n *Node) converse(s *session, stream proto.Node_SessionServer, client *peer.Peer, expiry *time.Timer) error {
	for first := true; s.alive.Err() == nil; first = false {
		request, err := stream.Recv()
		if err != nil {
			return transport.ErrPeerGone
		}
		expiry.Reset(n.config.SessionTimeout)
		response := &proto.SessionResponse{}
		switch {
		case first && request.GetOpen() != nil:
			if version := request.GetOpen().GetWireVersion(); version != wire.Version {
				return fmt.Errorf("the client speaks protocol %d and the node %d; upgrade the older one", version, wire.Version)
			}
			response.Response = &proto.SessionResponse_Opened{Opened: n.opened(s)}
		case !first && request.GetRenew() != nil:
			response.Response = &proto.SessionResponse_Lease{Lease: n.lease(request.GetRenew().GetTenure())}
		case !first && request.GetAttachUcx() != nil && n.claim(s.secret) != nil:
			link, attached, err := n.ucx.Accept(request.GetAttachUcx(), addressOf(client.LocalAddr), s.secret)
			if err != nil {
				return err
			}
			n.background.Go(func() { n.serve(s, link, false) })
			response.Response = &proto.SessionResponse_AttachedUcx{AttachedUcx: attached}
		default:
			return errors.New("a session request is out of order")
		}
		if stream.Send(response) != nil {
			return transport.ErrPeerGone
		}
	}
	return nil
}

// lease leaves out the partitions for a client that has their tenure.
func (n *Node) lease(tenure uint64) *proto.Lease {
	loan := n.member.Lend()
	lease := &proto.Lease{Nanos: int64(loan.Duration), IndexSegments: n.engine.Segments(), Tenure: loan.Tenure}
	if tenure != loan.Tenure {
		lease.Partitions = loan.Partitions
	}
	if m := n.member.Map(); m != nil {
		lease.MapVersion = m.Version
	}
	return lease
}

func (n *Node) opened(s *session) *proto.Opened {
	g := n.engine.Geometry()
	return &proto.Opened{
		Secret:       s.secret[:],
		Layout:       &proto.Layout{Version: layout.Version, Size: g.Size, Seed: g.Seed, Incarnation: g.Incarnation},
		Lease:        n.lease(0),
		RenewNanos:   int64(n.member.Lease() / 2),
		TimeoutNanos: int64(n.config.SessionTimeout),
		ShmSocket:    n.shmListener.Addr().String(),
		UcxModes:     n.ucx.Modes(),
	}
}
