package membership

import (
	"context"
	"errors"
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

// The leader works in rounds:
//
//  1. It takes the reports and orders that have arrived, and has the coordinator draft the next map.
//  2. If the map has changed, it commits that through Raft, which syncs the disks of a majority.
//  3. It has a majority of the voters confirm its term, which touches no disk.
//  4. It grants the leases. Each runs from when its report was sent, so it began before any later leader's election.
//
// A slow disk must not end leases. So while step 2 is pending, the leader repeats steps 3 and 4 for the nodes that
// both the old and the new map allow a lease. The coordinator is told of each such lease at once, so that it
// waits that out before the node counts as down, and it hears the report in the next round.

// leader is this node during one term. It is for one goroutine.
type leader struct {
	member      *Member
	group       *consensus.Group
	term        uint64
	office      *office
	coordinator *coordinator.Coordinator
	confirmer   *confirmer
	// current is the latest committed map, and news takes each to be announced.
	current *clustermap.Map
	news    chan *clustermap.Map
	// unheard has each node's latest report among those that came while a write was pending.
	unheard map[clustermap.NodeID]*peer.Report
	// divergence is why no lease is granted until divergedUntil: see diverged.go.
	divergence    error
	divergedUntil time.Duration
}

var errDeposed = errors.New("this node no longer leads")

// stand leads whenever Raft elects this node.
func (m *Member) stand(ctx context.Context, g *consensus.Group) {
	for ctx.Err() == nil {
		select {
		case <-g.Elected():
		case <-time.After(m.RetryWait(2)):
		case <-ctx.Done():
		}
		if term := g.Term(); term != 0 {
			m.lead(ctx, g, term)
		}
	}
}

// lead runs rounds until the term ends or a commit fails.
func (m *Member) lead(ctx context.Context, g *consensus.Group, term uint64) {
	ctx, resign := context.WithCancel(ctx)
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer resign()
	l := &leader{
		member: m, group: g, term: term, confirmer: newConfirmer(m, g, term, &helpers),
		office: &office{renewals: make(chan *renewal), orders: make(chan *order), over: ctx.Done()},
		news:   make(chan *clustermap.Map, 1), unheard: map[clustermap.NodeID]*peer.Report{},
	}
	if !l.begin(ctx) {
		return
	}
	// The office opens first, since a node that hears the news asks for its lease at once.
	m.office.Store(l.office)
	defer m.office.CompareAndSwap(l.office, nil)
	helpers.Go(func() { m.announce(ctx, l.news) })
	l.news <- l.current
	for l.leads(ctx) {
		if err := l.round(ctx); err != nil {
			return
		}
	}
}

// begin finds the map that the term starts from, and what the voters know of the nodes' data folders.
func (l *leader) begin(ctx context.Context) (ready bool) {
	g := l.group
	found := make(chan *clustermap.Map, 1)
	go func() {
		current, err := g.Commit(l.term, nil)
		if err == nil && current == nil && g.First != nil {
			current, _ = g.Commit(l.term, g.First.EncodeStored(0))
		}
		found <- current
	}()
	select {
	case l.current = <-found:
	case <-ctx.Done():
	}
	if l.current == nil {
		return false
	}
	saved, confirmed := l.confirmer.recall(ctx)
	l.coordinator = coordinator.New(clock.Now(), saved)
	return confirmed
}

func (l *leader) leads(ctx context.Context) bool {
	return ctx.Err() == nil && l.group.Term() == l.term && l.group.Era == l.member.eras.latest.Load()
}

func (l *leader) round(ctx context.Context) error {
	renewals, orders := l.gather(ctx)
	reports := slices.Collect(maps.Values(l.unheard))
	clear(l.unheard)
	for _, r := range renewals {
		reports = append(reports, r.report)
	}
	d := l.current.Draft()
	for _, o := range orders {
		o.err = o.change(l.coordinator, d)
	}
	coordinator.MarkVoters(d, l.group.Voters())
	l.coordinator.Step(d, clock.Now(), reports)

	var err error
	if d.Changed() {
		renewals, err = l.commit(ctx, d, renewals)
	}
	confirmed := err == nil && len(renewals)+len(orders) > 0 && l.confirm(ctx, renewals)
	l.answer(renewals, confirmed)
	for _, o := range orders {
		if confirmed || d.Changed() && err == nil {
			o.committed = l.current
		}
		close(o.done)
	}
	if err != nil {
		return err
	}
	return l.changeVoters(ctx, reports)
}

// gather waits a moment for requests, and returns all that are there.
func (l *leader) gather(ctx context.Context) (renewals []*renewal, orders []*order) {
	tick := l.member.RetryWait(20)
	if len(l.current.Members) == 1 {
		tick = l.current.Lease // there is nobody to fail over to
	}
	select {
	case r := <-l.office.renewals:
		renewals = append(renewals, r)
	case o := <-l.office.orders:
		orders = append(orders, o)
	case <-time.After(tick):
	case <-ctx.Done():
	}
	return l.refuseDiverged(ctx, takeWaiting(l.office.renewals, renewals)), takeWaiting(l.office.orders, orders)
}

// commit makes a draft the current map. It returns those of the round's renewals that it has not answered meanwhile.
func (l *leader) commit(ctx context.Context, d *clustermap.Draft, renewals []*renewal) ([]*renewal, error) {
	d.RecordLeader(l.member.id)
	change := d.EncodeStored(l.current.Version)
	var next *clustermap.Map
	renewals, err := l.renewDuring(ctx, d.Map, renewals, func() (err error) {
		next, err = l.group.Commit(l.term, change)
		return err
	})
	if err != nil {
		return renewals, err
	}
	l.member.logChanges(l.current, next)
	l.current = next
	select {
	case <-l.news:
	default:
	}
	l.news <- next
	return renewals, nil
}

// renewDuring runs a write to Raft, which leads to the map next. If that takes long, it renews leases meanwhile, first
// those that are waiting. It returns the waiting ones that need next. If the term ends, it leaves the write running.
func (l *leader) renewDuring(ctx context.Context, next *clustermap.Map, waiting []*renewal, write func() error) ([]*renewal, error) {
	written := make(chan error, 1)
	go func() { written <- write() }()
	ticks := time.NewTicker(l.current.Lease / 20)
	defer ticks.Stop()
	// Until the first tick no report is taken, since it is better answered with the new map.
	var arrivals chan *renewal
	for l.leads(ctx) {
		select {
		case err := <-written:
			return waiting, err
		case <-ticks.C:
			arrivals = l.office.renewals
			waiting = l.renewUnder(ctx, next, waiting)
		case r := <-arrivals:
			arrived := l.refuseDiverged(ctx, takeWaiting(arrivals, []*renewal{r}))
			for _, r := range arrived {
				if l.current.Member(r.node()) != nil {
					l.unheard[r.node()] = r.report
				}
			}
			l.answer(l.renewUnder(ctx, next, arrived), false)
		case <-ctx.Done():
		}
	}
	return waiting, errDeposed
}

// renewUnder answers the renewals that both the current map and the next would grant, and returns the others.
func (l *leader) renewUnder(ctx context.Context, next *clustermap.Map, renewals []*renewal) (others []*renewal) {
	var safe []*renewal
	for _, r := range renewals {
		if l.coordinator.Grants(l.current, r.report) && l.coordinator.Grants(next, r.report) {
			l.coordinator.NoteRenewal(r.node(), clock.Now())
			safe = append(safe, r)
		} else {
			others = append(others, r)
		}
	}
	if len(safe) > 0 {
		l.answer(safe, l.confirm(ctx, safe))
	}
	return others
}

// confirm reports whether this node still led at some moment after the renewals had arrived.
func (l *leader) confirm(ctx context.Context, renewals []*renewal) bool {
	var progress []*peer.FolderProgress
	for _, r := range renewals {
		if saved := r.report.GetSavedChanges(); saved > 0 && l.coordinator.Grants(l.current, r.report) {
			progress = append(progress, &peer.FolderProgress{Incarnation: uint64(r.node()), SavedChanges: saved})
		}
	}
	return l.confirmer.confirm(ctx, progress) && l.leads(ctx)
}

// answer ends renewals, with the current map if the term has been confirmed for them, and otherwise with nothing.
func (l *leader) answer(renewals []*renewal, confirmed bool) {
	for _, r := range renewals {
		if clock.Now() < l.divergedUntil {
			r.refusal = l.divergence
		} else if confirmed {
			r.committed = l.current
			r.replicasFit = l.coordinator.ReplicasFit()
			r.granted = l.coordinator.Grants(l.current, r.report)
			r.elsewhere = l.coordinator.RemoteQuotaUsage(l.current, r.node())
		}
		close(r.done)
	}
}

// changeVoters makes at most one change. One that fails comes up again, so only the end of the term is an error.
func (l *leader) changeVoters(ctx context.Context, reports []*peer.Report) error {
	g, current, voters := l.group, l.current, l.group.Voters()
	add, remove := l.coordinator.NextVoters(current, voters)
	if add == 0 && remove == 0 {
		remove = l.coordinator.RemovedVoter(current, voters, reports)
	}
	if add == 0 && remove == 0 {
		return nil
	}
	_, err := l.renewDuring(ctx, current, nil, func() error {
		if add != 0 {
			return g.AddVoter(current.Voter(add))
		}
		if remove == g.ID && handOver(g, current) {
			return nil // the next leader removes this one
		}
		return g.RemoveVoter(remove)
	})
	if errors.Is(err, errDeposed) {
		return err
	}
	return nil
}

// handOver reports whether it has passed the lead to a voter that stays.
func handOver(g *consensus.Group, current *clustermap.Map) bool {
	for _, id := range g.Voters() {
		heir := current.Voter(id)
		if id != g.ID && heir != nil && heir.Eligible() && !heir.Leaving {
			return g.TransferLeadership(heir) == nil
		}
	}
	return false
}
