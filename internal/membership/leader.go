package membership

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/membership/consensus"
	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// The leader is one goroutine that works in steps. Each step serves all the requests that are waiting:
//
//  1. It takes the lease requests and the proposals, and has the coordinator draft the next map.
//  2. If the map has changed, it commits that through Raft, which syncs the disks of a majority.
//  3. It has a majority of the voters confirm its term, which touches no disk (confirm.go).
//  4. It grants the leases. Each runs from when its report was sent, so it began before any later leader's election.
//  5. It makes at most one change to Raft's voters.
//
// A slow disk must not end leases. So while a write to Raft is pending, the leader repeats 3 and 4 for the nodes that
// both the old and the new map allow a lease. Such a lease is right whether or not the write commits. The coordinator
// is told of the lease at once, so that it does not mark the node down too early. It gets the report in the next step.
//
// The leader also guards against a diverged history. A majority of the voters can lack a part of the cluster's history,
// if one was away and another's data folder was rolled back. Nobody can know until a node turns up with a map from that
// part. Its keys may be newer than those being served, and taking it in would overwrite them. So the leader ignores
// that node's reports, and grants no lease to anybody while they keep coming. An operator chooses between the two
// histories by stopping the nodes of one.

// divergedLeases is for how many leases the leader grants none after a report from a diverged history.
const divergedLeases = 2

var errDeposed = errors.New("this node no longer leads")

// leaderState is this node as the leader, during one Raft term.
type leaderState struct {
	self  *localNode
	voter *voter
	group *consensus.Group
	term  uint64

	// Other goroutines reach the leader only through these (requests.go). The first two have no buffer, and the leader
	// answers all that it takes from them. ended is closed when it stops.
	leaseRequests chan *leaseRequest
	proposals     chan *proposal
	ended         <-chan struct{}

	// toAnnounce has the latest committed map until announce takes it.
	toAnnounce chan *clustermap.Map
	// goroutines has announce, its hellos and the Confirm calls, which all end with the term.
	goroutines sync.WaitGroup

	// The remaining fields are for the leader's goroutine alone.
	coordinator *coordinator.Coordinator
	// current is the latest committed map.
	current *clustermap.Map
	// deferred has each member's latest report among those that came while a write was pending.
	deferred map[clustermap.NodeID]*peer.Report
	// unanswered has a token for each Confirm call that a voter has not answered yet.
	unanswered map[clustermap.NodeID]chan struct{}
	// divergence says why no lease is granted until divergedUntil.
	divergence    error
	divergedUntil time.Duration
}

// lead runs the leader's steps until the term ends or a commit fails.
func (v *voter) lead(ctx context.Context, g *consensus.Group, term uint64) {
	ctx, cancel := context.WithCancel(ctx)
	l := &leaderState{
		self: v.self, voter: v, group: g, term: term, toAnnounce: make(chan *clustermap.Map, 1),
		leaseRequests: make(chan *leaseRequest), proposals: make(chan *proposal), ended: ctx.Done(),
		deferred: map[clustermap.NodeID]*peer.Report{}, unanswered: map[clustermap.NodeID]chan struct{}{},
	}
	defer l.goroutines.Wait()
	defer cancel()
	if ready := l.begin(ctx); !ready {
		return
	}
	// Requests are let in before the announcement, since a node that hears it asks for its lease at once.
	v.leading.Store(l)
	defer v.leading.CompareAndSwap(l, nil)
	l.goroutines.Go(func() { l.announce(ctx) })
	l.toAnnounce <- l.current
	for l.leads(ctx) {
		if err := l.step(ctx); err != nil {
			return
		}
	}
}

// begin finds the map that the term starts from, and what a majority knows of the nodes' data folders.
func (l *leaderState) begin(ctx context.Context) (ready bool) {
	// A hung disk blocks a commit without limit, so it runs in a goroutine that can be left behind.
	committed := make(chan *clustermap.Map, 1)
	go func() {
		current, err := l.group.Commit(l.term, nil)
		if err == nil && current == nil && l.group.First != nil {
			current, _ = l.group.Commit(l.term, l.group.First.Encode(0))
		}
		committed <- current
	}()
	select {
	case l.current = <-committed:
	case <-ctx.Done():
	}
	if l.current == nil {
		return false
	}
	// Earlier leaders told their counts to a majority, so this asks a majority and keeps the highest of each.
	answers := l.askVoters(ctx, nil, true)
	for _, answer := range answers {
		l.voter.progress.merge(answer.GetProgress(), l.self.Replicator.Map())
	}
	l.coordinator = coordinator.New(clock.Now(), l.voter.progress.counts())
	return answers != nil
}

