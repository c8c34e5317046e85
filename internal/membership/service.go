package membership

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// service implements the Peer service, which proto/peer/peer.proto documents. A refusal has the code FailedPrecondition.
type service struct {
	peer.UnimplementedPeerServer
	member *Member
}

// Service returns the gRPC service that other nodes call.
func (m *Member) Service() peer.PeerServer { return service{member: m} }

// Hello also answers a node that it refuses, so that the node can tell its own operator what is wrong.
func (s service) Hello(_ context.Context, request *peer.HelloRequest) (*peer.HelloResponse, error) {
	m, from := s.member, request.GetFrom()
	if err := m.greeter.admit(from); err != nil {
		m.greeter.refusals.add(m.self, from, err)
	} else if from.GetIncarnation() != uint64(m.self.ID) {
		m.greeter.recordHello(from)
		if request.GetLeaderMapVersion() != 0 && from.GetEra() >= m.self.era.Load() {
			m.leader.observe(from.GetAddress(), request.GetLeaderMapVersion())
		}
	}
	response := m.greeter.helloResponse()
	if request.GetStoredMapVersion() != 0 {
		m.forcer.describe(response, request.GetStoredMapVersion())
	}
	return response, nil
}

// Renew passes a report to the leader's goroutine. If this node does not lead, it names the leader instead, if it can.
func (s service) Renew(ctx context.Context, report *peer.Report) (*peer.Grant, error) {
	m, from := s.member, report.GetFrom()
	err := m.greeter.admit(from)
	if err == nil {
		err = s.checkReachable(ctx, from)
	}
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	r := &leaseRequest{report: report, node: clustermap.NodeID(from.GetIncarnation()), done: make(chan struct{})}
	if l := m.voter.leading.Load(); l != nil {
		if err := submit(ctx, l, l.leaseRequests, r, r.done); err != nil {
			return nil, status.FromContextError(err).Err()
		}
	}
	switch {
	case r.refusal != nil:
		return nil, status.Error(codes.FailedPrecondition, r.refusal.Error())
	case r.grant == nil:
		return &peer.Grant{Leader: m.leader.known(m.eras.group.Load())}, nil
	case report.GetVersion() < r.committed.Version:
		r.grant.Map = m.encodings.Encode(r.committed, report.GetVersion())
	}
	return r.grant, nil
}

// checkReachable has the leader call a new node back at the address that it advertises. A node that nobody can reach
// must not be given partitions or a vote.
func (s service) checkReachable(ctx context.Context, from *peer.Identity) error {
	self := s.member.self
	id, current := clustermap.NodeID(from.GetIncarnation()), self.Replicator.Map()
	if !s.member.IsLeader() || current == nil || current.Member(id) != nil || id == self.ID {
		return nil
	}
	response, err := call(ctx, self, from.GetAddress(), current.Lease/3, peer.PeerClient.Hello, &peer.HelloRequest{From: self.identity()})
	if err != nil || response.GetFrom().GetIncarnation() != uint64(id) {
		return fmt.Errorf("the leader cannot reach this node at %.300q; see --advertise", from.GetAddress())
	}
	return nil
}

func (s service) Confirm(_ context.Context, request *peer.ConfirmRequest) (*peer.ConfirmResponse, error) {
	return s.member.voter.answerConfirm(request)
}
