package store

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	// A value of up to maxCopied bytes waits in the queue as a copy. A longer one is pinned.
	maxCopied = 4 << 10
	// Writes wait while the queue has so many entries, or so many bytes on the Go heap.
	maxQueued, maxQueuedHeap = 32 << 10, 8 << 20
	// slowestByte is the most that a working disk takes for a byte: 20 MB/s.
	slowestByte = 50 * time.Nanosecond
	// stuckAfter is how long a disk may save nothing before it no longer counts as working. It is less than [MaxWait], so
	// that one wait is enough to find that out.
	stuckAfter = MaxWait * 4 / 5
	// closeTimeout is how long a stopping node waits for a disk that saves nothing.
	closeTimeout = time.Minute
)

// Note is a small record of metadata under a name. The next incarnation finds it in [Recovered]. A nil Value removes it.
type Note struct {
	Name  string
	Value []byte
}

// entry is a change of a key, or a note, that is waiting for the disk. It does not change once it is queued.
type entry struct {
	request.Mutation
	// isNote says that Key and Value are those of a note.
	isNote bool
	// isNew promises that the disk will have no entry for the key, which saves looking for one.
	isNew bool
	// spill has the record leave memory once it is saved.
	spill bool
	// syncs says that nobody reads or acknowledges the change before it is synced, so it needs no intent.
	syncs bool
	// pin keeps Value in place, unless that is a copy.
	pin Pinned
	// notes go in the same commit as the entry.
	notes []Note
	// number counts the changes of the folder's keys, up to and including this entry.
	number uint64
}

func (e *entry) noteBytes() (bytes int) {
	for _, note := range e.notes {
		bytes += len(note.Name) + len(note.Value)
	}
	return bytes
}

// heapBytes returns about what the entry takes on the Go heap. A pinned value lies in the node's space, and does not
// count.
func (e *entry) heapBytes() int64 {
	return int64(len(e.Key) + len(e.Info.Meta) + len(e.Value) - len(e.pin.Value) + e.noteBytes())
}

// writeQueue has the entries that the disk has yet to commit, in order. Writers add to its end, and the [committer] takes
// from its front. Its methods need mu, unless they say that they take it.
//
// A change is in up to three places on its way. It is in entries until it is committed. It is in unsaved for as long as it
// is also its key's latest, which tells readers and the spill not to trust the disk for that key. And if it came through
// [Store.ApplyDurably], it is in staged until it is readable, which may be before or after its commit.
type writeQueue struct {
	*shared
	// work wakes the committer, and urgent ends its wait for more entries.
	work, urgent chan struct{}
	// savedChanges is the number of the last change that has been committed.
	savedChanges atomic.Uint64
	// length is that of entries, and heapBytes is what they take on the Go heap. Both change under mu.
	length, heapBytes atomic.Int64

	// mu guards the rest.

	// entries is only appended to, cut or replaced, so a copy of the slice can be read without mu.
	entries []*entry
	// valueBytes is the length of the entries' values.
	valueBytes int64
	// saved counts the entries that this incarnation has committed.
	saved uint64
	// changes is the number of the last change that has been queued.
	changes uint64
	// unsaved has the last entry of each key in the queue. What the disk says of those keys is stale.
	unsaved map[string]*entry
	// staged has the keys whose change is not yet readable, and the state that each will have.
	staged map[string]Summary
	// newMap goes with the next commit. So it may reach the disk before older changes, but never after newer ones.
	newMap     *clustermap.Map
	mapVersion uint64
	// problem is why the latest commit failed, if it did, and problemSince is when commits began to fail.
	problem      error
	problemSince time.Time
	// seenSaved is the latest value of saved that checkProgress has seen, and seenAt is when it first saw it.
	seenSaved uint64
	seenAt    time.Time
	// progress is notified after a commit, and when staged changes become readable.
	progress parallel.Broadcast
}

// init prepares an empty queue, whose changes are numbered on from those of the previous incarnations.
func (q *writeQueue) init(r *Recovered) {
	q.changes = r.Changes
	q.work, q.urgent = make(chan struct{}, 1), make(chan struct{}, 1)
	q.unsaved, q.staged = map[string]*entry{}, map[string]Summary{}
	q.savedChanges.Store(r.Changes)
	if r.Map != nil {
		q.mapVersion = r.Map.Version
	}
}

