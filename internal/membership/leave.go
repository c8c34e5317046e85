package membership

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// Leave asks the leader to move the node's partitions to the other nodes, and returns once the cluster no longer needs
// the node. The node goes on serving meanwhile. Leave returns early, and says so in the log, if no node can take the
// partitions over, or if they can safely stay in the data folder.
func (m *Member) Leave(ctx context.Context) error {
	current, log := m.self.Replicator.Map(), m.self.Logger
	if current == nil || len(current.Members) == 1 {
		return nil
	}
	m.renewer.leaving.Store(true)
	m.RenewLeaseSoon()
	var logged time.Time
	var warned bool
	for {
		if time.Since(logged) > 10*time.Second && !warned {
			logged = time.Now()
			log.Info("handing partitions over; if this does not end, see `rdram status`", "keys", m.self.Store.Stats().Keys)
		}
		select {
		case <-m.self.removed:
			m.stepDown(ctx, current)
			return nil
		case <-ctx.Done():
			return fmt.Errorf("hand partitions over: %w", ctx.Err())
		case <-m.self.ctx.Done():
			return nil
		case <-time.After(m.RetryWait(50)):
		}
		current = m.self.Replicator.Map()
		own := current.Member(m.self.ID)
		noRoom := own != nil && own.DrainBlocked
		switch {
		case len(current.MembersWhere((*clustermap.Member).Staying)) == 0:
			log.Warn("stopping without a handover: no other node is staying")
			return nil
		case m.self.Replicator.LeaseLeft() < -current.Lease:
			log.Warn("stopping without a handover: there is no quorum")
			return nil
		case coordinator.KeepsVote(current, m.self.ID):
			log.Info("stopping as a voter, since no node can take its vote; if it will not come back, run `rdram remove` on it")
			m.stepDown(ctx, current)
			return nil
		case noRoom && own.Durable && othersServeAll(current, m.self.ID):
			log.Warn("stopping without a handover: the other nodes have no room for this one's keys, which stay in its data folder")
			m.stepDown(ctx, current)
			return nil
		case noRoom && !warned:
			warned = true
			log.Warn("this node goes on serving, since its keys cannot fit on the others; "+
				"add a node or delete keys, or kill it to give up its copies", "keys", m.self.Store.Stats().Keys)
		}
	}
}

// stepDown is the last act of a node that leaves. If the node leads, it transfers the leadership, which spares the others
// an election. It then waits until the clients have renewed their sessions, and so have seen the latest map. Until
// then they get refusals, which are safe to repeat.
func (m *Member) stepDown(ctx context.Context, current *clustermap.Map) {
	if g := m.eras.group.Load(); g.Term() != 0 {
		go transferLeadership(g, current) // it ends with the group, and must not be waited for if the disk hangs
	}
	retry.SleepUnless(ctx, current.Lease/2, m.self.ctx.Done())
}

// othersServeAll reports whether each partition of a node has another replica that is up and stays.
func othersServeAll(current *clustermap.Map, id clustermap.NodeID) bool {
	stays := func(other clustermap.NodeID) bool {
		return other != id && current.Up(other) && !current.Member(other).Leaving
	}
	unserved := func(p clustermap.Partition) bool { return p.Has(id) && !slices.ContainsFunc(p.Replicas, stays) }
	return !slices.ContainsFunc(current.Partitions, unserved)
}
