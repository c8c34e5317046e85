package store

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// scrubNoteBytes is how much is checked between two notes of where the scrub stands.
const scrubNoteBytes = 1 << 30

// Scrub checks the values on the disk against their checksums, to the end of the keys. The first
// call goes on where the last run stopped. It calls pace after each read, and damaged for each value
// that is bad and that memory does not have. One that memory has is saved again. It is for one goroutine.
func (s *Store) Scrub(ctx context.Context, pace func(bytes int64), damaged func(key string, generation kvstore.Generation)) error {
	if s.disk == nil {
		return nil
	}
	noted := s.scrubbed.Load()
	for ctx.Err() == nil {
		keys, next, err := s.savedKeys(s.scrubHand)
		if err != nil {
			s.scrubHand = ""
			return s.explainListing(err)
		}
		for _, key := range keys {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			s.scrubKey(ctx, key, pace, damaged)
		}
		s.scrubHand = next
		if s.scrubbed.Load()-noted >= scrubNoteBytes || next == "" && s.scrubNoted {
			noted, s.scrubNoted = s.scrubbed.Load(), next != ""
			s.Note(scrubNote, []byte(next))
		}
		if next == "" {
			break
		}
	}
	return ctx.Err()
}

// scrubPage is how many keys one cursor reads. A cursor keeps old files alive, so none is open while the scrub rests.
const scrubPage = 256

func (s *Store) savedKeys(from string) (keys []string, next string, err error) {
	cursor := s.disk.NewCursor()
	for valid := cursor.Seek(from); valid; valid = cursor.Next() {
		if len(keys) == scrubPage {
			next = cursor.Entry().Key
			break
		}
		keys = append(keys, cursor.Entry().Key)
	}
	return keys, next, cursor.Close()
}

func (s *Store) scrubKey(ctx context.Context, key string, pace func(int64), damaged func(string, kvstore.Generation)) {
	entry, found, _ := s.disk.Get(key) // the next cursor meets any damage
	if !found {
		return
	}
	err := s.disk.Verify(&entry, func(bytes int64) bool {
		s.scrubbed.Add(uint64(bytes))
		pace(bytes)
		return ctx.Err() == nil
	})
	if !errors.Is(err, disk.ErrDamaged) {
		return
	}
	// A value that has been replaced meanwhile only looks damaged.
	if now, _, _ := s.disk.Get(key); !now.SameValue(&entry) {
		return
	}
	_ = s.explain(err)
	if !s.saveAgain(key) {
		damaged(key, entry.Info.Generation)
	}
}

// saveAgain reports whether the disk is about to get a good value for a key, from memory.
func (s *Store) saveAgain(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, staged := s.journal.staged[key]
	if staged || s.journal.unsaved[key] != nil {
		return true
	}
	pinned, presence := s.table.Pin(key, false)
	if presence != memtable.Resident {
		return false
	}
	s.enqueueValue(&entry{Update: disk.Update{Mutation: request.Mutation{Key: key}}}, pinned)
	return true
}