// queued returns how many entries this incarnation has ever queued. They have all been committed once saved reaches that.
func (q *writeQueue) queued() uint64 { return q.saved + uint64(len(q.entries)) }

// full reports whether writes must wait before they are admitted. It needs no lock.
func (q *writeQueue) full() bool {
	return q.length.Load() >= maxQueued || q.heapBytes.Load() >= maxQueuedHeap
}

// waitForRoom waits until the queue is not full. It takes mu.
func (q *writeQueue) waitForRoom(w Wait) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.full() {
		if err := q.waitUnlocking(w); err != nil {
			return err
		}
	}
	return nil
}

func (q *writeQueue) isStaged(key string) bool {
	_, staged := q.staged[key]
	return staged
}

// enqueue adds an entry, even if the queue is full.
func (q *writeQueue) enqueue(e *entry) {
	if !e.isNote {
		q.changes++
		q.unsaved[e.Key] = e
	}
	e.number = q.changes
	q.entries = append(q.entries, e)
	q.valueBytes += int64(len(e.Value))
	q.length.Add(1)
	q.heapBytes.Add(e.heapBytes())
	parallel.Wake(q.work)
	if len(q.entries) >= commitEntries || q.valueBytes >= commitPebbleBytes {
		parallel.Wake(q.urgent)
	}
}

// setValue makes e a put of a pinned value. It takes the pin over.
func (e *entry) setValue(pinned Pinned) {
	e.Info, e.Value = pinned.Info, pinned.Value
	if len(e.Value) > maxCopied {
		e.pin = pinned
	} else {
		e.Info.Meta, e.Value = bytes.Clone(e.Info.Meta), bytes.Clone(e.Value)
		pinned.Unpin()
	}
}

// newPut returns the entry of a change whose value is to be saved at once, and otherwise nil. It needs no lock.
func (q *writeQueue) newPut(c *Change) *entry {
	if q.config.Durability == None || c.IsDelete() {
		return nil
	}
	e := &entry{Mutation: request.Mutation{Key: c.Key}}
	e.setValue(q.table.PinReservation(&c.Reservation, c.Info))
	return e
}

// enqueueResident queues e as a put of key's resident value, and reports whether it did. A spill passes over a value that a
// compaction is copying, since any other will do. The other callers are rare and must save this value, so they wait for it.
func (q *writeQueue) enqueueResident(e *entry, key string) bool {
	pinned, presence := q.table.TryPin(key, false)
	if presence == memtable.Moving && !e.spill {
		pinned, presence = q.table.Pin(key, false)
	}
	if presence == memtable.Resident {
		e.Key = key
		e.setValue(pinned)
		q.enqueue(e)
	}
	return presence == memtable.Resident
}

// enqueueChange queues what the disk needs to know of a change. Under durability [None] that is only a delete of the old
// value, if the disk has it. The new value is saved when it is spilled. e is what newPut has returned.
func (q *writeQueue) enqueueChange(c *Change, e *entry, syncs bool) {
	if q.config.Durability == None && !q.diskGetsOldValue(c) {
		q.enqueueNotes(c.Notes)
		return
	}
	if e == nil {
		e = &entry{Mutation: request.Mutation{Key: c.Key}}
	}
	e.notes, e.syncs, e.isNew = c.Notes, syncs, q.unsaved[c.Key] == nil && !c.Old.Exists()
	q.enqueue(e)
}

// diskGetsOldValue reports whether the value that c replaces is on the disk, or is queued for it.
func (q *writeQueue) diskGetsOldValue(c *Change) bool {
	if queued := q.unsaved[c.Key]; queued != nil {
		return !queued.IsDelete()
	}
	old, presence := q.table.Stat(c.Key)
	return old.Saved || presence != memtable.Resident && c.Old.Exists()
}

// enqueueNotes queues notes as one entry, so that they go in one commit. It does nothing without a disk.
func (q *writeQueue) enqueueNotes(notes []Note) {
	if q.disk != nil && len(notes) > 0 {
		q.enqueue(noteEntry(notes[0], notes[1:]))
	}
}

func noteEntry(first Note, others []Note) *entry {
	return &entry{Mutation: request.Mutation{Key: first.Name, Value: first.Value}, isNote: true, notes: others}
}

