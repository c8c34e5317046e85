package simulation

import (
	"bytes"
	"context"
	"encoding/binary"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// folder is what a disk has. It keeps the promises of package store, whose own tests hold the real disk to them.
type folder struct {
	id, changes  uint64
	values       map[string]saved
	notes        map[string][]byte
	incarnations []store.Incarnation
	m            *clustermap.Map
	// dirty says that a write may have been acknowledged before it was saved. intents name those, until the power is cut.
	dirty   bool
	intents []entry
}

type saved struct {
	info    kvstore.Info
	value   []byte
	damaged bool
}

func (s saved) number() uint64 { return binary.LittleEndian.Uint64(s.value) }

// entry is a change of a key, notes or a map, on its way to the folder.
type entry struct {
	// change counts the folder's changes of keys, and is 0 if the entry is none.
	change uint64
	key    string
	// awaited means that it is synced before anybody sees it, and so gets no intent.
	awaited bool
	saved
	notes []store.Note
	m     *clustermap.Map
}

func newFolder(id uint64) *folder {
	return &folder{id: id, values: map[string]saved{}, notes: map[string][]byte{}}
}

func (f *folder) clone() *folder {
	clone := *f
	clone.values, clone.notes, clone.incarnations, clone.intents = maps.Clone(f.values), maps.Clone(f.notes), slices.Clone(f.incarnations), slices.Clone(f.intents)
	return &clone
}

func (f *folder) save(e entry) {
	if e.m != nil {
		f.m = e.m
	}
	if e.change != 0 {
		f.changes, f.values[e.key] = e.change, e.saved
	}
	if e.change != 0 && e.value == nil {
		delete(f.values, e.key)
	}
	for _, note := range e.notes {
		f.notes[note.Name] = note.Value
		if note.Value == nil {
			delete(f.notes, note.Name)
		}
	}
}

// cutPower loses what only the kernel had.
func (f *folder) cutPower() {
	if f.dirty {
		f.incarnations[len(f.incarnations)-1].Kept = store.KeptPrefix
	}
	f.intents = nil
}

// open begins an incarnation, and returns what the earlier ones have left.
func (f *folder) open(id clustermap.NodeID) store.Recovered {
	for _, intent := range f.intents {
		if intent.change > f.changes {
			f.notes[store.UnsavedNote(intent.key)] = bytes.Clone(intent.info.Generation[:])
		}
	}
	recovered := store.Recovered{Folder: f.id, Changes: f.changes, Incarnations: slices.Clone(f.incarnations), Map: f.m, Notes: maps.Clone(f.notes), Unsaved: map[string]kvstore.Generation{}}
	for name, note := range f.notes {
		if key, found := strings.CutPrefix(name, store.UnsavedNote("")); found {
			recovered.Unsaved[key] = kvstore.Generation(note)
		}
	}
	f.dirty, f.intents, f.incarnations = false, nil, append(f.incarnations, store.Incarnation{ID: id, Kept: store.KeptAll})
	return recovered
}

// fakeStore is a real store in memory, with a simulated disk behind it unless folder is nil.
type fakeStore struct {
	*store.Store
	table      *memtable.Table
	host       *host
	folder     *folder
	durability store.Durability
	queue      []entry
	// queued and committed count entries, and covered those that have intents or need none.
	queued, committed, covered int
	changes                    uint64
	// damaged has the generation of each value that cannot be read.
	damaged map[string]kvstore.Generation
	// The disk does nothing from hungAt until hungUntil.
	hungAt, hungUntil time.Duration
	work              signal
	// onValue is told of each value that is about to be stored, and onEviction of each that is about to be evicted.
	onValue    func(kvstore.Generation, []byte)
	onEviction func(kvstore.Generation)
	// flushes are raised after each commit.
	flushes []*signal
}

func newStore(h *host, memory int, f *folder, durability store.Durability) *fakeStore {
	e := memtable.New(make([]byte, memory))
	s := &fakeStore{Store: store.New(e), table: e, host: h, folder: f, damaged: map[string]kvstore.Generation{}}
	if f == nil {
		return s
	}
	s.durability, s.changes = durability, f.changes
	for _, key := range slices.Sorted(maps.Keys(f.values)) {
		v := f.values[key]
		reservation, err := e.Reserve(key, uint64(len(v.value)), nil, memtable.Attempt{Last: true, MayWait: true})
		if err != nil {
			panic(err)
		}
		copy(reservation.Value, v.value)
		e.Commit(&reservation, &v.info, false)
		if v.damaged {
			s.damaged[key] = v.info.Generation
		}
	}
	h.start(s.save)
	return s
}

// save commits any prefix of the queue at a time, and is in no hurry unless somebody waits.
func (s *fakeStore) save() {
	for h := s.host; ; {
		if len(s.queue) == 0 && !s.work.await(h, lease) {
			s.markClean()
		}
		if len(s.flushes) == 0 {
			s.work.await(h, h.between(0, 200*time.Millisecond))
		}
		h.wait(max(h.between(0, 3*time.Millisecond), s.hungUntil-h.now))
		if len(s.queue) > 0 {
			s.commit(max(1+h.random.IntN(len(s.queue)), len(s.queue)*h.random.IntN(2)))
		}
	}
}

func (s *fakeStore) commit(entries int) {
	for _, e := range s.queue[:entries] {
		s.folder.save(e)
	}
	s.queue, s.committed = s.queue[entries:], s.committed+entries
	s.folder.intents = slices.DeleteFunc(s.folder.intents, func(e entry) bool { return e.change <= s.folder.changes })
	for _, flush := range s.flushes {
		flush.raise(s.host)
	}
	s.flushes = nil
}

func (s *fakeStore) markClean() {
	if s.folder.changes == s.changes {
		s.folder.dirty = false
	}
}

func (s *fakeStore) enqueue(e entry) {
	if s.folder == nil {
		return
	}
	s.queue, s.queued = append(s.queue, e), s.queued+1
	if len(s.queue) == 1 {
		s.work.raise(s.host)
	}
}

func (s *fakeStore) stage(c *store.Change, awaited bool) {
	e := entry{key: c.Key, awaited: awaited, notes: slices.Clone(c.Notes)}
	if c.Info.Generation != (kvstore.Generation{}) {
		e.saved = saved{info: c.Info, value: bytes.Clone(c.Reservation.Value[:c.Info.Size])}
		s.onValue(c.Info.Generation, e.value)
	}
	if e.value != nil || c.Old.Exists() {
		s.changes++
		e.change = s.changes
	}
	s.enqueue(e)
}

func (s *fakeStore) publish(c *store.Change) {
	delete(s.damaged, c.Key)
	s.Store.Apply(c)
}

// Admit sees an eviction before any follower does. It may take effect on those alone, if the node dies.
func (s *fakeStore) Admit(w store.Wait, c *store.Change, asPrimary bool) error {
	if c.Evicted {
		s.onEviction(c.Old.Generation)
	}
	return s.Store.Admit(w, c, asPrimary)
}

func (s *fakeStore) Apply(c *store.Change) {
	s.stage(c, false)
	s.publish(c)
}

func (s *fakeStore) ApplyDurably(ctx context.Context, changes []*store.Change, alone bool) error {
	syncs := s.durability.Syncs(alone) || slices.ContainsFunc(changes, func(c *store.Change) bool { return c.Urgent })
	for _, c := range changes {
		s.stage(c, syncs)
	}
	if syncs {
		_ = s.Flush(ctx) // it never fails
	}
	err := s.PrepareAck(ctx, false)
	for _, c := range changes {
		s.publish(c)
	}
	return err
}

func (s *fakeStore) PrepareAck(ctx context.Context, alone bool) error {
	if s.durability == store.None || s.durability.Syncs(alone) {
		return s.Flush(ctx)
	}
	for _, e := range s.queue[max(s.covered-s.committed, 0):] {
		if e.change != 0 && !e.awaited {
			s.folder.intents, s.folder.dirty = append(s.folder.intents, e), true
		}
	}
	s.covered = s.queued
	return nil
}

func (s *fakeStore) Flush(context.Context) error {
	for last := s.queued; s.committed < last; {
		var done signal
		s.flushes = append(s.flushes, &done)
		s.work.raise(s.host)
		done.await(s.host, time.Minute)
	}
	return nil
}

func (s *fakeStore) Pin(w store.Wait, key string, want store.ReadSpec) (memtable.Pinned, error) {
	if _, damaged := s.damaged[key]; damaged {
		return memtable.Pinned{}, kvstore.ErrDataLost
	}
	return s.Store.Pin(w, key, want)
}

// damage spoils a key's value, if the disk has its latest. It then returns that.
func (s *fakeStore) damage(key string) (v saved, spoiled bool) {
	v = s.folder.values[key]
	current, _ := s.Stat(store.Wait{}, key)
	if !current.Exists() || current.Generation != v.info.Generation || slices.ContainsFunc(s.queue, func(e entry) bool { return e.key == key }) {
		return v, false
	}
	v.damaged = true
	s.folder.values[key], s.damaged[key] = v, v.info.Generation
	return v, true
}

func (s *fakeStore) SetMap(self clustermap.NodeID, m *clustermap.Map) {
	s.Store.SetMap(self, m)
	s.enqueue(entry{m: m})
}

func (s *fakeStore) Note(name string, note []byte) {
	s.enqueue(entry{notes: []store.Note{{Name: name, Value: note}}})
}

func (s *fakeStore) Durability() store.Durability { return s.durability }

func (s *fakeStore) SavedChanges() uint64 {
	if s.folder == nil {
		return 0
	}
	return s.folder.changes
}

func (s *fakeStore) Stuck() time.Duration {
	if s.host.now >= s.hungUntil || len(s.queue) == 0 {
		return 0
	}
	return s.host.now - s.hungAt
}
