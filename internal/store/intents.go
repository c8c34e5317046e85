package store

import (
	"context"
	"sync"

	"github.com/remotedram/remotedram/internal/store/disk"
)

// intentLog lets a write be acknowledged before it is synced. The next incarnation must never take the folder for
// complete if it is not, and two things see to that:
//
//   - Before the first such write is acknowledged, a synced note marks the folder as dirty. The note is removed once the
//     queue has been empty for a second, and by a client's flush.
//   - Before each such write is acknowledged, an intent names its key. Intents are written but never synced, so they
//     cost one system call for all the writes that wait at the time.
//
// After a crash of the process the kernel still has the intents, and they say exactly which keys are behind. After a
// crash of the machine only the note is left, and any key may be behind. The note has [Config.Boot], which is how
// [recovery.findUnsaved] tells the two cases apart.
type intentLog struct {
	// shared is not embedded here, so that its lock cannot be mistaken for the one below.
	shared *shared

	// mu guards the rest. It is taken before the store's lock, and is held while the disk is used.
	mu sync.Mutex
	// dirty is whether the folder has the note.
	dirty bool
	// covered counts the queue's entries that have intents, or need none.
	covered uint64
	// batch is kept only to reuse its memory.
	batch []disk.Intent
}

// dirtyMark returns the content of the dirty note. It is never empty.
func (c *Config) dirtyMark() string { return "boot " + c.Boot }

// PrepareAck returns once the changes that have been applied so far may be acknowledged. Depending on the durability,
// they are then synced or have intents. alone says that no other node has them.
func (s *Store) PrepareAck(ctx context.Context, alone bool) error {
	if s.config.Durability == None {
		return nil
	}
	return s.intents.prepareAck(ctx, s.config.Durability.Syncs(alone))
}

// Checkpoint is [Store.Flush] for a client. If no write has followed, a power cut after it leaves no doubt about any key.
func (s *Store) Checkpoint(ctx context.Context) error {
	err := s.Flush(ctx)
	if err == nil && s.disk != nil {
		s.intents.markClean()
	}
	return err
}

// prepareAck gives the queued changes intents or, with syncs, waits until they are synced. A change that is synced needs
// no intent, so a sync also makes up for intents that could not be written.
func (l *intentLog) prepareAck(ctx context.Context, syncs bool) error {
	if !syncs {
		if err := l.write(); err == nil {
			return nil
		}
	}
	return l.shared.queue.flush(ctx)
}

// write covers every change in the queue. One write serves all who have waited for the lock meanwhile.
func (l *intentLog) write() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	s, q := l.shared, &l.shared.queue
	s.mu.Lock()
	uncovered, queued := q.entries[max(l.covered, q.saved)-q.saved:], q.queued()
	s.mu.Unlock()

	l.batch = l.batch[:0]
	for _, e := range uncovered {
		if !e.isNote && !e.syncs {
			l.batch = append(l.batch, disk.Intent{Number: e.number, Key: e.Key, Generation: e.Info.Generation})
		}
	}
	if len(l.batch) == 0 {
		return nil
	}
	err := s.disk.WriteIntents(l.batch, q.savedChanges.Load())
	if err == nil && !l.dirty {
		err = s.disk.SyncNotes(map[string][]byte{dirtyNote: []byte(s.config.dirtyMark())})
	}
	if err == nil {
		l.dirty, l.covered = true, queued
	}
	return err
}

// markClean removes the dirty note, if the folder has every change.
func (l *intentLog) markClean() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shared.mu.Lock()
	complete := l.shared.queue.changes == l.shared.queue.savedChanges.Load()
	l.shared.mu.Unlock()
	if l.dirty && complete {
		l.dirty = false
		_ = l.shared.disk.SyncNotes(map[string][]byte{dirtyNote: nil}) // a note that stays only causes needless doubt
	}
}
