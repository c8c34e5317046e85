package replication

import (
	"context"
	"encoding/binary"
	"math"
	"strconv"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
)

// A restarted node must know what its keys are worth. So the data folder has a note for each share,
// in order with the keys: its [copyState], and then its unsettled keys. A note goes to the disk with
// the write that it describes, so after any crash the two agree.
//
// A crash loses a note that changes without a write, and leaves no trace of that. If the older note would
// then claim too much, the new one is urgent: it is synced before anybody can come to rely on it. That
// waits for the whole queue of the disk, so a note is urgent only where it must be.

func copyNoteName(number int) string    { return "copy/" + strconv.Itoa(number) }
func format1NoteName(number int) string { return "partition/" + strconv.Itoa(number) }

// copyNotes appends those of a share. It needs the share's lock.
func (n *Replicator) copyNotes(number int, notes []store.Note) []store.Note {
	if n.past.Folder == 0 {
		return notes
	}
	s := &n.shares[number]
	note, _ := binary.Append(nil, binary.LittleEndian, &s.copy) // it has a fixed size
	for _, u := range s.unsettled {
		note = binary.LittleEndian.AppendUint64(note, u.write.Lane)
		note = binary.LittleEndian.AppendUint64(note, u.write.Call)
		note = binary.LittleEndian.AppendUint32(note, u.write.Index)
		note = binary.LittleEndian.AppendUint16(note, uint16(len(u.key)))
		note = append(note, u.key...)
	}
	if s.hasFormat1Note {
		s.hasFormat1Note = false
		notes = append(notes, store.Note{Name: format1NoteName(number)})
	}
	return append(notes, store.Note{Name: copyNoteName(number), Value: note})
}

// recallCopy reads a share's note, if the past has one.
func (n *Replicator) recallCopy(m *clustermap.Map, number int) {
	s := &n.shares[number]
	format1 := n.past.Notes[format1NoteName(number)]
	s.hasFormat1Note = format1 != nil
	note := n.past.Notes[copyNoteName(number)]
	length, err := binary.Decode(note, binary.LittleEndian, &s.copy)
	if err != nil {
		n.recallFormat1(m, number, format1)
		return
	}
	for rest := note[length:]; len(rest) > 0; {
		var u unsettled
		length, err := binary.Decode(rest, binary.LittleEndian, &u.write)
		if err != nil {
			return
		}
		u.key, rest = cutKey(rest[length:])
		s.unsettled = append(s.unsettled, u)
	}
}

// recallFormat1 reads the note of a folder of format 1, which has no positions.
func (n *Replicator) recallFormat1(m *clustermap.Map, number int, note []byte) {
	var was struct {
		Born             uint64
		Holding, Newborn bool
	}
	length, err := binary.Decode(note, binary.LittleEndian, &was)
	if err != nil {
		return
	}
	s := &n.shares[number]
	s.copy = copyState{Born: was.Born, Holding: was.Holding, Newborn: was.Newborn, WasWhole: was.Holding}
	// All these positions come before any round. Replicas that stopped cleanly are equal. One that crashed
	// is behind those, and unlike any other. A learner is behind them all.
	switch {
	case !n.wasReplica(m, &m.Partitions[number]):
	case n.past.CrashedInFormat1:
		s.copy.advance(position{Sequence: uint64(n.id)>>1 + 1})
	default:
		s.copy.advance(position{Sequence: math.MaxUint64})
	}
	for rest := note[length:]; len(rest) > 0; {
		var key string
		key, rest = cutKey(rest)
		s.remember(key, request.WriteID{})
	}
}

// cutKey reads a length and so many bytes.
func cutKey(note []byte) (key string, rest []byte) {
	if len(note) < 2 {
		return "", nil
	}
	end := min(2+int(binary.LittleEndian.Uint16(note)), len(note))
	return string(note[2:end]), note[end:]
}

// notesWrites reports whether each write goes to the disk with its notes.
func (n *Replicator) notesWrites() bool { return n.durability != store.None }

func (n *Replicator) note(notes []store.Note) {
	for _, note := range notes {
		n.store.Note(note.Name, note.Value)
	}
}

// urgency counts the times that notes have become urgent, and how many of those the disk has.
type urgency struct{ wanted, synced atomic.Uint64 }

// require makes all that has been noted or applied so far urgent.
func (u *urgency) require() { u.wanted.Add(1) }

// sync returns once the disk has every urgent note.
func (n *Replicator) sync(ctx context.Context, u *urgency) error {
	wanted := u.wanted.Load()
	if u.synced.Load() >= wanted || !n.notesWrites() {
		return nil
	}
	if err := n.store.Flush(ctx); err != nil {
		return err
	}
	// Of two callers the slower may set a lower count, which only costs another flush.
	u.synced.Store(wanted)
	return nil
}

// PrepareAck returns once the updates that the node has followed may be acknowledged.
func (n *Replicator) PrepareAck(ctx context.Context) error {
	if err := n.sync(ctx, &n.beforeFollows); err != nil {
		return err
	}
	return n.store.PrepareAck(ctx, false)
}

// secureForEpoch comes before the node takes its part in a new epoch, which may be another than it had.
func (n *Replicator) secureForEpoch(ctx context.Context) error {
	if err := n.sync(ctx, &n.beforeWrites); err != nil {
		return err
	}
	return n.PrepareAck(ctx)
}

// SaveState notes what a node that does not note its writes has left out. It is for a clean
// stop, when nothing else uses the node any more.
func (n *Replicator) SaveState() {
	m := n.Map()
	if n.notesWrites() || n.past.Folder == 0 || m == nil {
		return
	}
	for number := range n.shares {
		n.countLoneWrites(m, number)
		if n.shares[number].copy.Holding {
			n.note(n.copyNotes(number, nil))
		}
	}
	n.note(n.results.allNotes())
}

// countLoneWrites advances a copy past the writes of [Replicator.TryWriteLocally], which are in no round. It needs the share's lock.
func (n *Replicator) countLoneWrites(m *clustermap.Map, number int) {
	if p := &m.Partitions[number]; !n.notesWrites() && len(p.Replicas) == 1 && n.servedEpoch(m, number) != 0 {
		n.shares[number].advance(position{p.Epoch, n.sequence.Add(1)})
	}
}
