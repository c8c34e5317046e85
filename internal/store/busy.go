package store

import (
	"errors"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

// A write that finds no room is refused in one of two ways. The store is full if waiting would
// not help. It is busy if the room is taken only for a while: by other transfers, or by values
// that a working disk has yet to save. A client repeats a write that was refused as busy.
//
// The node cannot simply wait until there is room. A replicated write holds memory on its
// primary while it needs some on its backups, and a stream holds memory while it needs more,
// so writes can wait for each other in a circle. A refusal makes one of them let go.

// need is one call's need for memory.
type need struct {
	// try makes one attempt, as [memtable.Table.Reserve] does.
	try func(insist bool) error
	// outlook says what to expect of later attempts. It is nil for a read, which is never refused as busy.
	outlook func() alloc.Outlook
}

// withRoom runs a request until it has room, or until it is clear that the store is full or busy.
func (s *Store) withRoom(w Wait, r need) error {
	err := s.searchRoom(w, r)
	if r.outlook == nil || !lacksMemory(err) {
		return err
	}
	outlook := r.outlook()
	if !s.mayFit(outlook) {
		return err
	}
	if outlook.Contended {
		return request.ErrBusy
	}
	// The holds that were in the way may have ended just after the last attempt.
	err = s.searchRoom(w, r)
	if lacksMemory(err) && s.busy(r) {
		return request.ErrBusy
	}
	return err
}

// lacksMemory reports whether err is a plain refusal for lack of memory, which blames neither the disk nor other transfers.
func lacksMemory(err error) bool {
	return err != nil && errors.Is(err, kvstore.ErrFull) && !errors.Is(err, request.ErrDiskBehind) && !errors.Is(err, request.ErrBusy)
}

// busy reports whether a write's request may find room once the transfers under way have ended.
func (s *Store) busy(r need) bool {
	outlook := r.outlook()
	return outlook.Contended && s.mayFit(outlook)
}

// mayFit reports whether the store could make enough room if no transfer were under way.
func (s *Store) mayFit(outlook alloc.Outlook) bool {
	if !outlook.Spans {
		return false
	}
	return s.disk != nil || outlook.Shortfall == 0 || outlook.Shortfall <= uint64(s.Counts().Evictable(""))
}

// pace tracks when the disk was last seen to have saved anything. It is guarded by the store's mu.
type pace struct {
	saved uint64
	seen  time.Time
}

// stuckAfter is how long a disk may save nothing before writes stop waiting for it. It is
// less than [MaxWait], so that one wait is enough to find that out.
const stuckAfter = MaxWait * 4 / 5

// diskIsWorking reports whether the disk has room and has saved something lately. It needs mu.
func (s *Store) diskIsWorking() bool {
	if s.pace.saved != s.journal.saved || s.pace.seen.IsZero() {
		s.pace = pace{saved: s.journal.saved, seen: time.Now()}
	}
	return s.journal.problem == nil && time.Since(s.pace.seen) < stuckAfter
}

// awaitSpilling is [Store.awaitDisk] for a call that needs memory. If its time runs out while
// the disk is working, it returns [request.ErrSpilling]. It needs mu, and lets go of it meanwhile.
func (s *Store) awaitSpilling(w Wait) error {
	wasWorking := s.diskIsWorking()
	err := s.awaitDisk(w)
	if wasWorking && errors.Is(err, request.ErrDiskBehind) && s.diskIsWorking() {
		return request.ErrSpilling
	}
	return err
}
