package cluster

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/cluster/consensus"
	"github.com/remotedram/remotedram/internal/cluster/coordinator"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/proto/peer"
)

// office is the way to this node's coordinator, for one term.
type office struct {
	petitions chan *petition
	over      <-chan struct{}
}

// petition is a report or an order, and its result.
type petition struct {
	report *peer.Report
	order  func(*coordinator.Coordinator, *partition.Draft) error

	// done is closed once the rest is set. result is nil if the term ended first.
	done   chan struct{}
	result *partition.Map
	err    error
	// elsewhere is for a report's grant.
	elsewhere []*peer.Use
}

// petition returns the map that was committed after p was heard, or nil if this node does not lead.
func (m *Member) petition(ctx context.Context, p *petition) (*partition.Map, error) {
	o := m.office.Load()
	if o == nil {
		return nil, nil
	}
	p.done = make(chan struct{})
	select {
	case o.petitions <- p:
	case <-o.over:
		return nil, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	select {
	case <-p.done:
		return p.result, p.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// stand leads whenever Raft elects this node. first is the map to start an empty log with.
func (m *Member) stand(ctx context.Context, g *consensus.Group, first *partition.Map) {
	for ctx.Err() == nil {
		select {
		case <-g.Elected():
		case <-time.After(g.Lease / 2):
		case <-ctx.Done():
		}
		term := g.Term()
		if term == 0 {
			continue
		}
		current, err := g.Commit(term, nil)
		if err == nil && current == nil && first != nil {
			current, err = g.Commit(term, first.Encode(0))
		}
		if err == nil && current != nil {
			m.lead(ctx, g, term, current)
		}
	}
}

// maxRound bounds the petitions that share one commit.
const maxRound = 1024

// lead runs the coordinator until a commit fails.
func (m *Member) lead(ctx context.Context, g *consensus.Group, term uint64, current *partition.Map) {
	ctx, resign := context.WithCancel(ctx)
	o, news := &office{make(chan *petition), ctx.Done()}, make(chan *partition.Map, 1)
	var announcing sync.WaitGroup
	announcing.Go(func() { m.announce(ctx, news) })
	m.office.Store(o)
	defer func() {
		m.office.CompareAndSwap(o, nil)
		resign()
		announcing.Wait()
	}()
	news <- current

	for c := coordinator.New(m.world.Now(), nil); g.Term() == term && ctx.Err() == nil; {
		petitions := o.gather(current)
		var reports []*peer.Report
		d := current.Draft()
		for _, p := range petitions {
			if p.report != nil {
				reports = append(reports, p.report)
			} else {
				p.err = p.order(c, d)
			}
		}
		coordinator.MarkVoters(d, g.Voters())
		c.Step(d, m.world.Now(), reports)
		next, err := commit(g, term, current, d, len(petitions) > 0)
		for _, p := range petitions {
			if p.result = next; next != nil && p.report != nil {
				p.elsewhere = c.Elsewhere(next, partition.NodeID(p.report.GetFrom().GetIncarnation()))
			}
			close(p.done)
		}
		if err != nil {
			return
		}
		if next != current {
			m.logChanges(current, next)
			select {
			case <-news:
			default:
			}
			news <- next
		}
		current = next
		m.changeVoters(g, c, current)
	}
}

// gather waits a moment for petitions, and returns all that are there.
func (o *office) gather(current *partition.Map) (petitions []*petition) {
	tick := current.Lease / 20
	if len(current.Members) == 1 {
		tick = current.Lease // there is nobody to fail over to
	}
	select {
	case p := <-o.petitions:
		petitions = append(petitions, p)
	case <-time.After(tick):
	case <-o.over:
	}
	for len(petitions) < maxRound {
		select {
		case p := <-o.petitions:
			petitions = append(petitions, p)
		default:
			return petitions
		}
	}
	return petitions
}

// commit logs even an unchanged map if somebody waits: a lease needs proof that this node still leads.
func commit(g *consensus.Group, term uint64, current *partition.Map, d *partition.Draft, awaited bool) (*partition.Map, error) {
	switch {
	case d.Changed():
		return g.Commit(term, d.Encode(current.Version))
	case awaited:
		return g.Commit(term, nil)
	default:
		return current, nil
	}
}

// changeVoters makes one change. If it fails, so does the next commit, or the change comes up again.
func (m *Member) changeVoters(g *consensus.Group, c *coordinator.Coordinator, current *partition.Map) {
	voters := g.Voters()
	switch add, remove := c.NextVoters(current, voters); {
	case add != 0:
		_ = g.Add(current.Member(add))
	case remove == m.id:
		heir := slices.IndexFunc(current.Members, func(other partition.Member) bool { return other.Eligible() && slices.Contains(voters, other.ID) })
		if heir < 0 || g.HandOver(&current.Members[heir]) != nil {
			_ = g.Remove(remove)
		}
	case remove != 0:
		_ = g.Remove(remove)
	}
}

// announce tells the members of each new map, so that none waits for its next renewal.
func (m *Member) announce(ctx context.Context, news <-chan *partition.Map) {
	var calls sync.WaitGroup
	defer calls.Wait()
	// A member that is slow to answer gets no second call meanwhile.
	var busy sync.Map
	for {
		select {
		case <-ctx.Done():
			return
		case current := <-news:
			m.hear(m.config.Address, current.Version)
			hello := &peer.HelloRequest{From: m.identity(), Leads: current.Version}
			for _, member := range current.Members {
				if member.Down || member.ID == m.id {
					continue
				} else if _, isBusy := busy.LoadOrStore(member.ID, true); isBusy {
					continue
				}
				calls.Go(func() {
					defer busy.Delete(member.ID)
					ctx, cancel := context.WithTimeout(ctx, current.Lease/2)
					defer cancel()
					_, _ = call(ctx, &m.calls, member.Address, peer.PeerClient.Hello, hello)
				})
			}
		}
	}
}

func (m *Member) logChanges(before, after *partition.Map) {
	log := m.config.Logger
	for _, member := range after.Members {
		switch was := before.Member(member.ID); {
		case was == nil:
			log.Info("a node joined", "node", member.Address, "incarnation", member.ID)
		case member.Down && !was.Down:
			log.Warn("a node is down: its lease ended", "node", member.Address, "incarnation", member.ID)
		case was.Down && !member.Down:
			log.Info("a node is back", "node", member.Address, "incarnation", member.ID)
		}
	}
	for _, member := range before.Members {
		if after.Member(member.ID) == nil {
			log.Info("a node was removed", "node", member.Address, "incarnation", member.ID)
		}
	}
}
