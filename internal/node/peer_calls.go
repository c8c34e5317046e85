package node

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// These are both ends of the calls that nodes make about their copies of partitions. Each is safe to repeat.

// addressed is a request for one incarnation.
type addressed interface {
	GetFrom() *peer.Identity
	GetTo() uint64
}

// diskCallTimeout is how long a call may take that has to read the other node's disk.
const diskCallTimeout = 10 * time.Second

// callMember makes a gRPC call to the incarnation that the request names. It fails as soon as the map has that node as down.
func callMember[Request addressed, Response any](ctx context.Context, p *peers, timeout time.Duration,
	method func(peer.ReplicationClient, context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (response Response, err error) {
	m, to := p.replicator.Map(), clustermap.NodeID(request.GetTo())
	if !m.Up(to) {
		return response, fmt.Errorf("node %v is down", to)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	go p.cancelOnceDown(ctx, cancel, to)
	err = p.member.Call(ctx, m.Member(to).Address, func(channel *control.Channel) (err error) {
		response, err = method(peer.NewReplicationClient(channel), ctx, request)
		return err
	})
	return response, err
}

// cancelOnceDown ends a call as soon as a map says that its node is down.
func (p *peers) cancelOnceDown(ctx context.Context, cancel context.CancelFunc, id clustermap.NodeID) {
	defer cancel()
	// The channel comes before the look at the map, so that no change between the two is missed.
	for changed := p.wake.Next(); p.replicator.Map().Up(id); changed = p.wake.Next() {
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

func (p *peers) Claim(ctx context.Context, request *peer.ClaimRequest) (*peer.ClaimResponse, error) {
	request.From = p.member.Identity()
	return callMember(ctx, p, p.member.Lease()/2, peer.ReplicationClient.Claim, request)
}

func (p *peers) Compare(ctx context.Context, request *peer.CompareRequest) (*peer.CompareResponse, error) {
	request.From = p.member.Identity()
	return callMember(ctx, p, diskCallTimeout, peer.ReplicationClient.Compare, request)
}

func (p *peers) FinishBackfill(ctx context.Context, request *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error) {
	request.From = p.member.Identity()
	return callMember(ctx, p, diskCallTimeout, peer.ReplicationClient.FinishBackfill, request)
}

func (p *peers) Fetch(ctx context.Context, request *peer.FetchRequest) (*peer.FetchResponse, error) {
	request.From = p.member.Identity()
	return callMember(ctx, p, diskCallTimeout, peer.ReplicationClient.Fetch, request)
}

// replicationService answers those calls.
type replicationService struct {
	peer.UnimplementedReplicationServer
	peers *peers
}

func (s replicationService) Claim(ctx context.Context, request *peer.ClaimRequest) (*peer.ClaimResponse, error) {
	if s.checkAddressee(request) != nil || len(request.GetClaims()) > clustermap.MaxPartitions {
		return nil, status.Error(codes.FailedPrecondition, "the claim is not for this node")
	}
	return s.peers.replicator.Follower.HandleClaim(ctx, request)
}

// checkAddressee refuses a request from outside the cluster, or for a previous incarnation at this address.
func (s replicationService) checkAddressee(request addressed) error {
	if err := s.peers.member.CheckCaller(request.GetFrom()); err != nil || request.GetTo() != s.peers.store.Geometry().Incarnation {
		return status.Error(codes.FailedPrecondition, "the request is not for this node")
	}
	return nil
}

func (s replicationService) Compare(ctx context.Context, request *peer.CompareRequest) (*peer.CompareResponse, error) {
	if err := s.checkAddressee(request); err != nil {
		return nil, err
	}
	return s.peers.replicator.Follower.HandleCompare(ctx, request)
}

func (s replicationService) FinishBackfill(_ context.Context, request *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error) {
	if err := s.checkAddressee(request); err != nil {
		return nil, err
	}
	return s.peers.replicator.Follower.HandleFinishBackfill(request)
}

func (s replicationService) Fetch(ctx context.Context, request *peer.FetchRequest) (*peer.FetchResponse, error) {
	if err := s.checkAddressee(request); err != nil {
		return nil, err
	}
	return s.peers.replicator.LostKeys.HandleFetch(ctx, request)
}
