package store

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/base/random"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/kvstore"
)

// Kept says which of an incarnation's acknowledged writes the folder has. These numbers are stored on the disk.
type Kept uint8

// What an incarnation can have left.
const (
	// KeptNone means that no write can be relied on.
	KeptNone Kept = iota
	// KeptPrefix means the writes up to some moment. Nobody knows which keys were written after it.
	KeptPrefix
	// KeptAll means all writes, except those that [Recovered.Unsaved] names.
	KeptAll
)

// Incarnation is one incarnation's use of the folder. Its fields are stored on the disk as they are.
type Incarnation struct {
	ID   clustermap.NodeID
	Kept Kept
}

// Recovered is what previous incarnations have left in the data folder.
type Recovered struct {
	// Folder is the data folder's identity, which a copy of it shares. It is 0 without a disk.
	Folder uint64
	// Changes is how many changes of keys the folder has had. It falls only if the folder is rolled back.
	Changes uint64
	// Incarnations has the oldest first.
	Incarnations []Incarnation
	// Map is the last cluster map that one of them knew, or nil.
	Map *clustermap.Map
	// Unsaved has the keys whose latest writes a crash has lost, with their generations, which are zero for deletes.
	// Later incarnations find a key here too, until its [UnsavedNote] is removed.
	Unsaved map[string]kvstore.Generation
	// CrashedInFormat1 says that the folder was migrated after a crash, so its copies may differ from those of other nodes.
	CrashedInFormat1 bool
	// Notes are those of [Store.Note] and [Store.SyncNotes]. The map is nil only without a disk.
	Notes map[string][]byte
}

// Recovered returns what the store found when it was opened.
func (s *Store) Recovered() Recovered { return s.recovered }

// The names of the store's own notes. docs/format.md describes their contents.
const (
	incarnationsNote = "runs"
	mapNote          = "map"
	folderNote       = "folder"
	changesNote      = "changes"
	dirtyNote        = "dirty"
	scrubNote        = "scrub"
	format1CrashNote = "crashed in format 1"
	unsavedPrefix    = "unsaved/"

	// ClusterNotes is the prefix of the notes that do not describe keys, and so outlast the loss of all keys.
	ClusterNotes = "cluster/"
)

// UnsavedNote returns the name of the note that keeps a key in [Recovered.Unsaved].
func UnsavedNote(key string) string { return unsavedPrefix + key }

// recentIncarnations is how many incarnations the folder remembers, beside those that the map names.
const recentIncarnations = 8

// recovery fills in a [Recovered] while the store opens, before anything else uses the disk. Two notes say how the last
// incarnation ended: its item in the list of incarnations, and the dirty note.
//
//   - If it kept nothing, it crashed under durability [None]. The disk's values may be stale, so they are discarded.
//   - Otherwise, if the folder is not dirty, it has every acknowledged write.
//   - If the folder is dirty and the intents have survived, it has every such write except those that the intents name.
//   - If the folder is dirty and the intents are gone, it has an unknown prefix of the writes.
//
// The store only reports which case it is. Replication decides whether the node's copies may serve.
type recovery struct {
	*shared
	*Recovered
	// changed has the notes to store or remove. They go in one commit at the end, so a recovery that is cut short by a
	// crash is simply repeated.
	changed map[string][]byte
}

// run reads what the folder has, works out what a crash has lost, and notes that this incarnation has begun.
func (r *recovery) run() (err error) {
	if err := r.readNotes(); err != nil {
		return err
	}
	if r.Folder == 0 {
		r.migrate()
	}
	if n := len(r.Incarnations); n > 0 && r.Incarnations[n-1].Kept == KeptNone {
		err = r.discardKeys()
	} else if n > 0 && r.Notes[dirtyNote] != nil {
		err = r.findUnsaved(&r.Incarnations[n-1])
	}
	if err != nil {
		return err
	}
	recent := slices.Clone(r.Incarnations[max(len(r.Incarnations)-recentIncarnations, 0):])
	r.Incarnations = slices.DeleteFunc(r.Incarnations, func(i Incarnation) bool {
		return !slices.Contains(recent, i) && (r.Map == nil || r.Map.Member(i.ID) == nil)
	})
	// The note says what a crash of this incarnation would leave. A clean stop replaces it.
	kept := KeptAll
	if r.config.Durability == None {
		kept = KeptNone
	}
	r.changed[incarnationsNote] = r.encodeIncarnations(r.table.Geometry().Incarnation, kept)
	r.changed[dirtyNote] = nil
	return r.disk.Commit(disk.Batch{Notes: r.changed})
}

