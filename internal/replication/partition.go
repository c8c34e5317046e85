package replication

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// partitionState is this node's state of one partition, whatever its role there. The fields that every request needs
// fill exactly one line of the CPU's cache, and the others are behind a pointer.
type partitionState struct {
	// lock is the partition's lock. See the package comment.
	lock Lock
	// These are epochs in which the node is the primary, or 0. serving is the one that it answers for. In a handover,
	// closed is set when the node stops taking writes, and released when the last write has ended.
	serving, closed, released atomic.Uint64
	// progress is that of the learner's backfill, or nil. It is replaced only under lock.
	progress atomic.Pointer[learnerProgress]
	// damaged is set from when the disk fails to say which keys the copy has until the copy is dropped.
	damaged atomic.Bool
	// hasLost is whether lost has any key.
	hasLost atomic.Bool
	*partitionDetails
}

// partitionDetails is the rest of a partitionState.
type partitionDetails struct {
	node   *nodeState
	number int

	// holding says what unreplicated values the copy may have, and changes only under the partition's lock. supplied is the
	// partition's ChangedVersion in the latest map whose successor has been sent those values, or 0.
	holding  atomic.Uint32
	supplied atomic.Uint64

	// mu guards persisted and lost. To change them takes the partition's lock too, so either lock is enough to read.
	mu        sync.Mutex
	persisted persistedState
	lost      map[string]lostKey

	// The partition's lock guards all fields from here on.

	// fence is the position of the latest message from a primary. Earlier ones are refused.
	fence position
	// backfillClaim is the position of the claim that began this node's latest backfill as a learner.
	backfillClaim position
	// unsettled has the keys in which the replicas may differ. On a follower those are the keys of the latest round.
	unsettled []unsettledKey
	// hasFormat1Note says that the disk still describes the copy as format 1 did.
	hasFormat1Note bool
	// refusedSince is when a backup first refused the takeover of refusedEpoch while the node had a lease, or 0.
	refusedSince time.Duration
	refusedEpoch uint64
}

// position names a round or a claim of one partition. Later ones have higher positions.
type position struct{ Epoch, Sequence uint64 }

func (p position) before(other position) bool {
	return cmp.Or(cmp.Compare(p.Epoch, other.Epoch), cmp.Compare(p.Sequence, other.Sequence)) < 0
}

func (p position) proto() *peer.Position { return &peer.Position{Epoch: p.Epoch, Sequence: p.Sequence} }

// persistedState says what the store's keys of one partition are worth. The data folder has its fields in this order.
type persistedState struct {
	// CreatedVersion is the partition's, from when the copy began. If the map has another, the copy is void.
	CreatedVersion uint64
	// Applied is the latest round that the copy has had a part in. If WasComplete, it has every write up to
	// CompleteThrough. The two differ only during a backfill, or after one that did not finish.
	Applied, CompleteThrough position
	// HasCopy is whether the store's keys of the partition count. If not, they are waiting to be deleted.
	// AwaitsEmpty means that the partition has started afresh, and the node will have a copy once the old keys are gone.
	HasCopy, AwaitsEmpty bool
	WasComplete          bool
	// Backfilling is set while the copy takes new writes but may lack older ones.
	Backfilling bool
	// Synced means that the node syncs each write before it acknowledges it, since the copy stands alone.
	Synced bool
}

// finishBackfill declares the copy complete.
func (c *persistedState) finishBackfill() {
	c.Backfilling, c.WasComplete, c.CompleteThrough = false, true, c.Applied
}

// loadPersisted is for callers that do not hold the partition's lock.
func (s *partitionState) loadPersisted() persistedState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.persisted
}

// acquire takes the partition's lock, and reports whether it did. It fails only if the lock is taken and wait is false.
func (s *partitionState) acquire(wait bool) bool {
	if !wait {
		return s.lock.TryLock()
	}
	s.lock.Lock()
	return true
}

// The callers of all methods below must hold the partition's lock.

// setPersisted changes the copy's state, and queues its note for the disk.
func (s *partitionState) setPersisted(state persistedState) {
	if state == s.persisted {
		return
	}
	s.mu.Lock()
	s.persisted = state
	s.mu.Unlock()
	if !state.HasCopy {
		s.unsettled = nil
		s.damaged.Store(false)
		for _, key := range s.sortedLostKeys() {
			s.clearLost(key)
			s.node.store.Note(store.UnsavedNote(key), nil)
		}
	}
	s.node.reportDirty.Store(true)
	s.node.writeNotes(s.appendNotes(nil))
}

// advance moves the copy's position to a round of writes or repairs. The caller has the disk note that.
func (s *partitionState) advance(to position) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.persisted.Applied.before(to) {
		s.persisted.Applied = to
	}
	if !s.persisted.Backfilling {
		s.persisted.CompleteThrough = s.persisted.Applied
	}
}

