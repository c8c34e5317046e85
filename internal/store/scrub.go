package store

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	// scrubNoteBytes is how much is checked between two notes of the scrub's position.
	scrubNoteBytes = 1 << 30
	// scrubPage is how many keys one cursor reads. A cursor keeps old files alive, so none is open while the scrub pauses.
	scrubPage = 256
)

// scrubber is the state of the scrub. It belongs to the one goroutine that calls [Store.Scrub].
type scrubber struct {
	*shared
	// cursor is the key at which the scrub goes on.
	cursor string
	// noted is whether the disk has a note of a position, which must be reset when the pass ends.
	noted bool
}

// Scrub checks the values on the disk against their checksums, up to the last key. The first call goes on where the
// previous incarnation stopped. It calls pace after each read. A damaged value that is resident is saved again, and any
// other is passed to damaged. Only one goroutine may call it.
func (s *Store) Scrub(ctx context.Context, pace func(bytes int64), damaged func(key string, generation kvstore.Generation)) error {
	if s.disk == nil {
		return nil
	}
	scrub, notedAt := &s.scrubber, s.scrubbedBytes.Load()
	for ctx.Err() == nil {
		var page kvstore.Page
		cursor := s.disk.NewCursor()
		next := request.ListPage(cursor, kvstore.Query{Start: scrub.cursor, Limit: scrubPage}, keepAll, collect(&page))
		if err := cursor.Close(); err != nil {
			scrub.cursor = ""
			return s.entryReadFailed(err)
		}
		for _, e := range page.Entries {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			scrub.check(ctx, e.Key, pace, damaged)
		}
		scrub.cursor = next
		if s.scrubbedBytes.Load()-notedAt >= scrubNoteBytes || next == "" && scrub.noted {
			notedAt, scrub.noted = s.scrubbedBytes.Load(), next != ""
			s.Note(scrubNote, []byte(next))
		}
		if next == "" {
			break
		}
	}
	return ctx.Err()
}

// check verifies the value of one key.
func (s *scrubber) check(ctx context.Context, key string, pace func(int64), damaged func(string, kvstore.Generation)) {
	stored, found, _ := s.disk.Get(key) // the next cursor meets any damage
	if !found {
		return
	}
	err := s.disk.Verify(&stored, func(bytes int64) bool {
		s.scrubbedBytes.Add(uint64(bytes))
		pace(bytes)
		return ctx.Err() == nil
	})
	if !errors.Is(err, disk.ErrDamaged) {
		return
	}
	// A value that has been replaced meanwhile only looks damaged.
	if now, _, _ := s.disk.Get(key); !now.SameValue(&stored) {
		return
	}
	_ = s.readFailed(err)
	if repairing := s.saveAgain(key); !repairing {
		damaged(key, stored.Info.Generation)
	}
}

// saveAgain queues key's resident value, unless a change of the key is under way. It reports whether the damaged value
// is about to be replaced in either way.
func (s *scrubber) saveAgain(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queue.isStaged(key) || s.queue.unsaved[key] != nil {
		return true
	}
	return s.queue.enqueueResident(new(entry), key)
}
