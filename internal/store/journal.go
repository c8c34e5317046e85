package store

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	// A value of up to maxCopied bytes waits as a copy. A longer one is pinned.
	maxCopied = 4 << 10
	// Writes wait while the queue has so many entries, or so many bytes on the Go heap.
	maxQueued, maxQueuedHeap = 32 << 10, 8 << 20
	// One commit takes about so many entries, and so many bytes for Pebble and for files.
	commitEntries, commitPebbleBytes, commitFileBytes = 4 << 10, 2 << 20, 64 << 20
	// linger is how long entries gather when nobody waits for them.
	linger = 10 * time.Millisecond
)

// entry is a key's change or a note, on its way to the disk. It never changes.
type entry struct {
	disk.Update
	pin memtable.Pinned
	// spill has the record leave memory once it is saved.
	spill bool
	// awaited means that nobody reads or acknowledges the change before it is synced, so it needs no intent.
	awaited bool
	// note has Key name a note, and Value be it.
	note bool
	// notes are committed together with a key's change, and number counts those changes.
	notes  []Note
	number uint64
}

// Note is a few bytes under a name, for the next run's [Recovered]. A nil Value removes them.
type Note struct {
	Name  string
	Value []byte
}

func (e *entry) noteBytes() (bytes int) {
	for _, note := range e.notes {
		bytes += len(note.Name) + len(note.Value)
	}
	return bytes
}

func (e *entry) deletes() bool { return !e.note && e.IsDelete() }

func (e *entry) heapBytes() int64 {
	return int64(len(e.Key) + len(e.Info.Meta) + len(e.Value) - len(e.pin.Value) + e.noteBytes())
}

type journal struct {
	// queue only grows at its end, so a copy of the slice stays as it was.
	queue []*entry
	// bytes is that of the queue's values, and heap what it has on the Go heap.
	bytes, heap int64
	// These count entries since the start.
	queued, saved uint64
	// changes counts those of keys, in all runs.
	changes uint64
	// unsaved has each key's last entry in the queue. What the disk says of those keys is stale.
	unsaved map[string]*entry
	// staged has the changes that are queued and not yet readable.
	staged map[string]memtable.Summary
	// newMap is to go with the next commit. It may so come before older changes, but never after newer ones.
	newMap     *clustermap.Map
	mapVersion uint64
	// problem is why the latest commit failed, if it did.
	problem      error
	problemSince time.Time

	// progress is closed after a commit, and when staged changes become readable.
	progress     chan struct{}
	work, urgent chan struct{}
	// closing ends the goroutine that commits, which then closes done.
	closing, done chan struct{}
}

func (j *journal) full() bool { return len(j.queue) >= maxQueued || j.heap >= maxQueuedHeap }

func (j *journal) hurry() { parallel.Wake(j.urgent) }

func (j *journal) announce() {
	close(j.progress)
	j.progress = make(chan struct{})
}

func (j *journal) enqueue(e *entry) {
	if j.queue = append(j.queue, e); !e.note {
		j.changes++
		e.number = j.changes
		j.unsaved[e.Key] = e
	}
	j.queued, j.bytes, j.heap = j.queued+1, j.bytes+int64(len(e.Value)), j.heap+e.heapBytes()
	parallel.Wake(j.work)
	if len(j.queue) >= commitEntries || j.bytes >= commitPebbleBytes {
		j.hurry()
	}
}

// enqueueValue uses the pin up.
func (s *Store) enqueueValue(e *entry, pinned memtable.Pinned) {
	if e.Info, e.Value = pinned.Info, pinned.Value; len(e.Value) > maxCopied {
		e.pin = pinned
	} else {
		e.Info.Meta, e.Value = bytes.Clone(e.Info.Meta), bytes.Clone(e.Value)
		pinned.Unpin()
	}
	s.journal.enqueue(e)
}

// Note stores a few bytes under a name, in order with the changes. They are in the next run's [Recovered]. nil removes them.
func (s *Store) Note(name string, note []byte) {
	if s.disk != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.journal.enqueue(&entry{Update: disk.Update{Mutation: request.Mutation{Key: name, Value: note}}, note: true})
	}
}

// Flush returns once all that is queued has been synced.
func (s *Store) Flush(ctx context.Context) error {
	if s.disk == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for j, last := &s.journal, s.journal.queued; j.saved < last; {
		j.hurry()
		progress := j.progress
		s.mu.Unlock()
		select {
		case <-progress:
		case <-ctx.Done():
		case <-s.disk.Failed():
		}
		if s.mu.Lock(); j.saved < last && (ctx.Err() != nil || s.disk.Err() != nil) {
			return fmt.Errorf("%w: the node has not synced its disk: %w", kvstore.ErrUnavailable, cmp.Or(s.disk.Err(), j.problem, ctx.Err()))
		}
	}
	return nil
}
