package replication

import (
	"context"
	"encoding/binary"
	"maps"
	"math"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
)

// Restart from disk
//
// A restarted node is a new incarnation, and so a new member, with the keys that its previous incarnations have left in
// the data folder. It must know what those keys are worth. The folder therefore has a note for each partition: its
// persistedState, and then its unsettled keys. The note goes to the disk in the same commit as the write that it
// describes, and a crash leaves a prefix of the commits, so note and keys always agree. Writes that were acknowledged but
// not yet saved are named by the store's intents, and become lost keys.
//
// The node does not decide by itself whether its copy is current. It reports each copy's position to the leader (see
// report.go). While the partition has a live replica, the node can only become a learner with a head start. Once it has
// none, the leader compares the restarted nodes' copies, and puts the best in the place of its previous incarnation.
// Until the leader has decided, the node leaves the copy as it is (see mayResume).
//
// Some notes change without a write, and a crash can lose those without a trace. If the older note would then claim too
// much, the new one must be synced before anybody comes to rely on it, which a syncBarrier sees to. A sync waits for the
// disk's whole queue, so a barrier is raised only where it must be.
//
// With the durability [store.None], writes go to the disk without notes, and [Replicator.SaveState] writes them all at
// a clean stop.

func copyNoteName(number int) string    { return "copy/" + strconv.Itoa(number) }
func format1NoteName(number int) string { return "partition/" + strconv.Itoa(number) }

// initPartitions makes the state of each partition, from the data folder's notes if there are any.
func (n *nodeState) initPartitions(m *clustermap.Map) {
	n.partitions = make([]partitionState, len(m.Partitions))
	for number := range n.partitions {
		s := &n.partitions[number]
		s.lock, s.partitionDetails = n.env.NewLock(), &partitionDetails{node: n, number: number, lost: map[string]lostKey{}}
		s.loadNote(m)
		s.loadHolding()
	}
	for _, key := range slices.Sorted(maps.Keys(n.recovered.Unsaved)) {
		if s := &n.partitions[m.PartitionOf(key)]; s.persisted.HasCopy {
			s.setLost(key, lostKey{generation: n.recovered.Unsaved[key]})
		} else {
			n.store.Note(store.UnsavedNote(key), nil)
		}
	}
	n.reportDirty.Store(true)
}

// appendNotes appends the partition's note, if the node has a data folder. The caller must hold the partition's lock.
func (s *partitionState) appendNotes(notes []store.Note) []store.Note {
	if s.node.recovered.Folder == 0 {
		return notes
	}
	note, _ := binary.Append(nil, binary.LittleEndian, &s.persisted) // it cannot fail on a type of fixed size
	for _, u := range s.unsettled {
		note = binary.LittleEndian.AppendUint64(note, u.write.Lane)
		note = binary.LittleEndian.AppendUint64(note, u.write.Call)
		note = binary.LittleEndian.AppendUint32(note, u.write.Index)
		note = binary.LittleEndian.AppendUint16(note, uint16(len(u.key)))
		note = append(note, u.key...)
	}
	if s.hasFormat1Note {
		s.hasFormat1Note = false
		notes = append(notes, store.Note{Name: format1NoteName(s.number)}) // a note without a value is deleted
	}
	return append(notes, store.Note{Name: copyNoteName(s.number), Value: note})
}

// loadNote reads the partition's note, if the data folder has one.
func (s *partitionState) loadNote(m *clustermap.Map) {
	note, format1 := s.node.recovered.Notes[copyNoteName(s.number)], s.node.recovered.Notes[format1NoteName(s.number)]
	s.hasFormat1Note = format1 != nil
	length, err := binary.Decode(note, binary.LittleEndian, &s.persisted)
	if err != nil {
		s.loadFormat1Note(m, format1)
		return
	}
	for rest := note[length:]; len(rest) > 0; {
		var u unsettledKey
		length, err := binary.Decode(rest, binary.LittleEndian, &u.write)
		if err != nil {
			return
		}
		u.key, rest = cutKey(rest[length:])
		s.unsettled = append(s.unsettled, u)
	}
}