// readNotes loads all notes, and decodes the store's own.
func (r *recovery) readNotes() (err error) {
	r.Notes, err = r.disk.Notes()
	if err != nil {
		return err
	}
	r.Incarnations = make([]Incarnation, len(r.Notes[incarnationsNote])/binary.Size(Incarnation{}))
	// Notes are checksummed, and one that is absent leaves its field zero.
	_, _ = binary.Decode(r.Notes[incarnationsNote], binary.LittleEndian, r.Incarnations)
	_, _ = binary.Decode(r.Notes[folderNote], binary.LittleEndian, &r.Folder)
	_, _ = binary.Decode(r.Notes[changesNote], binary.LittleEndian, &r.Changes)
	r.CrashedInFormat1 = r.Notes[format1CrashNote] != nil
	r.Unsaved = map[string]kvstore.Generation{}
	for name, note := range r.Notes {
		if key, found := strings.CutPrefix(name, unsavedPrefix); found {
			r.Unsaved[key] = kvstore.Generation(note)
		}
	}
	if encoded := r.Notes[mapNote]; encoded != nil {
		r.Map, err = r.Map.Update(encoded)
		if err != nil {
			return fmt.Errorf("%w: %w", disk.ErrDamaged, err)
		}
	}
	return nil
}

// migrate gives an identity to a folder that is new, or of format 1. After a crash that format promised only the flushed
// writes, and opened without an operator. So whatever it has kept counts as all.
func (r *recovery) migrate() {
	r.Folder = random.ID()
	r.changed[folderNote] = binary.LittleEndian.AppendUint64(nil, r.Folder)
	for i, previous := range r.Incarnations {
		if previous.Kept != KeptPrefix {
			continue
		}
		r.Incarnations[i].Kept = KeptAll
		if r.Map != nil && r.Map.Member(previous.ID) != nil {
			r.CrashedInFormat1 = true
			r.changed[format1CrashNote] = []byte{1}
		}
	}
}

// discardKeys empties a folder whose values may be older than writes that it never saw.
func (r *recovery) discardKeys() error {
	r.config.Logger.Warn("discarding the data folder's keys: the node crashed, and its durability was none")
	if err := r.disk.Discard(); err != nil {
		return err
	}
	for i := range r.Incarnations {
		r.Incarnations[i].Kept = KeptNone
	}
	clear(r.Unsaved)
	for name := range r.Notes {
		if name != mapNote && name != folderNote && name != changesNote && !strings.HasPrefix(name, ClusterNotes) {
			r.changed[name] = nil
			delete(r.Notes, name)
		}
	}
	return nil
}

// findUnsaved is for an incarnation that ended while its queue may have had acknowledged writes. Its intents name those,
// unless the machine has lost the intents too.
func (r *recovery) findUnsaved(last *Incarnation) error {
	intents, found, err := r.disk.ReadIntents(uint64(last.ID))
	if err != nil {
		return err
	}
	if !found || r.config.Boot == "" || string(r.Notes[dirtyNote]) != r.config.dirtyMark() {
		last.Kept = KeptPrefix
		r.config.Logger.Warn("the machine stopped while the node had writes that were not synced, so its copies may be behind")
		return nil
	}
	// In this order, the latest intent of a key is the one that counts.
	slices.SortFunc(intents, func(a, b disk.Intent) int { return cmp.Compare(a.Number, b.Number) })
	for _, intent := range intents {
		if intent.Number > r.Changes {
			r.Unsaved[intent.Key] = intent.Generation
			r.changed[UnsavedNote(intent.Key)] = intent.Generation[:]
		}
	}
	if n := len(r.Unsaved); n > 0 {
		r.config.Logger.Warn("the node crashed before it had saved its latest writes; it will look for them on the others", "keys", n)
	}
	return nil
}

// encodeIncarnations returns the note that lists the previous incarnations, and then the current one with what it keeps.
func (r *Recovered) encodeIncarnations(current uint64, kept Kept) []byte {
	all := append(slices.Clone(r.Incarnations), Incarnation{clustermap.NodeID(current), kept})
	encoded, _ := binary.Append(nil, binary.LittleEndian, all) // they have a fixed size
	return encoded
}
