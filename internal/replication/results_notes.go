package replication

import (
	"encoding/binary"
	"maps"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/store"
)

// The data folder has a note for each result, which is committed with its write, and one while the table may lack some.
const resultPrefix, forgottenNote = "write/", "results forgotten"

func resultNoteName(lane uint64, index uint32) string {
	return string(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64([]byte(resultPrefix), lane), index))
}

func (l *lane) note(r result) store.Note {
	note := binary.LittleEndian.AppendUint64(make([]byte, 0, 32), l.call)
	note = binary.LittleEndian.AppendUint32(note, r.Index)
	note = binary.LittleEndian.AppendUint32(note, r.Partition)
	return store.Note{Name: resultNoteName(l.id, r.Index), Value: append(note, r.Generation[:]...)}
}

// resultNotes returns the list to give the table's methods: notes, or nil if the node does not note its writes.
func (n *Replicator) resultNotes(notes *[]store.Note) *[]store.Note {
	if !n.notesWrites() {
		return nil
	}
	return notes
}

func isResultNote(name string) bool { return strings.HasPrefix(name, resultPrefix) }

// recallResults fills the table from the past. A node that does not note its writes could not keep
// those notes up to date, so it removes them.
func (n *Replicator) recallResults() {
	t := &n.results
	t.lanes = map[uint64]*lane{}
	var stale []store.Note
	for _, name := range slices.Sorted(maps.Keys(n.past.Notes)) {
		if name == forgottenNote {
			t.forget(nil)
		} else if !isResultNote(name) {
			continue
		}
		var noted struct {
			Call   uint64
			Result result
		}
		_, err := binary.Decode(n.past.Notes[name], binary.LittleEndian, &noted)
		if err == nil && len(name) == len(resultNoteName(0, 0)) {
			id := binary.BigEndian.Uint64([]byte(name[len(resultPrefix):]))
			t.add(t.lane(id), noted.Call, noted.Result, nil)
		}
		stale = append(stale, store.Note{Name: name})
	}
	if n.notesWrites() {
		// A crash can leave results of a lane's earlier call beside those of its latest.
		current := map[string]bool{forgottenNote: true}
		for _, note := range t.allNotes() {
			current[note.Name] = true
		}
		stale = slices.DeleteFunc(stale, func(note store.Note) bool { return current[note.Name] })
	}
	n.note(stale)
}

func (t *results) allNotes() (notes []store.Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ticks < t.forgottenUntil {
		notes = append(notes, store.Note{Name: forgottenNote, Value: []byte{1}})
	}
	for _, l := range t.inOrder() {
		for _, r := range l.results {
			notes = append(notes, l.note(r))
		}
	}
	return notes
}
