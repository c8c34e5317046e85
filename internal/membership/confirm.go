package membership

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/membership/consensus"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// confirmer proves that a leader still leads, with no disk. If a majority of the voters have seen no later term
// when they answer, then no later leader had been elected when they were asked. Raft's VerifyLeader proves less,
// since it may count the answer to a heartbeat that was sent before the call. A confirmer is for one goroutine.
type confirmer struct {
	member *Member
	group  *consensus.Group
	term   uint64
	// calls has those that go on after a majority has answered, so that the other voters learn the progress too.
	calls *sync.WaitGroup
	// slots has a token for each call that a voter has not answered yet.
	slots map[clustermap.NodeID]chan struct{}
}

// maxUnanswered bounds the calls to a voter that is frozen.
const maxUnanswered = 16

func newConfirmer(m *Member, g *consensus.Group, term uint64, calls *sync.WaitGroup) *confirmer {
	return &confirmer{member: m, group: g, term: term, calls: calls, slots: map[clustermap.NodeID]chan struct{}{}}
}

// confirm reports whether a majority has confirmed the term, and has been told of the progress.
func (c *confirmer) confirm(ctx context.Context, progress []*peer.FolderProgress) bool {
	return c.poll(ctx, progress, false) != nil
}

// recall is confirm for a new leader. It returns the most changes that each incarnation is known to have saved.
func (c *confirmer) recall(ctx context.Context) (saved map[clustermap.NodeID]uint64, confirmed bool) {
	answers := c.poll(ctx, nil, true)
	for _, answer := range answers {
		c.member.witness.learn(answer.GetProgress(), c.member.replicator.Map())
	}
	saved = map[clustermap.NodeID]uint64{}
	for _, progress := range c.member.witness.all() {
		saved[clustermap.NodeID(progress.GetIncarnation())] = progress.GetSavedChanges()
	}
	return saved, answers != nil
}

// poll asks all voters, and returns the answers of the first majority that confirms the term, or nil.
func (c *confirmer) poll(ctx context.Context, progress []*peer.FolderProgress, recall bool) (confirming []*peer.ConfirmResponse) {
	voters, from := c.group.Addresses(), c.member.Identity()
	maps.DeleteFunc(c.slots, func(id clustermap.NodeID, _ chan struct{}) bool { return voters[id] == "" })
	answers := make(chan *peer.ConfirmResponse, len(voters))
	for id, address := range voters {
		c.ask(ctx, address, &peer.ConfirmRequest{From: from, Voter: uint64(id), Progress: progress, WantProgress: recall}, answers)
	}
	for range voters {
		answer := <-answers
		if answer != nil && answer.GetTerm() <= c.term {
			confirming = append(confirming, answer)
		}
		if len(confirming) > len(voters)/2 {
			return confirming
		}
	}
	return nil
}

// ask sends exactly one answer within half a lease. It is nil if the voter has given none.
func (c *confirmer) ask(ctx context.Context, address string, request *peer.ConfirmRequest, answers chan<- *peer.ConfirmResponse) {
	m, id := c.member, clustermap.NodeID(request.GetVoter())
	if id == m.voter {
		answer, _ := service{member: m}.Confirm(ctx, request)
		answers <- answer
		return
	}
	if c.slots[id] == nil {
		c.slots[id] = make(chan struct{}, maxUnanswered)
	}
	slots := c.slots[id]
	select {
	case slots <- struct{}{}:
	default:
		answers <- nil
		return
	}
	c.calls.Go(func() {
		ctx, cancel := context.WithTimeout(ctx, c.group.Lease/2)
		defer cancel()
		answer, _ := call(ctx, &m.calls, address, peer.PeerClient.Confirm, request)
		<-slots
		answers <- answer
	})
}

// isReplaceable reports whether the other voters that answer, and whose disks work, are a majority. It takes up to half a lease.
func (m *Member) isReplaceable(ctx context.Context, g *consensus.Group) bool {
	ctx, cancel := context.WithTimeout(ctx, g.Lease/2)
	defer cancel()
	voters, from := g.Addresses(), m.Identity()
	var able atomic.Int32
	var calls sync.WaitGroup
	for id, address := range voters {
		if id == m.voter {
			continue
		}
		calls.Go(func() {
			answer, err := call(ctx, &m.calls, address, peer.PeerClient.Confirm, &peer.ConfirmRequest{From: from, Voter: uint64(id)})
			if err == nil && !answer.GetDiskStalled() {
				able.Add(1)
			}
		})
	}
	calls.Wait()
	return int(able.Load()) > len(voters)/2
}

// Confirm answers only as the voter that the leader means, since any other knows nothing of that one's votes.
func (s service) Confirm(_ context.Context, request *peer.ConfirmRequest) (*peer.ConfirmResponse, error) {
	m, from := s.member, request.GetFrom()
	if err := m.CheckCaller(from); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	g := m.group.Load()
	if g == nil || g.Cluster != from.GetCluster() || g.Era != from.GetEra() || uint64(g.ID) != request.GetVoter() {
		return nil, status.Error(codes.FailedPrecondition, "this node is not that voter")
	}
	m.witness.learn(request.GetProgress(), m.replicator.Map())
	response := &peer.ConfirmResponse{Term: g.LatestTerm(), DiskStalled: m.diskStuck.Load()}
	if request.GetWantProgress() {
		response.Progress = m.witness.all()
	}
	return response, nil
}