// loadFormat1Note reads the note of a data folder of format 1, which has no positions.
func (s *partitionState) loadFormat1Note(m *clustermap.Map, note []byte) {
	var old struct {
		CreatedVersion       uint64
		HasCopy, AwaitsEmpty bool
	}
	length, err := binary.Decode(note, binary.LittleEndian, &old)
	if err != nil {
		return
	}
	s.persisted = persistedState{CreatedVersion: old.CreatedVersion, HasCopy: old.HasCopy, AwaitsEmpty: old.AwaitsEmpty, WasComplete: old.HasCopy}
	// The copy gets a made-up position in epoch 0, before any real round. Replicas that stopped cleanly are equal. One
	// that crashed is behind those, and unlike any other. A learner is behind them all.
	switch {
	case !s.node.wasReplica(m, &m.Partitions[s.number]):
	case s.node.recovered.CrashedInFormat1:
		s.advance(position{Sequence: uint64(s.node.id)>>1 + 1})
	default:
		s.advance(position{Sequence: math.MaxUint64})
	}
	for rest := note[length:]; len(rest) > 0; {
		var key string
		key, rest = cutKey(rest)
		s.addUnsettled(key, request.WriteID{})
	}
}

// cutKey reads a 16-bit length and a key of so many bytes.
func cutKey(note []byte) (key string, rest []byte) {
	if len(note) < 2 {
		return "", nil
	}
	end := min(2+int(binary.LittleEndian.Uint16(note)), len(note))
	return string(note[2:end]), note[end:]
}

// notesWrites reports whether each write goes to the disk with its notes.
func (n *nodeState) notesWrites() bool { return n.durability != store.None }

// writeNotes queues notes that belong to no change of a key. It does not wait for the disk.
func (n *nodeState) writeNotes(notes []store.Note) {
	for _, note := range notes {
		n.store.Note(note.Name, note.Value)
	}
}

// syncBarrier defers a sync from where a note is queued, which often cannot wait, to where somebody is about to rely
// on the note. It counts how often it has been raised, and how many of those times the disk has caught up with.
type syncBarrier struct{ raised, synced atomic.Uint64 }

// raise has the next awaitBarrier sync all that has been noted or applied so far.
func (b *syncBarrier) raise() { b.raised.Add(1) }

// awaitBarrier returns once the disk has all that was queued when the barrier was last raised.
func (n *nodeState) awaitBarrier(ctx context.Context, b *syncBarrier) error {
	raised := b.raised.Load()
	if b.synced.Load() >= raised || !n.notesWrites() {
		return nil
	}
	if err := n.store.Flush(ctx); err != nil {
		return err
	}
	// Of two callers the slower may store a lower count, which only costs another flush.
	b.synced.Store(raised)
	return nil
}

// PrepareAck returns once the mutations that [Follower.HandleReplicate] has applied so far may be acknowledged.
func (n *nodeState) PrepareAck(ctx context.Context) error {
	if err := n.awaitBarrier(ctx, &n.followerBarrier); err != nil {
		return err
	}
	return n.store.PrepareAck(ctx, false)
}

// prepareNewEpoch waits for the disk as both roles require, since the node's role in a new epoch may be another than
// it had.
func (n *nodeState) prepareNewEpoch(ctx context.Context) error {
	if err := n.awaitBarrier(ctx, &n.primaryBarrier); err != nil {
		return err
	}
	return n.PrepareAck(ctx)
}

// SaveState queues the notes that a node with the durability [store.None] has left out. It is for a clean stop, when
// nothing else uses the Replicator any more.
func (r *Replicator) SaveState() {
	m := r.Map()
	if r.notesWrites() || r.recovered.Folder == 0 || m == nil {
		return
	}
	for number := range r.partitions {
		s := &r.partitions[number]
		s.advancePastLocalWrites(m)
		if s.persisted.HasCopy {
			r.writeNotes(s.appendNotes(nil))
		}
	}
	r.writeNotes(r.results.allNotes())
}

// advancePastLocalWrites gives the copy a position that accounts for the writes of [Primary.TryWriteLocally], which
// are in no round. The caller must hold the partition's lock.
func (s *partitionState) advancePastLocalWrites(m *clustermap.Map) {
	if n, p := s.node, &m.Partitions[s.number]; !n.notesWrites() && len(p.Replicas) == 1 && n.servedEpoch(m, s.number) != 0 {
		s.advance(position{p.Epoch, n.sequence.Add(1)})
	}
}