// enqueueMap has the next commit store a cluster map, unless a newer one has been queued or there is no disk.
func (q *writeQueue) enqueueMap(m *clustermap.Map) {
	if q.disk != nil && m.Version > q.mapVersion {
		q.newMap, q.mapVersion = m, m.Version
		// The entry only makes sure of a commit, and lets a flush wait for it.
		q.enqueue(noteEntry(Note{Name: mapNote}, nil))
	}
}

// enqueueAllResident queues the values that only memory has, for a clean stop under durability [None]. It takes mu.
func (q *writeQueue) enqueueAllResident() error {
	for query, more := (kvstore.Query{}), q.config.Durability == None; more; more = query.Start != "" {
		var page kvstore.Page
		query.Start = q.table.List(query, keepAll, collect(&page))
		if err := q.drain(func() bool { return !q.full() }); err != nil {
			return err
		}
		q.mu.Lock()
		for _, e := range page.Entries {
			queued := q.unsaved[e.Key]
			if v, _ := q.table.Stat(e.Key); !v.Saved && (queued == nil || queued.IsDelete()) {
				q.enqueueResident(&entry{isNew: queued == nil}, e.Key)
			}
		}
		q.mu.Unlock()
	}
	return nil
}

// checkProgress reports whether the disk is working: its commits succeed, and it has been seen to save something lately.
func (q *writeQueue) checkProgress() bool {
	if q.seenSaved != q.saved || q.seenAt.IsZero() {
		q.seenSaved, q.seenAt = q.saved, time.Now()
	}
	return q.problem == nil && time.Since(q.seenAt) < stuckAfter
}

// waitUnlocking hurries the committer, and waits until the queue has made progress. It returns [request.ErrDiskBehind]
// if time is up first.
func (q *writeQueue) waitUnlocking(w Wait) error {
	parallel.Wake(q.urgent)
	if !w.Allowed() {
		return ErrWouldWait
	}
	left, progress := time.Until(w.Until), q.progress.Next()
	if !w.Strict && q.problem == nil && !q.disk.Stalled() {
		left += time.Duration(q.valueBytes) * slowestByte
	}
	q.mu.Unlock()
	defer q.mu.Lock()
	if left <= 0 {
		return request.ErrDiskBehind
	}
	select {
	case <-progress:
		return nil
	case <-time.After(left):
	case <-w.Context.Done():
	case <-q.disk.Failed():
	}
	return request.ErrDiskBehind
}

// drain waits until done returns true, for as long as the disk makes progress. It takes mu, and calls done under it.
func (q *writeQueue) drain(done func() bool) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for !done() {
		if err := q.waitUnlocking(Wait{Context: context.Background(), Until: time.Now().Add(closeTimeout)}); err != nil {
			return cmp.Or(q.disk.Err(), q.problem, errors.New("the disk is full, or does not answer"))
		}
	}
	return nil
}

// flush waits until all that is queued now has been committed. It takes mu.
func (q *writeQueue) flush(ctx context.Context) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for last := q.queued(); q.saved < last; {
		parallel.Wake(q.urgent)
		progress := q.progress.Next()
		q.mu.Unlock()
		select {
		case <-progress:
		case <-ctx.Done():
		case <-q.disk.Failed():
		}
		q.mu.Lock()
		if q.saved < last && (ctx.Err() != nil || q.disk.Err() != nil) {
			cause := cmp.Or(q.disk.Err(), q.problem, ctx.Err())
			return fmt.Errorf("%w: the node has not synced its disk: %w", kvstore.ErrUnavailable, cause)
		}
	}
	return nil
}

// Flush returns once all changes and notes so far have been synced. Without a disk it returns at once.
func (s *Store) Flush(ctx context.Context) error { return s.queue.flush(ctx) }

// Note queues a [Note], in order with the changes. It does nothing without a disk.
func (s *Store) Note(name string, note []byte) {
	if s.disk != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.queue.enqueue(noteEntry(Note{name, note}, nil))
	}
}

// SyncNotes stores notes that need no order with the changes. It bypasses the queue, and returns once they are synced.
func (s *Store) SyncNotes(notes map[string][]byte) error {
	if s.disk == nil {
		return nil
	}
	return s.disk.SyncNotes(notes)
}

// SaveMap has the disk keep a cluster map that the node does not act on yet.
func (s *Store) SaveMap(m *clustermap.Map) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue.enqueueMap(m)
}
