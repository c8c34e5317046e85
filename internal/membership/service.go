package membership

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

type service struct {
	peer.UnimplementedPeerServer
	member *Member
}

// Service returns what other nodes call.
func (m *Member) Service() peer.PeerServer { return service{member: m} }

// Hello answers a stranger too, so that it can say why it is one.
func (s service) Hello(_ context.Context, request *peer.HelloRequest) (*peer.HelloResponse, error) {
	m, from := s.member, request.GetFrom()
	refusal := m.meet(from)
	if refusal != nil {
		m.complain(from, refusal)
	} else if from.GetIncarnation() != uint64(m.id) {
		m.remember(from)
		if request.GetLeaderMapVersion() != 0 && from.GetEra() >= m.eras.latest.Load() {
			m.hear(from.GetAddress(), request.GetLeaderMapVersion())
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	response := &peer.HelloResponse{From: m.Identity()}
	if m.cluster.Load() == 0 {
		response.Bootstrapper = m.founder()
	}
	if request.GetStoredMapVersion() != 0 {
		// In this order, a node that has restored shows one or the other.
		response.ForcingQuorum = m.restoration.intends.Load() && m.replicator.Map() == nil || m.restoration.refounding.Load() > 0
		response.Voters = m.voters()
		response.PreviousIncarnations, response.Leased = m.replicator.PreviousIncarnations(), m.replicator.LeaseLeft() > 0
		if known := m.newestMap(); known != nil && known.Version > request.GetStoredMapVersion() && !response.GetLeased() {
			response.Map = known.Encode(0)
		}
	}
	return response, nil
}

func (s service) Renew(ctx context.Context, report *peer.Report) (*peer.Grant, error) {
	m := s.member
	if err := m.meet(report.GetFrom()); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	if err := m.callBack(ctx, report.GetFrom()); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	grant, err := m.askForLease(ctx, report)
	if err != nil {
		return nil, err
	}
	if grant == nil {
		return &peer.Grant{Leader: m.knownLeader()}, nil
	}
	return grant, nil
}

// callBack has the leader check that a newcomer can be reached, before it is given partitions or a vote.
func (m *Member) callBack(ctx context.Context, from *peer.Identity) error {
	id, current := clustermap.NodeID(from.GetIncarnation()), m.replicator.Map()
	if !m.IsLeader() || current == nil || current.Member(id) != nil || id == m.id {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, current.Lease/3)
	defer cancel()
	response, err := call(ctx, &m.calls, from.GetAddress(), peer.PeerClient.Hello, &peer.HelloRequest{From: m.Identity()})
	if err != nil || response.GetFrom().GetIncarnation() != uint64(id) {
		return fmt.Errorf("the leader cannot reach this node at %.300q; see --advertise", from.GetAddress())
	}
	return nil
}

// knownLeader returns "" rather than a guess.
func (m *Member) knownLeader() string {
	if g := m.group.Load(); g != nil && g.Leader() != "" {
		return g.Leader()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.replicator.LeaseLeft() > m.Lease()/2 {
		return m.leader
	}
	return ""
}