// leads reports whether the term goes on, as far as this node knows. Only confirm proves it.
func (l *leaderState) leads(ctx context.Context) bool {
	return ctx.Err() == nil && l.group.Term() == l.term && l.group.Era == l.self.era.Load()
}

// step is one step, as described above. After an error the coordinator is of no further use.
func (l *leaderState) step(ctx context.Context) (err error) {
	requests, proposals := l.gather(ctx)
	reports := slices.Collect(maps.Values(l.deferred))
	clear(l.deferred)
	for _, r := range requests {
		reports = append(reports, r.report)
	}
	d := l.current.Draft()
	for _, p := range proposals {
		p.err = p.apply(l.coordinator, d)
	}
	coordinator.MarkVoters(d, l.group.Voters())
	l.coordinator.Step(d, clock.Now(), reports)

	if d.Changed() {
		requests, err = l.commit(ctx, d, requests)
	}
	confirmed := err == nil && len(requests)+len(proposals) > 0 && l.confirm(ctx, requests)
	l.answer(requests, confirmed)
	for _, p := range proposals {
		// A proposal that changed nothing was checked against this leader's map, which counts only if it still leads.
		if confirmed || d.Changed() && err == nil {
			p.committed = l.current
		}
		close(p.done)
	}
	if err != nil {
		return err
	}
	return l.changeVoters(ctx, reports)
}

// gather returns all requests that are waiting. It waits only a moment for the first, since the coordinator needs
// regular steps to notice silent nodes.
func (l *leaderState) gather(ctx context.Context) (requests []*leaseRequest, proposals []*proposal) {
	wait := l.self.retryWait(20)
	if len(l.current.Members) == 1 {
		wait = l.current.Lease // there is nobody to fail over to
	}
	select {
	case r := <-l.leaseRequests:
		requests = append(requests, r)
	case p := <-l.proposals:
		proposals = append(proposals, p)
	case <-time.After(wait):
	case <-ctx.Done():
	}
	requests = l.refuseDiverged(ctx, takeWaiting(l.leaseRequests, requests))
	return requests, takeWaiting(l.proposals, proposals)
}

// refuseDiverged answers the nodes whose maps are from a diverged history, and returns the other requests.
func (l *leaderState) refuseDiverged(ctx context.Context, requests []*leaseRequest) (others []*leaseRequest) {
	var diverged []*leaseRequest
	for _, r := range requests {
		if l.current.DivergesFrom(r.report.GetKnownVersion(), clustermap.NodeID(r.report.GetKnownLeader())) {
			diverged = append(diverged, r)
		} else {
			others = append(others, r)
		}
	}
	// Unless this node still leads, those maps may just be from a later leader.
	confirmed := len(diverged) > 0 && l.confirm(ctx, nil)
	if confirmed {
		l.divergedUntil = clock.Now() + divergedLeases*l.current.Lease
		// The message takes no side, since the node with the later history can also be the one that won the election.
		l.divergence = fmt.Errorf("no key is served, since the nodes at %.300q and %q have different histories of the cluster, "+
			"as after data folders were rolled back; see \"Restarts\" in docs/storage.md before you choose one",
			diverged[0].report.GetFrom().GetAddress(), l.self.Address)
	}
	l.answer(diverged, false)
	return others
}

// commit makes a draft the current map. It returns those of the requests that it has not answered meanwhile.
func (l *leaderState) commit(ctx context.Context, d *clustermap.Draft, requests []*leaseRequest) ([]*leaseRequest, error) {
	d.RecordLeader(l.self.ID)
	change := d.Encode(l.current.Version)
	var next *clustermap.Map
	requests, err := l.writeWhileGranting(ctx, d.Map, requests, func() (err error) {
		next, err = l.group.Commit(l.term, change)
		return err
	})
	if err != nil {
		return requests, err
	}
	logChanges(l.self.Logger, l.current, next)
	l.current = next
	// Only the latest map is worth announcing. Dropping the one before it also keeps the send from blocking.
	select {
	case <-l.toAnnounce:
	default:
	}
	l.toAnnounce <- next
	return requests, nil
}

