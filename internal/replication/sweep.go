package replication

import (
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// spareLeases is how long a node that has room keeps a copy that is of no more use. Placement
// may yet give the partition back to a node that has just returned.
const spareLeases = 2

// DropStaleCopies drops the copies that are of no more use, and removes their keys. It reports
// whether any are left to do; then call it again soon. It is for one goroutine.
func (n *Replicator) DropStaleCopies(ctx context.Context) (unfinished bool) {
	m := n.Map()
	if m == nil {
		return false
	}
	used, free := n.store.SpaceUsage()
	crowded := free < used/7
	var found bool
	unwanted := make([]bool, len(m.Partitions))
	for number := range m.Partitions {
		unfinished = n.review(m, number, crowded) || unfinished
		if !n.shares[number].state().Holding {
			count, _ := n.store.Counts().Partition(number)
			unwanted[number] = count.Keys > 0
			found = found || unwanted[number]
		}
	}
	// Until the disk knows that a copy is dropped, a crash would leave a part of it that passes for the whole.
	if found && n.store.Flush(ctx) == nil {
		// What the disk does not yield now is tried again.
		_ = n.store.Walk(ctx, func(key string) bool { return unwanted[m.PartitionOf(key)] }, func(page []kvstore.Entry) bool {
			return !slices.ContainsFunc(page, func(e kvstore.Entry) bool { return n.discard(ctx, m.PartitionOf(e.Key), e.Key) != nil })
		})
	}
	return unfinished || found
}

// review drops a copy if its time has come, and reports whether that time is near.
func (n *Replicator) review(m *clustermap.Map, number int, crowded bool) (soon bool) {
	s := &n.shares[number]
	state := s.state()
	if state.Born == m.Partitions[number].CreatedVersion && !n.isSpare(m, number, state, crowded) {
		s.spareSince = 0
		return false
	}
	if !s.lock.TryLock() {
		return true
	}
	defer s.lock.Unlock()
	n.align(number)
	if !n.isSpare(n.Map(), number, s.copy, crowded) {
		return false
	}
	if s.spareSince == 0 {
		s.spareSince = n.env.Now()
	}
	if !crowded && n.env.Now()-s.spareSince < spareLeases*m.Lease {
		return true
	}
	s.spareSince = 0
	n.setCopy(number, copyState{Born: s.copy.Born})
	return false
}

// isSpare reports whether the node has a copy that nobody can need.
func (n *Replicator) isSpare(m *clustermap.Map, number int, state copyState, crowded bool) bool {
	p := &m.Partitions[number]
	switch {
	case !state.Holding || p.Involves(n.id) || n.mayInherit(m, p):
		return false
	case n.LeaseLeft() <= 0:
		return false // the map may be out of date
	case n.leaving.Load() && n.past.Folder != 0:
		return false // a node that stops leaves its keys in its folder
	case m.FullyReplicated(p):
		return true
	default:
		// A copy that has never been whole is worth less than its room, as long as a replica is left.
		return crowded && !state.WasWhole && m.Live(p) > 0 && p.Loss == clustermap.NoLoss
	}
}

func (n *Replicator) discard(ctx context.Context, number int, key string) error {
	s := &n.shares[number]
	if !s.lock.TryLock() {
		return nil
	}
	defer s.lock.Unlock()
	if s.copy.Holding {
		return nil
	}
	return n.applyLocally(store.NewWait(ctx), &store.Change{Mutation: request.Mutation{Key: key}})
}

// applyLocally makes a change that no other node takes part in. It needs the share's lock.
func (n *Replicator) applyLocally(w store.Wait, c *store.Change) (err error) {
	if c.Old, err = n.store.Stat(w, c.Key); err != nil {
		return err
	}
	if err := n.store.Admit(w, c, false); err != nil {
		return err
	}
	n.noteExpiry(&c.Info)
	n.store.Apply(c)
	return nil
}
