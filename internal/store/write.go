package store

import (
	"context"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/store/quota"
	"github.com/remotedram/remotedram/kvstore"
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
	// Credit is by how much the change may pass a quota.
	Credit int64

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

// Admit sets disk space aside for a change and, on its primary, quota. It waits while the write queue is full.
// It may return a [LimitError] or [ErrQuotaUnknown]. If it succeeds, the caller must apply or cancel the change.
func (s *Store) Admit(w Wait, c *Change, primary bool) error {
	if s.disk != nil {
		if err := s.admitToDisk(w, c, primary); err != nil {
			return err
		}
	}
	if !primary || c.IsDelete() {
		return nil
	}
	err := s.ledger.Promise(&c.quota, c.Key, c.Old.Payload, request.Payload(c.Key, &c.Info), c.Credit)
	if err != nil {
		s.Cancel(c)
	}
	return err
}

// admitToDisk is the part of Admit for a store with a disk. It takes mu only if the queue is empty or full.
func (s *Store) admitToDisk(w Wait, c *Change, primary bool) error {
	if s.config.Durability != None && (w.Allowed() || primary) {
		if err := s.budget.remeasure(w); err != nil {
			return err
		}
	}
	if s.queue.full() {
		if err := s.queue.waitForRoom(w); err != nil {
			return err
		}
	}
	return s.budget.promise(c)
}

// Cancel undoes [Store.Admit]. The caller still owns the change's reservation.
func (s *Store) Cancel(c *Change) {
	c.quota.Release()
	s.budget.release(c)
}

// Apply makes a change readable at once. The caller must call [Store.PrepareAck] before it acknowledges the change.
func (s *Store) Apply(c *Change) {
	if s.disk == nil {
		// The entry lasts until the change is readable, so that a count of the keys either sees the change or is told of it.
		next, entry := c.next(), s.ledger.Lock(c.Key)
		entry.Account(c.Key, &c.Old, &next, &c.quota)
		s.publish(c, false)
		entry.Unlock()
	} else {
		put := s.queue.newPut(c)
		s.mu.Lock()
		s.stage(c, put, false)
		s.publish(c, false)
		s.mu.Unlock()
	}
	s.waiters.notify(c.Key)
}

// AdmitsAll reports whether the store has neither a disk nor a quota, so that [Store.Admit] has nothing to do.
func (s *Store) AdmitsAll() bool { return s.disk == nil && !s.ledger.HasQuota() }

// Replace takes steps 2 to 4 at once, for a put with no condition to a store that admits all. It returns the old value's expiry.
func (s *Store) Replace(key string, r Reservation, info kvstore.Info) (oldExpiry time.Time) {
	var old Summary
	next := Summary{Info: info, Payload: request.Payload(key, &info)}
	entry := s.ledger.Lock(key)
	s.table.Replace(&r, &info, &old)
	entry.Account(key, &old, &next, new(quota.Promise))
	entry.Unlock()
	s.waiters.notify(key)
	return old.Expires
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
	puts := make([]*entry, len(changes))
	for i, c := range changes {
		puts[i] = s.queue.newPut(c)
	}
	s.mu.Lock()
	for i, c := range changes {
		s.stage(c, puts[i], syncs)
		s.queue.staged[c.Key] = c.next()
	}
	s.mu.Unlock()
	if err := s.intents.prepareAck(ctx, syncs); err != nil {
		return err
	}
	s.mu.Lock()
	for _, c := range changes {
		delete(s.queue.staged, c.Key)
		// If the commit came first, it found no record to mark as saved. Otherwise it will mark the one published here.
		s.publish(c, s.queue.unsaved[c.Key] == nil)
	}
	s.queue.progress.Notify() // cold reads wait for staged keys
	s.mu.Unlock()
	for _, c := range changes {
		s.waiters.notify(c.Key)
	}
	return nil
}

// stage counts a change of a store with a disk, and queues it. put is what [writeQueue.newPut] has returned. syncs says
// that nobody will read or acknowledge the change before it is synced. It needs mu.
func (s *Store) stage(c *Change, put *entry, syncs bool) {
	next := c.next()
	if !next.Exists() && !c.Old.Exists() {
		// A delete of a key that has no value leaves only its notes.
		s.queue.enqueueNotes(c.Notes)
		return
	}
	entry := s.ledger.Lock(c.Key)
	entry.Account(c.Key, &c.Old, &next, &c.quota)
	entry.Unlock()
	s.budget.account(c, &next)
	s.cold.invalidate(c.Key)
	s.queue.enqueueChange(c, put, syncs)
}

// publish makes a change readable. saved says that the disk has it. With a disk it needs mu.
func (s *Store) publish(c *Change, saved bool) {
	if c.IsDelete() {
		s.table.Delete(c.Key, c.Evicted)
	} else {
		s.table.Commit(&c.Reservation, &c.Info, saved)
	}
	s.ledger.NotePublished(c.Key)
}