// writeWhileGranting runs a write to Raft that leads to the map next. If the write takes long, it grants leases
// meanwhile, both to the waiting requests and to new ones. It returns the waiting ones that it has not answered. If the
// term ends, it returns errDeposed and leaves the write running.
func (l *leaderState) writeWhileGranting(ctx context.Context, next *clustermap.Map, waiting []*leaseRequest, write func() error,
) ([]*leaseRequest, error) {
	written := make(chan error, 1)
	go func() { written <- write() }()
	ticks := time.Tick(l.current.Lease / 20)
	// Until the first tick no new request is taken, since it is better answered with the new map.
	var arrivals chan *leaseRequest
	for l.leads(ctx) {
		select {
		case err := <-written:
			return waiting, err
		case <-ticks:
			arrivals = l.leaseRequests
			waiting = l.grantUnderBoth(ctx, next, waiting)
		case r := <-arrivals:
			arrived := l.refuseDiverged(ctx, takeWaiting(arrivals, []*leaseRequest{r}))
			// Only members' reports are kept, which bounds the table. A new node gets no lease now, and asks again.
			for _, r := range arrived {
				if l.current.Member(r.node) != nil {
					l.deferred[r.node] = r.report
				}
			}
			ungranted := l.grantUnderBoth(ctx, next, arrived)
			l.answer(ungranted, false)
		case <-ctx.Done():
		}
	}
	return waiting, errDeposed
}

// grantUnderBoth answers the requests that both the current map and the next would grant, and returns the others.
func (l *leaderState) grantUnderBoth(ctx context.Context, next *clustermap.Map, requests []*leaseRequest) (others []*leaseRequest) {
	var safe []*leaseRequest
	for _, r := range requests {
		if l.coordinator.Grants(l.current, r.report) && l.coordinator.Grants(next, r.report) {
			l.coordinator.NoteRenewal(r.node, clock.Now())
			safe = append(safe, r)
		} else {
			others = append(others, r)
		}
	}
	if len(safe) > 0 {
		confirmed := l.confirm(ctx, safe)
		l.answer(safe, confirmed)
	}
	return others
}

// answer ends requests. They get the current map and their leases only if the term has been confirmed for them.
func (l *leaderState) answer(requests []*leaseRequest, confirmed bool) {
	for _, r := range requests {
		if clock.Now() < l.divergedUntil {
			r.refusal = l.divergence
		} else if confirmed {
			r.committed = l.current
			r.grant = &peer.Grant{
				Granted: l.coordinator.Grants(l.current, r.report), ReplicasFit: l.coordinator.ReplicasFit(),
				RemoteUsage: l.coordinator.RemoteQuotaUsage(l.current, r.node),
			}
		}
		close(r.done)
	}
}

// changeVoters adds or removes at most one voter. A change that fails comes up again in a later step, so only the end
// of the term is an error. That error must stop the leader, although leads can become true again after a server was cut
// off for a while, because the write may still be running.
func (l *leaderState) changeVoters(ctx context.Context, reports []*peer.Report) error {
	g, current, voters := l.group, l.current, l.group.Voters()
	add, remove := l.coordinator.NextVoters(current, voters)
	if add == 0 && remove == 0 {
		remove = l.coordinator.RemovedVoter(current, voters, reports)
	}
	if add == 0 && remove == 0 {
		return nil
	}
	_, err := l.writeWhileGranting(ctx, current, nil, func() error {
		if add != 0 {
			return g.AddVoter(current.Voter(add))
		}
		transferred := remove == g.ID && transferLeadership(g, current)
		if transferred {
			return nil // the next leader removes this voter
		}
		return g.RemoveVoter(remove)
	})
	if errors.Is(err, errDeposed) {
		return err
	}
	return nil
}

// transferLeadership tries to make a voter that is staying the leader, and reports whether that has worked.
func transferLeadership(g *consensus.Group, current *clustermap.Map) bool {
	for _, id := range g.Voters() {
		if member := current.Voter(id); id != g.ID && member != nil && member.Staying() {
			return g.TransferLeadership(member) == nil
		}
	}
	return false
}
