package membership

import (
	"encoding/binary"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

const (
	// progressNote has an incarnation and its saved changes for each, as 8 bytes and 8, little-endian.
	progressNote = store.ClusterNotes + "progress"
	// progressInterval is the least time between two writes of that note.
	progressInterval = 3 * time.Second
	// maxWitnessed bounds the incarnations in it.
	maxWitnessed = 2 * clustermap.MaxMembers
)

// witness is a voter's memory of how many changes each incarnation has saved. A data folder that comes back with
// fewer was rolled back. Any lower count is true as well, so the note may lag, and no lease waits for it.
type witness struct {
	note func(name string, note []byte)

	mu    sync.Mutex
	saved map[clustermap.NodeID]uint64
	// changed is set while the note, which was last written at noted, lacks something.
	changed bool
	noted   time.Time
}

// newWitness starts from the note of an earlier run, which may be nil. note is [store.Store.Note].
func newWitness(past []byte, note func(name string, note []byte)) *witness {
	w := &witness{note: note, saved: map[clustermap.NodeID]uint64{}}
	for ; len(past) >= 16; past = past[16:] {
		w.saved[clustermap.NodeID(binary.LittleEndian.Uint64(past))] = binary.LittleEndian.Uint64(past[8:])
	}
	return w
}

// learn keeps the highest count of each incarnation. It forgets those that the node's map, which may be nil, has removed.
func (w *witness) learn(progress []*peer.FolderProgress, current *clustermap.Map) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.saved) >= maxWitnessed && current != nil {
		// A voter that was away may have missed their removal.
		maps.DeleteFunc(w.saved, func(id clustermap.NodeID, _ uint64) bool { return current.Member(id) == nil })
	}
	for _, p := range progress {
		id := clustermap.NodeID(p.GetIncarnation())
		before, known := w.saved[id]
		if p.GetSavedChanges() > before && (known || len(w.saved) < maxWitnessed) {
			w.saved[id] = p.GetSavedChanges()
			w.changed = true
		}
	}
	if !w.changed || time.Since(w.noted) < progressInterval {
		return
	}
	if current != nil {
		for _, id := range current.Removed {
			delete(w.saved, id)
		}
	}
	w.saveLocked()
}

// all returns the counts in the order of their incarnations.
func (w *witness) all() (progress []*peer.FolderProgress) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(w.saved)) {
		progress = append(progress, &peer.FolderProgress{Incarnation: uint64(id), SavedChanges: w.saved[id]})
	}
	return progress
}

// save queues the note now, if it lacks anything.
func (w *witness) save() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.changed {
		w.saveLocked()
	}
}

// saveLocked needs mu.
func (w *witness) saveLocked() {
	var note []byte
	for id, saved := range w.saved {
		note = binary.LittleEndian.AppendUint64(note, uint64(id))
		note = binary.LittleEndian.AppendUint64(note, saved)
	}
	w.note(progressNote, note)
	w.changed, w.noted = false, time.Now()
}
