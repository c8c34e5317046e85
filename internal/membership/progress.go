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
	// progressNote is the note in the data folder. It is a list of pairs, an incarnation and its count, each of which is
	// 8 bytes in little-endian order.
	progressNote = store.ClusterNotes + "progress"
	// progressInterval is the least time between two writes of that note.
	progressInterval = 3 * time.Second
	// maxTracked bounds the incarnations in it.
	maxTracked = 2 * clustermap.MaxMembers
)

// folderProgress is a voter's memory of how many changes each incarnation has saved in its data folder. A folder that
// comes back with fewer was rolled back, and its copies must not be trusted. The leader tells a majority of the counts
// before it grants leases, so the next leader can learn them.
//
// The counts change with every write, so they are not in the map. Any lower count is true as well. So the note may lag
// behind, and no lease waits for the disk.
type folderProgress struct {
	writeNote func(name string, note []byte)

	// mu guards the remaining fields.
	mu    sync.Mutex
	saved map[clustermap.NodeID]uint64
	// dirty is set while saved has counts that the note lacks. flushedAt is when the note was last queued.
	dirty     bool
	flushedAt time.Time
}

// newFolderProgress starts from the stored note, which may be nil. writeNote queues a note without waiting for the disk.
func newFolderProgress(stored []byte, writeNote func(name string, note []byte)) *folderProgress {
	f := &folderProgress{writeNote: writeNote, saved: map[clustermap.NodeID]uint64{}}
	for ; len(stored) >= 16; stored = stored[16:] {
		f.saved[clustermap.NodeID(binary.LittleEndian.Uint64(stored))] = binary.LittleEndian.Uint64(stored[8:])
	}
	return f
}

// merge keeps the highest count of each incarnation, and writes the note if that is due. It forgets the incarnations
// that the map current has removed. current may be nil.
func (f *folderProgress) merge(progress []*peer.FolderProgress, current *clustermap.Map) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.saved) >= maxTracked && current != nil {
		// A voter that was away may have missed their removal.
		maps.DeleteFunc(f.saved, func(id clustermap.NodeID, _ uint64) bool { return current.Member(id) == nil })
	}
	for _, p := range progress {
		id := clustermap.NodeID(p.GetIncarnation())
		before, known := f.saved[id]
		if p.GetSavedChanges() > before && (known || len(f.saved) < maxTracked) {
			f.saved[id] = p.GetSavedChanges()
			f.dirty = true
		}
	}
	if !f.dirty || time.Since(f.flushedAt) < progressInterval {
		return
	}
	if current != nil {
		for _, id := range current.Removed {
			delete(f.saved, id)
		}
	}
	f.flushLocked()
}

// all returns the counts in the order of their incarnations.
func (f *folderProgress) all() (progress []*peer.FolderProgress) {
	saved := f.counts()
	for _, id := range slices.Sorted(maps.Keys(saved)) {
		progress = append(progress, &peer.FolderProgress{Incarnation: uint64(id), SavedChanges: saved[id]})
	}
	return progress
}

// counts returns a copy of the counts.
func (f *folderProgress) counts() map[clustermap.NodeID]uint64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return maps.Clone(f.saved)
}

// flush queues the note now, if it lacks anything.
func (f *folderProgress) flush() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.dirty {
		f.flushLocked()
	}
}

// flushLocked queues the note. It needs mu.
func (f *folderProgress) flushLocked() {
	var note []byte
	for id, saved := range f.saved {
		note = binary.LittleEndian.AppendUint64(note, uint64(id))
		note = binary.LittleEndian.AppendUint64(note, saved)
	}
	f.writeNote(progressNote, note)
	f.dirty, f.flushedAt = false, time.Now()
}
