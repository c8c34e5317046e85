package store

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/kvstore"
)

// Kept says what the disk knows of a run's acknowledged writes. The disk has its numbers.
type Kept uint8

// What a run can have left.
const (
	KeptNone Kept = iota
	// KeptPrefix is the writes up to some moment. Nobody knows which keys were written after it.
	KeptPrefix
	// KeptAll is all of them, but for those that [Recovered.Unsaved] names.
	KeptAll
)

// Incarnation is one incarnation's use of the folder.
type Incarnation struct {
	ID   clustermap.NodeID
	Kept Kept
}

// Recovered is what earlier runs have left.
type Recovered struct {
	// Folder is the data folder's identity, which a copy of it shares. It is 0 without one.
	Folder uint64
	// Changes is how many changes of keys the folder has had. It is lower only in one that was rolled back.
	Changes uint64
	// Incarnations has the oldest first.
	Incarnations []Incarnation
	// Map is the last that one of them knew, or nil.
	Map *clustermap.Map
	// Unsaved has the keys whose latest writes a crash has lost, with their generations, which are zero
	// for deletes. Each stays in later runs' pasts until its note, [UnsavedNote], is removed.
	Unsaved map[string]kvstore.Generation
	// CrashedInFormat1 says that the folder was migrated after a crash, which may have left its replicas unlike others.
	CrashedInFormat1 bool
	// Notes are those of [Store.Note] and [Store.SyncNotes]. They are nil only without a disk.
	Notes map[string][]byte
}

// Recovered returns what the store found at its start.
func (s *Store) Recovered() Recovered { return s.past }

// The names of the store's own notes.
const (
	runsNote, mapNote, folderNote, changesNote, dirtyNote, scrubNote = "runs", "map", "folder", "changes", "dirty", "scrub"

	format1CrashNote = "crashed in format 1"
	unsavedPrefix    = "unsaved/"
	// ClusterNotes begins the names of the notes that do not describe keys, and so outlast the loss of all keys.
	ClusterNotes = "cluster/"
)

// UnsavedNote returns the name of the note that has a key in [Recovered.Unsaved].
func UnsavedNote(key string) string { return unsavedPrefix + key }

// recentRuns is how many are remembered beside those that the map names.
const recentRuns = 8

// recover reads the past, and notes that this run has begun. What it changes is one commit, so a crash meanwhile leaves the same past.
func (s *Store) recover() error {
	if err := s.readPast(); err != nil {
		return err
	}
	p := &s.past
	changed := map[string][]byte{}
	if p.Folder == 0 {
		s.migrate(changed)
	}
	var err error
	if n := len(p.Incarnations); n > 0 && p.Incarnations[n-1].Kept == KeptNone {
		err = s.discardKeys(changed)
	} else if n > 0 && p.Notes[dirtyNote] != nil {
		err = s.findUnsaved(&p.Incarnations[n-1], changed)
	}
	if err != nil {
		return err
	}
	recent := slices.Clone(p.Incarnations[max(len(p.Incarnations)-recentRuns, 0):])
	p.Incarnations = slices.DeleteFunc(p.Incarnations, func(r Incarnation) bool {
		return !slices.Contains(recent, r) && (p.Map == nil || p.Map.Member(r.ID) == nil)
	})
	kept := KeptAll
	if s.config.Durability == None {
		kept = KeptNone
	}
	changed[runsNote] = s.runs(kept)
	changed[dirtyNote] = nil
	return s.disk.Commit(nil, changed)
}

func (s *Store) readPast() (err error) {
	p := &s.past
	if p.Notes, err = s.disk.Notes(); err != nil {
		return err
	}
	p.Incarnations = make([]Incarnation, len(p.Notes[runsNote])/binary.Size(Incarnation{}))
	// Notes are checksummed, and one that is absent leaves its field zero.
	_, _ = binary.Decode(p.Notes[runsNote], binary.LittleEndian, p.Incarnations)
	_, _ = binary.Decode(p.Notes[folderNote], binary.LittleEndian, &p.Folder)
	_, _ = binary.Decode(p.Notes[changesNote], binary.LittleEndian, &p.Changes)
	p.CrashedInFormat1 = p.Notes[format1CrashNote] != nil
	p.Unsaved = map[string]kvstore.Generation{}
	for name, note := range p.Notes {
		if key, found := strings.CutPrefix(name, unsavedPrefix); found {
			p.Unsaved[key] = kvstore.Generation(note)
		}
	}
	if encoded := p.Notes[mapNote]; encoded != nil {
		if p.Map, err = p.Map.UpdateStored(encoded); err != nil {
			return fmt.Errorf("%w: %w", disk.ErrDamaged, err)
		}
	}
	return nil
}

// migrate gives an identity to a folder that is new, or of format 1. That format promised only the
// flushed writes after a crash, and opened with no operator, so what it has kept counts as all.
func (s *Store) migrate(changed map[string][]byte) {
	p := &s.past
	p.Folder = rand.Uint64() | 1
	changed[folderNote] = binary.LittleEndian.AppendUint64(nil, p.Folder)
	for i, run := range p.Incarnations {
		if run.Kept != KeptPrefix {
			continue
		}
		p.Incarnations[i].Kept = KeptAll
		if p.Map != nil && p.Map.Member(run.ID) != nil {
			p.CrashedInFormat1 = true
			changed[format1CrashNote] = []byte{1}
		}
	}
}

// discardKeys empties a folder whose values may be older than writes that it never saw.
func (s *Store) discardKeys(changed map[string][]byte) error {
	p := &s.past
	s.config.Logger.Warn("discarding the data folder's keys: the node crashed, and its durability was none")
	if err := s.disk.Discard(); err != nil {
		return err
	}
	for i := range p.Incarnations {
		p.Incarnations[i].Kept = KeptNone
	}
	clear(p.Unsaved)
	for name := range p.Notes {
		if name != mapNote && name != folderNote && name != changesNote && !strings.HasPrefix(name, ClusterNotes) {
			changed[name] = nil
			delete(p.Notes, name)
		}
	}
	return nil
}

// findUnsaved is for a run that ended while it may have had acknowledged writes in its queue.
// Its intents name them, unless the machine has lost those too.
func (s *Store) findUnsaved(last *Incarnation, changed map[string][]byte) error {
	p := &s.past
	intents, found, err := s.disk.ReadIntents(uint64(last.ID))
	if err != nil {
		return err
	}
	if !found || s.config.Boot == "" || string(p.Notes[dirtyNote]) != s.dirtyMark() {
		last.Kept = KeptPrefix
		s.config.Logger.Warn("the machine stopped while the node had writes that were not synced, so its copies may be behind")
		return nil
	}
	slices.SortFunc(intents, func(a, b disk.Intent) int { return cmp.Compare(a.Number, b.Number) })
	for _, intent := range intents {
		if intent.Number > p.Changes {
			p.Unsaved[intent.Key] = intent.Generation
			changed[UnsavedNote(intent.Key)] = intent.Generation[:]
		}
	}
	if len(p.Unsaved) > 0 {
		s.config.Logger.Warn("the node crashed before it had saved its latest writes; it will look for them on the others", "keys", len(p.Unsaved))
	}
	return nil
}

// runs encodes the past ones and this one, which would leave so much if it ended now.
func (s *Store) runs(kept Kept) []byte {
	self := Incarnation{clustermap.NodeID(s.table.Geometry().Incarnation), kept}
	encoded, _ := binary.Append(nil, binary.LittleEndian, append(slices.Clone(s.past.Incarnations), self)) // they have a fixed size
	return encoded
}