// recordMutation does the bookkeeping for one mutation of a round of writes or repairs, on the primary or on a
// follower. It advances the position and records the write's result. It appends the notes of both, which must reach
// the disk in the same commit as the mutation.
func (s *partitionState) recordMutation(r *request.Replicate, notes []store.Note) []store.Note {
	s.advance(position{r.Epoch, r.Sequence})
	generation := cmp.Or(r.Omitted, r.Info.Generation)
	if r.Repair.IsLost {
		generation = r.Repair.Lost
	}
	if r.Repair.Undo.Lane != 0 {
		notes = s.node.results.undo(r.Repair.Undo, notes)
	}
	notes = s.node.results.record(r.WriteID, s.number, generation, notes)
	if s.node.notesWrites() {
		notes = s.appendNotes(notes)
	}
	return notes
}

// standsAlone reports whether a partition has one replica, or will have one as soon as its move ends. Each of its
// copies must then be able to do without the others.
func standsAlone(m *clustermap.Map, number int) bool {
	return m.Replicas == 1 || len(m.Partitions[number].Replicas) == 1
}

// setSynced records whether the copy stands alone, and so syncs each write. When it stops doing so, the old note would
// claim too much. The barrier of the node's role then keeps it from acknowledging a write until the disk has the new one.
func (s *partitionState) setSynced(alone bool, barrier *syncBarrier) {
	state, wasSynced := s.persisted, s.persisted.Synced
	state.Synced = alone && s.node.durability == store.Replicated
	s.setPersisted(state)
	if wasSynced && !state.Synced {
		barrier.raise()
	}
}

// followMap brings the copy's state in line with the current map, and returns the partition's entry in that map.
// A new map does not visit the partitions, so this is called whenever the node is about to act in a role.
func (s *partitionState) followMap() *clustermap.Partition {
	n, m := s.node, s.node.Map()
	p, state := &m.Partitions[s.number], s.persisted
	// If the partition has started afresh, any copy is void. A replica begins a new, empty one as soon as StaleCopies has
	// deleted the old keys. Any other node can get a copy only by a backfill.
	if state.CreatedVersion != p.CreatedVersion {
		state = persistedState{CreatedVersion: p.CreatedVersion, AwaitsEmpty: true}
	}
	if !p.Has(n.id) && !n.wasReplica(m, p) {
		state.AwaitsEmpty = false
	}
	var startsEmpty bool
	if state.AwaitsEmpty {
		// This drops the marks of lost keys, which concern only the void copy.
		s.setPersisted(state)
		count, counted := n.counts.Partition(s.number)
		startsEmpty = p.Has(n.id) && counted && count.Keys == 0
	}
	if startsEmpty {
		state = persistedState{CreatedVersion: p.CreatedVersion, HasCopy: true, WasComplete: true}
	}
	// A copy becomes a replica in the middle of its backfill only if an operator has accepted the loss.
	accepted := state.Backfilling && p.Has(n.id)
	if accepted {
		state.finishBackfill()
	}
	s.setPersisted(state)
	if startsEmpty || accepted {
		n.primaryBarrier.raise()
		n.followerBarrier.raise()
	}
	return p
}

// acceptEpoch reports whether the node is a follower in a message's epoch, and has seen no later message. If so, it
// refuses earlier messages from now on. This is what shuts out a deposed primary.
func (s *partitionState) acceptEpoch(message position) bool {
	p := s.followMap()
	if message.Epoch != p.Epoch || p.Primary() == s.node.id || !p.Involves(s.node.id) {
		if message.Epoch >= p.Epoch {
			s.node.env.RenewLeaseSoon() // the primary may know of a newer map
		}
		return false
	}
	if message.before(s.fence) {
		return false
	}
	s.fence = message
	return true
}

// unsettledKey is a key in which the replicas may differ, and the client's write that may have caused that, if any.
type unsettledKey struct {
	key   string
	write request.WriteID
}

// addUnsettled adds a key to the unsettled ones. If it is there already, a zero write leaves the one that it has.
func (s *partitionState) addUnsettled(key string, write request.WriteID) {
	i := slices.IndexFunc(s.unsettled, func(u unsettledKey) bool { return u.key == key })
	if i < 0 {
		s.unsettled = append(s.unsettled, unsettledKey{key, write})
	} else if write.Lane != 0 {
		s.unsettled[i].write = write
	}
}

// suspend is for a primary that cannot tell whether its replicas agree on a key. It stops serving the partition until
// a takeover has repaired the key.
func (s *partitionState) suspend(key string, write request.WriteID) {
	s.serving.Store(0)
	s.addUnsettled(key, write)
}
