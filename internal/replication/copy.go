package replication

import (
	"cmp"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// position names a round of one partition. Later rounds have higher positions.
type position struct{ Epoch, Sequence uint64 }

func (p position) before(other position) bool {
	return cmp.Or(cmp.Compare(p.Epoch, other.Epoch), cmp.Compare(p.Sequence, other.Sequence)) < 0
}

func (p position) message() *peer.Position {
	return &peer.Position{Epoch: p.Epoch, Sequence: p.Sequence}
}

// copyState describes the store's keys of one partition. The data folder has its fields in this order.
type copyState struct {
	// Born is the partition's, when the copy began.
	Born uint64
	// Applied is the latest round that the copy has had a part in. If WasWhole, it has every write up to Whole.
	Applied, Whole position
	// Holding is whether the keys are wanted. Newborn means that they will be, once the store has no older ones.
	Holding, Newborn bool
	WasWhole         bool
	// CatchingUp is set while the copy takes new writes but may lack older ones.
	CatchingUp bool
	// Synced means that the node syncs each write before it acknowledges it, since the copy stands alone.
	Synced bool
}

// advance notes a round of writes or repairs.
func (c *copyState) advance(to position) {
	if c.Applied.before(to) {
		c.Applied = to
	}
	if !c.CatchingUp {
		c.Whole = c.Applied
	}
}

// complete ends a copy's catching up.
func (c *copyState) complete() { c.CatchingUp, c.WasWhole, c.Whole = false, true, c.Applied }

// state returns a share's copyState to a caller without its lock.
func (s *share) state() copyState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.copy
}

// advance needs the share's lock. The caller has the disk note it, with the round's changes.
func (s *share) advance(to position) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.copy.advance(to)
}

// setCopy changes a share's state, and notes it. It needs the share's lock.
func (n *Replicator) setCopy(number int, state copyState) {
	s := &n.shares[number]
	if state == s.copy {
		return
	}
	s.mu.Lock()
	s.copy = state
	s.mu.Unlock()
	if !state.Holding {
		s.unsettled = nil
		s.damaged.Store(false)
		n.forgetLost(number)
	}
	n.marked.Store(true)
	n.note(n.copyNotes(number, nil))
}

// standsAlone reports whether a partition has one replica, or will have one as soon as its move ends.
// Each of its copies must then be able to do without the others.
func standsAlone(m *clustermap.Map, number int) bool {
	return m.Replicas == 1 || len(m.Partitions[number].Replicas) == 1
}

// setSynced records whether a copy stands alone. If it no longer does, the disk must
// know that before the node acknowledges a write in the role that u is for. It needs the share's lock.
func (n *Replicator) setSynced(number int, alone bool, u *urgency) {
	state := n.shares[number].copy
	wasSynced := state.Synced
	state.Synced = alone && n.durability == store.Replicated
	n.setCopy(number, state)
	if wasSynced && !state.Synced {
		u.require()
	}
}

// align makes a share agree with the map, and returns its partition. It needs the share's lock.
func (n *Replicator) align(number int) *clustermap.Partition {
	m := n.Map()
	p := &m.Partitions[number]
	state := n.shares[number].copy
	if state.Born != p.CreatedVersion {
		state = copyState{Born: p.CreatedVersion, Newborn: true}
	}
	if !p.Has(n.id) && !n.wasReplica(m, p) {
		state.Newborn = false
	}
	if state.Newborn {
		// What was lost of the older keys does not concern the new ones.
		n.setCopy(number, state)
	}
	born := state.Newborn && p.Has(n.id) && n.isEmpty(number)
	if born {
		state = copyState{Born: p.CreatedVersion, Holding: true, WasWhole: true}
	}
	// An operator has accepted the copy as it is.
	accepted := state.CatchingUp && p.Has(n.id)
	if accepted {
		state.complete()
	}
	n.setCopy(number, state)
	if born || accepted {
		n.beforeWrites.require()
		n.beforeFollows.require()
	}
	return p
}

func (n *Replicator) isEmpty(number int) bool {
	count, counted := n.store.Counts().Partition(number)
	return counted && count.Keys == 0
}

// isEarlierRun reports whether a member has used this node's data folder. A folder that was
// rolled back does not remember them all, so the folder's identity counts too.
func (n *Replicator) isEarlierRun(m *clustermap.Map, id clustermap.NodeID) bool {
	if n.past.Folder == 0 || id == 0 || id == n.id {
		return false
	}
	member := m.Member(id)
	return member != nil && member.Folder == n.past.Folder || slices.ContainsFunc(n.past.Incarnations, func(run store.Incarnation) bool { return run.ID == id })
}

// wasReplica reports whether an earlier run is among a partition's replicas.
func (n *Replicator) wasReplica(m *clustermap.Map, p *clustermap.Partition) bool {
	return slices.ContainsFunc(p.Replicas, func(id clustermap.NodeID) bool { return n.isEarlierRun(m, id) })
}

// mayInherit reports whether the map may yet put the node in the place of an earlier run, so that its copy must
// stay as it is. That goes for a learner's too, since word that it was taught can come late.
func (n *Replicator) mayInherit(m *clustermap.Map, p *clustermap.Partition) bool {
	return n.wasReplica(m, p) || n.isEarlierRun(m, p.Learner)
}
