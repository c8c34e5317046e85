package replication

import (
	"cmp"
	"encoding/binary"
	"maps"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/store"
)

// The data folder has a note for each result, which is committed with its write. The note's name has the lane and the
// index, and its value has the call, the result and the tick. One more note exists while the table may lack some results.
const resultPrefix, forgottenNote = "write/", "results forgotten"

// forgottenMark returns the note which says that the table may lack some results.
func forgottenMark() store.Note { return store.Note{Name: forgottenNote, Value: []byte{1}} }

func resultNoteName(lane uint64, index uint32) string {
	return string(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64([]byte(resultPrefix), lane), index))
}

// note returns the note of one of the lane's results.
func (l *lane) note(r result) store.Note {
	note := binary.LittleEndian.AppendUint64(make([]byte, 0, 40), l.call)
	note = binary.LittleEndian.AppendUint32(note, r.Index)
	note = binary.LittleEndian.AppendUint32(note, r.Partition)
	note = append(note, r.Generation[:]...)
	return store.Note{Name: resultNoteName(l.id, r.Index), Value: binary.LittleEndian.AppendUint64(note, l.usedAt)}
}

// tickOf returns the tick in the note of a result, or 0 if the note ends before that.
func tickOf(note []byte) (tick uint64) {
	const offset = 32
	if len(note) >= offset+8 {
		tick = binary.LittleEndian.Uint64(note[offset:])
	}
	return tick
}

// load fills a new table from a data folder's notes, and returns notes that delete the stale ones. A table that is not
// noted could not keep any note up to date, so for it all are stale.
func (t *results) load(saved map[string][]byte, noted bool) (stale []store.Note) {
	for i := range t.shards {
		t.shards[i].lanes = map[uint64]*lane{}
	}
	// The count goes on from the latest write, so the time for which the node was stopped adds to no age.
	now := uint64(resultTicks)
	for name, note := range saved {
		if strings.HasPrefix(name, resultPrefix) {
			now = max(now, tickOf(note))
		}
	}
	t.ticks.Store(now)
	// Every note of the table is first taken to be stale. t.noted is still false, so adding results makes no notes.
	for _, name := range slices.Sorted(maps.Keys(saved)) {
		if name == forgottenNote {
			t.forget(now, nil)
		} else if !strings.HasPrefix(name, resultPrefix) {
			continue
		}
		var note struct {
			Call   uint64
			Result result
		}
		_, err := binary.Decode(saved[name], binary.LittleEndian, &note)
		if err == nil && len(name) == len(resultNoteName(0, 0)) {
			id := binary.BigEndian.Uint64([]byte(name[len(resultPrefix):]))
			t.addEarlier(id, note.Call, cmp.Or(tickOf(saved[name]), now), note.Result, func([]store.Note) {})
		}
		stale = append(stale, store.Note{Name: name})
	}
	t.noted = noted
	if !noted {
		return stale
	}
	// The disk has results of a lane's earlier calls beside those of its latest.
	current := map[string]bool{forgottenNote: true}
	for _, note := range t.allNotes() {
		current[note.Name] = true
	}
	return slices.DeleteFunc(stale, func(note store.Note) bool { return current[note.Name] })
}

// allNotes returns the notes of the whole table.
func (t *results) allNotes() (notes []store.Note) {
	if t.mayLackResults() {
		notes = append(notes, forgottenMark())
	}
	t.eachLane(func(_ *laneShard, l *lane) {
		for _, r := range l.results {
			notes = append(notes, l.note(r))
		}
	})
	return notes
}
