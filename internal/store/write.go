package store

import (
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/store/quota"
)

// A write takes these steps. The caller serializes steps 2 to 4 for each key.
//
//  1. [Store.Reserve] finds memory for the value, and the caller fills it. A delete skips this.
//  2. [Store.Stat] describes the old value, against which the caller checks the write's condition.
//  3. [Store.Admit] sets disk space and quota aside. This is the last step that can refuse the write, so a primary
//     takes it before it sends the write to its backups.
//  4. [Store.Apply] or [Store.ApplyDurably] carries the write out, or [Store.Cancel] gives back what was set aside.
//
// Applying has two halves. To stage a change is to count it and queue it for the disk. To publish it is to make it
// readable. Apply does both in one step, and ApplyDurably waits for the disk in between.

// Change is a mutation with what the store needs to apply it.
type Change struct {
	request.Mutation
	// Reservation is the memory that has the mutation's value. The store owns it once a put has been applied.
	Reservation Reservation
	// Old is what [Store.Stat] returned.
	Old Summary
	// Evicted marks a delete that no client asked for.
	Evicted bool
	// Notes reach the disk in the same commit as the change.
	Notes []Note
	// Urgent has [Store.ApplyDurably] sync the change under any durability but [None].
	Urgent bool

	// These are what Admit has set aside.
	quota     quota.Promise
	diskBytes int64
}

// SetValue makes the first size bytes of a reservation the change's value, with the reservation's meta.
func (c *Change) SetValue(r Reservation, size int64) {
	c.Reservation, c.Value = r, r.Value[:size]
	c.Info.Size, c.Info.Meta = size, r.Meta
}

// HasValue reports whether the change has been given a value.
func (c *Change) HasValue() bool { return c.Reservation.ValueAddr != 0 }

// next describes the key's state after the change. Its payload counts Info.Meta, which SetValue has made the reservation's.
func (c *Change) next() Summary {
	if c.IsDelete() {
		return Summary{}
	}
	return memtable.Summarize(c.Key, &c.Info)
}

// release gives back what Admit has set aside. It needs the store's lock.
func (c *Change) release(budget *diskBudget) {
	c.quota.Release()
	budget.promised -= c.diskBytes
	c.diskBytes = 0
}

// Admit sets disk space aside for a change and, on its primary, quota. It waits while the write queue is full.
// It may return a [LimitError] or [ErrQuotaUnknown]. If it succeeds, the caller must apply or cancel the change.
func (s *Store) Admit(w Wait, c *Change, primary bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.config.Durability != None && w.Allowed() {
		s.budget.remeasureUnlocking()
	}
	if s.disk != nil {
		for s.queue.full() {
			if err := s.queue.waitUnlocking(w); err != nil {
				return err
			}
		}
		if err := s.budget.promise(c); err != nil {
			return err
		}
	}
	if !primary {
		return nil
	}
	err := s.ledger.Promise(&c.quota, c.Key, c.Old.Payload, c.next().Payload)
	if err != nil {
		c.release(&s.budget)
	}
	return err
}

// Cancel undoes [Store.Admit]. The caller still owns the change's reservation.
func (s *Store) Cancel(c *Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.release(&s.budget)
}

// Apply makes a change readable at once. The caller must call [Store.PrepareAck] before it acknowledges the change.
func (s *Store) Apply(c *Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stage(c, false)
	s.publish(c, false)
}

// ApplyDurably is like [Store.Apply], but does the work of [Store.PrepareAck] first, so that nobody reads what a crash
// would silently undo. alone says that no other node has the changes.
//
// ctx must last as long as the node. After an error the changes may yet reach the disk, and the caller still owns their
// reservations.
func (s *Store) ApplyDurably(ctx context.Context, changes []*Change, alone bool) error {
	if s.config.Durability == None || len(changes) == 0 {
		for _, c := range changes {
			s.Apply(c)
		}
		return nil
	}
	syncs := s.config.Durability.Syncs(alone) || slices.ContainsFunc(changes, func(c *Change) bool { return c.Urgent })
	s.mu.Lock()
	for _, c := range changes {
		s.stage(c, syncs)
		s.queue.staged[c.Key] = c.next()
	}
	s.mu.Unlock()
	if err := s.intents.prepareAck(ctx, syncs); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range changes {
		delete(s.queue.staged, c.Key)
		// If the commit came first, it found no record to mark as saved. Otherwise it will mark the one published here.
		s.publish(c, s.queue.unsaved[c.Key] == nil)
	}
	s.queue.progress.Notify() // cold reads wait for staged keys
	return nil
}

// stage counts a change, and queues it for the disk. syncs says that nobody will read or acknowledge the change before
// it is synced. It needs mu.
func (s *Store) stage(c *Change, syncs bool) {
	c.release(&s.budget)
	next := c.next()
	if !next.Exists() && !c.Old.Exists() {
		// A delete of a key that has no value leaves only its notes.
		s.queue.enqueueNotes(c.Notes)
		return
	}
	s.ledger.Account(c.Key, &c.Old, &next)
	if s.disk != nil {
		s.budget.account(&c.Old, &next)
		s.cold.invalidate(c.Key)
		s.queue.enqueueChange(c, syncs)
	}
}

// publish makes a staged change readable, and tells the key's waiters. saved says that the disk has it. It needs mu.
func (s *Store) publish(c *Change, saved bool) {
	if c.IsDelete() {
		s.table.Delete(c.Key, c.Evicted)
	} else {
		s.table.Commit(&c.Reservation, &c.Info, saved)
	}
	for changed := range s.waiters[c.Key] {
		(*changed)()
	}
	delete(s.waiters, c.Key)
}
