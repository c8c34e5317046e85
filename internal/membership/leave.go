package membership

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Leave hands the node's partitions to the others, and returns once the cluster no longer needs it. It returns
// early, and says so in the log, if nobody is there to take them, or if they can safely stay in its data folder.
func (m *Member) Leave(ctx context.Context) error {
	current, log := m.replicator.Map(), m.config.Logger
	if current == nil || len(current.Members) == 1 {
		return nil
	}
	m.leaving.Store(true)
	m.RenewLeaseSoon()
	var logged time.Time
	var warned bool
	for {
		if time.Since(logged) > 10*time.Second && !warned {
			logged = time.Now()
			log.Info("handing partitions over; if this does not end, see `rdram status`", "keys", m.config.Store.Keys())
		}
		select {
		case <-m.removed:
			m.stepAside(ctx, current)
			return nil
		case <-ctx.Done():
			return fmt.Errorf("hand partitions over: %w", ctx.Err())
		case <-m.alive.Done():
			return nil
		case <-time.After(m.RetryWait(50)):
		}
		current = m.replicator.Map()
		self := current.Member(m.id)
		cramped := self != nil && self.DrainBlocked
		switch {
		case current.CountStaying() == 0:
			log.Warn("stopping without a handover: no other node is staying")
			return nil
		case m.replicator.LeaseLeft() < -current.Lease:
			log.Warn("stopping without a handover: there is no quorum")
			return nil
		case coordinator.KeepsVote(current, m.id):
			log.Info("stopping as a voter, since no node can take its vote; if it will not come back, run `rdram remove` on it")
			m.stepAside(ctx, current)
			return nil
		case cramped && self.Durable && othersServeAll(current, m.id):
			log.Warn("stopping without a handover: the other nodes have no room for this one's keys, which stay in its data folder")
			m.stepAside(ctx, current)
			return nil
		case cramped && !warned:
			warned = true
			log.Warn("this node goes on serving, since its keys cannot fit on the others; add a node or delete keys, or kill it to give up its copies",
				"keys", m.config.Store.Keys())
		}
	}
}

// stepAside spares the others an election, and gives clients the time to see the latest map at their
// next renewal. Until then they get refusals, which are safe to repeat.
func (m *Member) stepAside(ctx context.Context, current *clustermap.Map) {
	if g := m.group.Load(); g.Term() != 0 {
		go handOver(g, current) // it ends with the group, and must not be waited for if the disk hangs
	}
	select {
	case <-time.After(current.Lease / 2):
	case <-ctx.Done():
	case <-m.alive.Done():
	}
}

// othersServeAll reports whether each partition of a node has another replica that is up and stays.
func othersServeAll(current *clustermap.Map, id clustermap.NodeID) bool {
	stays := func(other clustermap.NodeID) bool {
		return other != id && current.Up(other) && !current.Member(other).Leaving
	}
	for _, p := range current.Partitions {
		if p.Has(id) && !slices.ContainsFunc(p.Replicas, stays) {
			return false
		}
	}
	return true
}
