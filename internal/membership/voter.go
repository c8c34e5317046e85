package membership

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/membership/consensus"
	"github.com/remotedram/remotedram/proto/peer"
)

// hungLeases is for how many leases a disk may finish nothing before its node's Raft server gives way.
const hungLeases = 2

// voter is this node's part in Raft, beyond what package consensus does. It supervises the node's server, leads when
// that is elected, and confirms the terms of leaders. Every node has one, which is idle while the node has no vote.
type voter struct {
	self     *localNode
	leader   *leaderTracker
	eras     *eraManager
	greeter  *greeter
	progress *folderProgress

	// diskStalled is set while the disk would hold up an election.
	diskStalled atomic.Bool
	// leading is nil unless this node leads.
	leading atomic.Pointer[leaderState]
}

// run supervises a Raft server until it is halted or the member is stopped, and then closes it.
func (v *voter) run(g *consensus.Group) {
	ctx, cancel := context.WithCancel(v.self.ctx)
	var leading sync.WaitGroup
	leading.Go(func() { v.leadWhenElected(ctx, g) })
	var diskChecks <-chan time.Time
	if v.self.Store.Durable() {
		diskChecks = time.Tick(g.Lease / 4)
	}
	for ctx.Err() == nil {
		select {
		case <-diskChecks:
			stuck := v.self.Store.Stuck()
			// This bound is the lower of the two. So if all disks stall together, every voter says so by the time that the
			// leader asks, and the leader stays.
			v.diskStalled.Store(stuck > g.Lease/2)
			g.SetDiskHung(stuck > hungLeases*g.Lease, func() bool { return v.othersCanElect(ctx, g) })
		case <-g.Done():
			cancel()
		case <-ctx.Done():
		}
	}
	cancel()
	leading.Wait()
	g.Close()
}

// leadWhenElected leads in each term that the server wins. It also polls, because the leader's loop can end while
// the term goes on, and Raft then reports no new election.
func (v *voter) leadWhenElected(ctx context.Context, g *consensus.Group) {
	for ctx.Err() == nil {
		retry.SleepUnless(ctx, v.self.retryWait(2), g.Elected())
		if term := g.Term(); term != 0 {
			v.lead(ctx, g, term)
		}
	}
}

// othersCanElect reports whether the other voters that answer, and whose disks work, are a majority. It takes up to
// half a lease.
func (v *voter) othersCanElect(ctx context.Context, g *consensus.Group) bool {
	voters, from := g.Addresses(), v.self.identity()
	var able atomic.Int32
	var calls sync.WaitGroup
	for id, address := range voters {
		if id == v.self.voterID {
			continue
		}
		calls.Go(func() {
			request := &peer.ConfirmRequest{From: from, Voter: uint64(id)}
			answer, err := call(ctx, v.self, address, g.Lease/2, peer.PeerClient.Confirm, request)
			if err == nil && !answer.GetDiskStalled() {
				able.Add(1)
			}
		})
	}
	calls.Wait()
	return int(able.Load()) > len(voters)/2
}

// answerConfirm tells a leader the latest term that this voter has seen. It refuses a request that is meant for another
// voter at this address, since it knows nothing of that one's votes. Its errors have gRPC codes.
func (v *voter) answerConfirm(request *peer.ConfirmRequest) (*peer.ConfirmResponse, error) {
	from := request.GetFrom()
	if err := v.greeter.admitInEra(from); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	g := v.eras.group.Load()
	if g == nil || g.Cluster != from.GetCluster() || g.Era != from.GetEra() || uint64(g.ID) != request.GetVoter() {
		return nil, status.Error(codes.FailedPrecondition, "this node is not that voter")
	}
	v.progress.merge(request.GetProgress(), v.self.Replicator.Map())
	response := &peer.ConfirmResponse{Term: g.LatestTerm(), DiskStalled: v.diskStalled.Load()}
	if request.GetWantProgress() {
		response.Progress = v.progress.all()
	}
	return response, nil
}
