package store

import (
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// Change is a mutation with what the store needs to apply it. After [Store.Admit], it is applied or cancelled.
type Change struct {
	request.Mutation
	// Reservation is the memory that has the mutation's value. It is the store's once a put has been applied.
	Reservation Reservation
	// Old is what [Store.Stat] returned.
	Old Summary
	// Evicted marks a delete that no client asked for.
	Evicted bool
	// Notes reach the disk in the same commit as the change.
	Notes []Note
	// Urgent has [Store.ApplyDurably] sync it under any durability but none.
	Urgent bool

	// What Admit has set aside.
	quotas    []*tally
	diskBytes int64
}

// SetValue makes the first size bytes of a reservation the change's value, with the reservation's meta.
func (c *Change) SetValue(r Reservation, size int64) {
	c.Reservation, c.Value = r, r.Value[:size]
	c.Info.Size, c.Info.Meta = size, r.Meta
}

// HasValue reports whether the change has been given a value.
func (c *Change) HasValue() bool { return c.Reservation.ValueAddr != 0 }

// next describes the key's state after the change.
func (c *Change) next() Summary {
	if c.IsDelete() {
		return Summary{}
	}
	return summaryOf(kvstore.Entry{Key: c.Key, Info: c.Info})
}

func (c *Change) growth() int64 { return c.next().Payload - c.Old.Payload }

func diskCost(s memtable.Summary) int64 {
	if !s.Exists() {
		return 0
	}
	return disk.Cost(s.Payload, s.Size)
}

// Admit sets room aside for a change: on the disk, and as a primary in its quotas. It may return an [LimitError] or [ErrQuotaUnknown].
func (s *Store) Admit(w Wait, c *Change, primary bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.config.Durability != None && w.Allowed() {
		s.remeasure()
	}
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

// Cancel undoes Admit.
func (s *Store) Cancel(c *Change) {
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
	s.stage(c, false)
	s.publish(c, false)
}

// ApplyDurably is Apply, except that [Store.PrepareAck] comes first, so that nobody reads what a crash would silently
// undo. ctx is the node's: after its end the changes may yet reach the disk, and their rooms are still the caller's.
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
		s.journal.staged[c.Key] = c.next()
	}
	s.mu.Unlock()
	if err := s.secure(ctx, syncs); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range changes {
		delete(s.journal.staged, c.Key)
		s.publish(c, s.journal.unsaved[c.Key] == nil)
	}
	s.journal.announce()
	return nil
}

// stage counts a change, and sends it on its way to the disk. awaited is as in [entry].
func (s *Store) stage(c *Change, awaited bool) {
	s.withdraw(c)
	next := c.next()
	if !next.Exists() && !c.Old.Exists() {
		s.enqueueNotes(c.Notes)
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
	e := &entry{Update: disk.Update{Mutation: request.Mutation{Key: c.Key}, Fresh: queued == nil && !c.Old.Exists()}, notes: c.Notes, awaited: awaited}
	if s.config.Durability != None && next.Exists() {
		s.enqueueValue(e, s.table.PinReservation(&c.Reservation, c.Info))
	} else if s.config.Durability != None || s.willBeOnDisk(c, queued) {
		s.journal.enqueue(e)
	} else {
		s.enqueueNotes(c.Notes)
	}
}

func (s *Store) enqueueNotes(notes []Note) {
	if s.disk != nil && len(notes) > 0 {
		first := disk.Update{Mutation: request.Mutation{Key: notes[0].Name, Value: notes[0].Value}}
		s.journal.enqueue(&entry{Update: first, note: true, notes: notes[1:]})
	}
}

// willBeOnDisk reports whether the old value has been spilled, or is about to be.
func (s *Store) willBeOnDisk(c *Change, queued *entry) bool {
	if queued != nil {
		return !queued.deletes()
	}
	old, presence := s.table.Stat(c.Key)
	return old.Saved || presence != memtable.Resident && c.Old.Exists()
}

func (s *Store) publish(c *Change, saved bool) {
	if c.IsDelete() {
		s.table.Delete(c.Key, c.Evicted)
	} else {
		s.table.Commit(&c.Reservation, &c.Info, saved)
	}
	s.tellWaiters(c.Key)
}
