package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// service is the node's gRPC face.
type service struct {
	proto.UnimplementedNodeServer
	node *Node
}

func (v service) Map(_ context.Context, req *proto.MapRequest) (*proto.MapResponse, error) {
	n := v.node
	response := &proto.MapResponse{Incarnation: n.store.Geometry().Incarnation, Leased: n.replicator.LeaseLeft() > 0}
	response.Folder, response.ResumedChanges = n.store.Recovered().Folder, n.store.Recovered().Changes
	switch m := n.replicator.Map(); {
	case m == nil:
	case m.Cluster != req.GetCluster():
		response.Cluster, response.Map = m.Cluster, m.Encode(0)
	case m.Version > req.GetVersion():
		response.Cluster, response.Map = m.Cluster, m.Encode(req.GetVersion())
	default:
		response.Cluster = m.Cluster
	}
	return response, nil
}

func (v service) Admin(ctx context.Context, req *proto.AdminCommand) (*proto.AdminResponse, error) {
	if err := permitAdmin(grantOf(ctx), req); err != nil {
		caller, _ := peer.FromContext(ctx)
		return nil, status.Error(codes.PermissionDenied, v.node.refuse(refusedAccess, caller.Addr.String(), err).Error())
	}
	response, err := v.node.member.Admin(ctx, req)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return response, nil
}

func (v service) Exchange(stream proto.Node_ExchangeServer) error {
	link, secret := grpcpath.Accept(stream)
	s := v.node.claim(secret)
	if s == nil {
		return status.Error(codes.Unauthenticated, "no session is waiting for this stream")
	}
	v.node.background.Go(func() { v.node.serve(s, link) })
	<-s.alive.Done()
	return status.Error(codes.Aborted, context.Cause(s.alive).Error())
}

func (v service) Session(stream proto.Node_SessionServer) error {
	client, _ := peer.FromContext(stream.Context())
	n := v.node
	s, err := n.openSession(client.Addr.String(), grantOf(stream.Context()))
	if err != nil {
		return status.Error(codes.ResourceExhausted, n.refuse(refusedSessions, client.Addr.String(), err).Error())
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
		req, err := stream.Recv()
		if cause := context.Cause(stream.Context()); errors.Is(cause, kvstore.ErrDenied) {
			return cause
		} else if err != nil {
			return transport.ErrPeerGone
		}
		expiry.Reset(n.config.SessionTimeout)
		response := &proto.SessionResponse{}
		switch {
		case first && req.GetOpen() != nil:
			if version := req.GetOpen().GetWireVersion(); version != request.Version {
				return fmt.Errorf("the client speaks protocol %d and the node %d; upgrade the older one", version, request.Version)
			}
			response.Response = &proto.SessionResponse_Opened{Opened: n.opened(s)}
		case !first && req.GetRenew() != nil:
			response.Response = &proto.SessionResponse_Lease{Lease: n.lease(req.GetRenew().GetLeaseEpoch())}
		case !first && req.GetAttachUcx() != nil && n.claim(s.secret) != nil:
			if mode := req.GetAttachUcx().GetMode(); !slices.Contains(n.ucxModes(s.grant), mode) {
				return n.refuse(refusedAccess, s.peer, fmt.Errorf("%w: this session is not offered %v", kvstore.ErrDenied, mode))
			}
			link, attached, err := n.ucx.Accept(req.GetAttachUcx(), addressOf(client.LocalAddr), s.secret)
			if err != nil {
				return err
			}
			n.background.Go(func() { n.serve(s, link) })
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
	loan := n.replicator.GrantReadLease()
	lease := &proto.Lease{Nanos: int64(loan.Duration), IndexSegments: n.store.IndexSegments(), LeaseEpoch: loan.LeaseEpoch, ClockMillis: time.Now().UnixMilli()}
	lease.SavedChanges, lease.Folder = n.store.SavedChanges(), n.store.Recovered().Folder
	if tenure != loan.LeaseEpoch {
		lease.Partitions = loan.Partitions
	}
	if m := n.replicator.Map(); m != nil {
		lease.MapVersion, lease.Touches = m.Version, n.store.Durable() || m.Policies.Evict()
	}
	return lease
}

// withheld says why a session gets neither an rkey nor a mapping, if so.
func (n *Node) withheld(grant *auth.Grant) string {
	switch {
	case n.config.RequireEncryption:
		return "shm and ucx: the node requires encryption"
	case grant.Limited():
		return "shm and RDMA: the token is read-only or for a prefix, so the node checks each request"
	default:
		return ""
	}
}

func (n *Node) ucxModes(grant *auth.Grant) []proto.UCXMode {
	return slices.DeleteFunc(slices.Clone(n.ucx.Modes()), func(mode proto.UCXMode) bool {
		return n.config.RequireEncryption || grant.Limited() && mode != proto.UCXMode_UCX_MODE_TCP
	})
}

func (n *Node) opened(s *session) *proto.Opened {
	g := n.store.Geometry()
	opened := &proto.Opened{
		Secret:       s.secret[:],
		Layout:       &proto.Layout{Version: layout.Version, Size: g.Size, Incarnation: g.Incarnation},
		Lease:        n.lease(0),
		RenewNanos:   int64(n.member.Lease() / 2),
		TimeoutNanos: int64(n.config.SessionTimeout),
		UcxModes:     n.ucxModes(s.grant),
		Withheld:     n.withheld(s.grant),
		Checked:      s.grant.Limited(),
	}
	if opened.GetWithheld() == "" {
		opened.Layout.Seed, opened.ShmSocket, opened.ShmUser = g.Seed, n.shmListener.Addr().String(), uint32(os.Geteuid())
	}
	return opened
}
