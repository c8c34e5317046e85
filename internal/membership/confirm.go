package membership

import (
	"context"
	"maps"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// A leader that has been replaced does not know it at once, and must not grant leases meanwhile. So before it answers
// any report, it asks the voters for their terms. If a majority has seen no later term, then no later leader had been
// elected when the question was sent. This needs no disk.
//
// Raft's own VerifyLeader proves less, since it may count the answer to a heartbeat that was sent before the call.
//
// The same calls tell the voters how far the nodes' data folders have got (progress.go).

// maxUnanswered bounds the calls that wait for a frozen voter.
const maxUnanswered = 16

// confirm reports whether this node still led at some moment after the requests had arrived. If so, a majority also
// knows the progress of each node that is about to get a lease.
func (l *leaderState) confirm(ctx context.Context, requests []*leaseRequest) bool {
	var progress []*peer.FolderProgress
	for _, r := range requests {
		if saved := r.report.GetSavedChanges(); saved > 0 && l.coordinator.Grants(l.current, r.report) {
			progress = append(progress, &peer.FolderProgress{Incarnation: uint64(r.node), SavedChanges: saved})
		}
	}
	return l.askVoters(ctx, progress, false) != nil && l.leads(ctx)
}

// askVoters asks all voters at once. It returns the answers of the first majority that confirms the term, or nil. The
// other calls go on, so that those voters learn the progress too.
func (l *leaderState) askVoters(ctx context.Context, progress []*peer.FolderProgress, wantProgress bool) []*peer.ConfirmResponse {
	voters, from := l.group.Addresses(), l.self.identity()
	maps.DeleteFunc(l.unanswered, func(id clustermap.NodeID, _ chan struct{}) bool { return voters[id] == "" })
	answers := make(chan *peer.ConfirmResponse, len(voters))
	for id, address := range voters {
		request := &peer.ConfirmRequest{From: from, Voter: uint64(id), Progress: progress, WantProgress: wantProgress}
		l.askVoter(ctx, address, request, answers)
	}
	var confirming []*peer.ConfirmResponse
	for range voters {
		answer := <-answers
		if answer != nil && answer.GetTerm() <= l.term {
			confirming = append(confirming, answer)
		}
		if len(confirming) > len(voters)/2 {
			return confirming
		}
	}
	return nil
}

// askVoter sends exactly one value to answers, within half a lease. The value is nil if the voter has not answered.
func (l *leaderState) askVoter(ctx context.Context, address string, request *peer.ConfirmRequest, answers chan<- *peer.ConfirmResponse) {
	id := clustermap.NodeID(request.GetVoter())
	if id == l.self.voterID {
		answer, _ := l.voter.answerConfirm(request)
		answers <- answer
		return
	}
	if l.unanswered[id] == nil {
		l.unanswered[id] = make(chan struct{}, maxUnanswered)
	}
	tokens := l.unanswered[id]
	select {
	case tokens <- struct{}{}:
		l.goroutines.Go(func() {
			answer, _ := call(ctx, l.self, address, l.group.Lease/2, peer.PeerClient.Confirm, request)
			<-tokens
			answers <- answer
		})
	default:
		answers <- nil
	}
}
