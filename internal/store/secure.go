package store

import (
	"context"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/store/disk"
)

// A write may be acknowledged before it is synced, but the next run must never take the folder
// for complete if it is not. Two things see to that:
//
//   - Before the first such write, a synced note marks the folder as dirty. The note is removed
//     once the queue has been empty for a moment, and by a client's flush.
//   - Before each, an intent names its key. After a crash of the process, the intents say exactly
//     which keys are behind. After one of the machine only the note is left, and any key may be.

// intentLog is the state of both.
type intentLog struct {
	// mu is taken before the store's, and is held while the disk is used.
	mu    sync.Mutex
	dirty bool
	// covered counts the journal's entries that have intents, or need none.
	covered uint64
	batch   []disk.Intent
}

// dirtyMark is the content of the note. It is never empty.
func (s *Store) dirtyMark() string { return "boot " + s.config.Boot }

// Durability returns [None] for a store without a disk.
func (s *Store) Durability() Durability { return s.config.Durability }

// Syncs reports whether a write is synced before it is acknowledged. alone says that no other node has it.
func (d Durability) Syncs(alone bool) bool { return d == Sync || d == Replicated && alone }

// PrepareAck returns once the changes that have been applied so far may be acknowledged.
// alone says that no other node has them.
func (s *Store) PrepareAck(ctx context.Context, alone bool) error {
	if s.config.Durability == None {
		return nil
	}
	return s.secure(ctx, s.config.Durability.Syncs(alone))
}

func (s *Store) secure(ctx context.Context, syncs bool) error {
	// A change that is synced needs no intent, so a sync also makes up for one that could not be written.
	if syncs || s.writeIntents() != nil {
		return s.Flush(ctx)
	}
	return nil
}

// writeIntents covers every change in the queue. One write serves all who have waited for the lock meanwhile.
func (s *Store) writeIntents() error {
	log := &s.intents
	log.mu.Lock()
	defer log.mu.Unlock()
	s.mu.Lock()
	j := &s.journal
	uncovered, queued := j.queue[max(log.covered, j.saved)-j.saved:], j.queued
	s.mu.Unlock()

	log.batch = log.batch[:0]
	for _, e := range uncovered {
		if !e.note && !e.awaited {
			log.batch = append(log.batch, disk.Intent{Number: e.number, Key: e.Key, Generation: e.Info.Generation})
		}
	}
	if len(log.batch) == 0 {
		return nil
	}
	if err := s.disk.WriteIntents(log.batch, s.savedChanges.Load()); err != nil {
		return err
	}
	if !log.dirty {
		if err := s.disk.SyncNotes(map[string][]byte{dirtyNote: []byte(s.dirtyMark())}); err != nil {
			return err
		}
		log.dirty = true
	}
	log.covered = queued
	return nil
}

// markClean removes the note, if the folder has every change.
func (s *Store) markClean() {
	log := &s.intents
	log.mu.Lock()
	defer log.mu.Unlock()
	s.mu.Lock()
	complete := s.journal.changes == s.savedChanges.Load()
	s.mu.Unlock()
	if log.dirty && complete {
		log.dirty = false
		_ = s.disk.SyncNotes(map[string][]byte{dirtyNote: nil}) // a note that stays claims too little, which is safe
	}
}

// Checkpoint is [Store.Flush] for a client. If no write has followed, a power cut after it leaves no doubt about any key.
func (s *Store) Checkpoint(ctx context.Context) error {
	if s.disk == nil {
		return nil
	}
	if err := s.Flush(ctx); err != nil {
		return err
	}
	s.markClean()
	return nil
}

// SyncNotes is [Store.Note] for notes that need no order with the changes. It returns once they are synced.
func (s *Store) SyncNotes(notes map[string][]byte) error {
	if s.disk == nil {
		return nil
	}
	return s.disk.SyncNotes(notes)
}

// SavedChanges returns how many changes of keys the folder has had, in all its runs.
func (s *Store) SavedChanges() uint64 { return s.savedChanges.Load() }

// Stuck returns for how long the disk has had work and has finished none of it.
func (s *Store) Stuck() time.Duration {
	if s.disk == nil {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.journal.problem != nil {
		return time.Since(s.journal.problemSince)
	}
	return s.disk.Stuck()
}
