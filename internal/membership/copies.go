package membership

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// These are both ends of the calls that nodes make about their copies of partitions. Each is safe to repeat.

// addressed is a request for one incarnation.
type addressed interface {
	GetFrom() *peer.Identity
	GetTo() uint64
}

// diskPatience is how long a call may take that has to read the other node's disk.
const diskPatience = 10 * time.Second

func callMember[Request addressed, Response any](ctx context.Context, member *Member, patience time.Duration,
	method func(peer.PeerClient, context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (response Response, err error) {
	m, to := member.Map(), clustermap.NodeID(request.GetTo())
	if !m.Up(to) {
		return response, fmt.Errorf("node %v is down", to)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	go member.world.cancelOnceDown(ctx, cancel, to)
	return call(ctx, &member.calls, m.Member(to).Address, method, request)
}

// cancelOnceDown ends a call as soon as a map says that its node is down.
func (w *world) cancelOnceDown(ctx context.Context, cancel context.CancelFunc, id clustermap.NodeID) {
	defer cancel()
	for ctx.Err() == nil {
		news := *w.news.Load()
		if !w.member.Map().Up(id) {
			return
		}
		select {
		case <-news:
		case <-ctx.Done():
		}
	}
}

func (w *world) Claim(ctx context.Context, request *peer.ClaimRequest) (*peer.ClaimResponse, error) {
	request.From = w.member.Identity()
	return callMember(ctx, w.member, w.member.Lease()/2, peer.PeerClient.Claim, request)
}

func (w *world) Compare(ctx context.Context, request *peer.CompareRequest) (*peer.CompareResponse, error) {
	request.From = w.member.Identity()
	return callMember(ctx, w.member, diskPatience, peer.PeerClient.Compare, request)
}

func (w *world) FinishBackfill(ctx context.Context, request *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error) {
	request.From = w.member.Identity()
	return callMember(ctx, w.member, diskPatience, peer.PeerClient.FinishBackfill, request)
}

func (w *world) Fetch(ctx context.Context, request *peer.FetchRequest) (*peer.FetchResponse, error) {
	request.From = w.member.Identity()
	return callMember(ctx, w.member, diskPatience, peer.PeerClient.Fetch, request)
}

// checkAddressee refuses a request from a stranger, or for an earlier node at this address.
func (m *Member) checkAddressee(request addressed) error {
	if err := m.CheckCaller(request.GetFrom()); err != nil || request.GetTo() != uint64(m.id) {
		return status.Error(codes.FailedPrecondition, "the request is not for this node")
	}
	return nil
}

func (s service) Compare(ctx context.Context, request *peer.CompareRequest) (*peer.CompareResponse, error) {
	if err := s.member.checkAddressee(request); err != nil {
		return nil, err
	}
	return s.member.HandleCompare(ctx, request)
}

func (s service) FinishBackfill(_ context.Context, request *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error) {
	if err := s.member.checkAddressee(request); err != nil {
		return nil, err
	}
	return s.member.HandleFinishBackfill(request)
}

func (s service) Fetch(ctx context.Context, request *peer.FetchRequest) (*peer.FetchResponse, error) {
	if err := s.member.checkAddressee(request); err != nil {
		return nil, err
	}
	return s.member.HandleFetch(ctx, request)
}
