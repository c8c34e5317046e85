package tier

import (
	"context"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/tier/disk"
	"github.com/remotedram/remotedram/kvstore"
)

// Change is a put or a delete. After [Store.Admit], it is applied or withdrawn.
type Change struct {
	Key string
	// Old is what [Store.Stat] returned.
	Old engine.Summary
	// Info describes the first bytes of Room, but for their Meta. With a zero generation it is a delete, and has no Room.
	Info kvstore.Info
	Room engine.Reservation
	// Evicted marks a delete that no client asked for.
	Evicted bool

	// What Admit has set aside.
	quotas    []*tally
	diskBytes int64
}

func (c *Change) next() engine.Summary {
	if c.Info.Generation == (kvstore.Generation{}) {
		return engine.Summary{}
	}
	return engine.Summary{Info: c.Info, Payload: int64(len(c.Key)+len(c.Room.Meta)) + c.Info.Size}
}

func (c *Change) growth() int64 { return c.next().Payload - c.Old.Payload }

func diskCost(s engine.Summary) int64 {
	if !s.Exists() {
		return 0
	}
	return disk.Cost(s.Payload, s.Size)
}

// Admit sets room aside for a change: on the disk, and as a primary in its quotas. It may return an [Excess] or [ErrUnheard].
func (s *Store) Admit(w Wait, c *Change, primary bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.disk != nil && s.journal.full() {
		if err := s.awaitDisk(w); err != nil {
			return err
		}
	}
	if s.disk != nil {
		if err := s.budget.promise(c); err != nil {
			return err
		}
	}
	if primary {
		if err := s.ledger.promise(c); err != nil {
			s.withdraw(c)
			return err
		}
	}
	return nil
}

// Withdraw undoes Admit.
func (s *Store) Withdraw(c *Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.withdraw(c)
}

func (s *Store) withdraw(c *Change) {
	for _, t := range c.quotas {
		t.promised -= c.growth()
	}
	s.budget.promised -= c.diskBytes
	c.quotas, c.diskBytes = nil, 0
}

// Apply makes a change readable at once. Its Room is the store's from then on.
func (s *Store) Apply(c *Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stage(c)
	s.publish(c, false)
}

// Syncs reports whether a write may be acknowledged only after a [Store.Flush].
func (s *Store) Syncs() bool { return s.config.Durability == Sync }

// ApplyDurably is Apply, except that a store that syncs does so first, so that nobody reads what a crash
// would undo. ctx is the node's: after its end the changes may yet reach the disk, and their rooms are still the caller's.
func (s *Store) ApplyDurably(ctx context.Context, changes []*Change) error {
	if !s.Syncs() {
		for _, c := range changes {
			s.Apply(c)
		}
		return nil
	} else if len(changes) == 0 {
		return nil
	}
	s.mu.Lock()
	for _, c := range changes {
		s.stage(c)
		s.journal.staged[c.Key] = c.next()
	}
	s.mu.Unlock()
	if err := s.Flush(ctx); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range changes {
		delete(s.journal.staged, c.Key)
		s.publish(c, true)
	}
	s.journal.announce()
	return nil
}

// stage counts a change, and sends it on its way to the disk.
func (s *Store) stage(c *Change) {
	s.withdraw(c)
	next := c.next()
	if !next.Exists() && !c.Old.Exists() {
		return
	}
	if s.ledger.account(c.Key, c.Old, next); s.disk == nil {
		return
	}
	s.budget.account(c.Old, next)
	if watched := s.watches[c.Key]; watched != nil {
		watched.changes++
	}
	queued := s.journal.unsaved[c.Key]
	e := &entry{Update: disk.Update{Key: c.Key, Fresh: queued == nil && !c.Old.Exists()}}
	if s.config.Durability != None && next.Exists() {
		s.enqueueValue(e, s.engine.Keep(&c.Room, c.Info))
	} else if s.config.Durability != None || s.willBeOnDisk(c, queued) {
		s.journal.enqueue(e)
	}
}

// willBeOnDisk reports whether the old value has been spilled, or is about to be.
func (s *Store) willBeOnDisk(c *Change, queued *entry) bool {
	if queued != nil {
		return !queued.deletes()
	}
	old, presence := s.engine.Stat(c.Key)
	return old.Saved || presence != engine.Resident && c.Old.Exists()
}

func (s *Store) publish(c *Change, saved bool) {
	if c.Info.Generation == (kvstore.Generation{}) {
		s.engine.Delete(c.Key, c.Evicted)
	} else {
		s.engine.Commit(&c.Room, &c.Info, saved)
	}
	s.tellWaiters(c.Key)
}
