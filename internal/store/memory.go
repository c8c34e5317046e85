package store

import (
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store/memtable"
)

// These are the memtable's types that the store's callers meet. The layers above use them under these names, and
// never the memtable itself, because a key must change only through the store.
type (
	// Reservation is memory for a value that nobody can read yet.
	Reservation = memtable.Reservation
	// Pinned is a value that stays in place until it is unpinned.
	Pinned = memtable.Pinned
	// Summary describes a value.
	Summary = memtable.Summary
	// Victim is a candidate for eviction.
	Victim = memtable.Victim
)

// PrefetchKeys is the most keys that [Store.Prefetch] takes.
const PrefetchKeys = memtable.PrefetchKeys

// Geometry returns what a client needs to read the node's memory by itself.
func (s *Store) Geometry() layout.Geometry { return s.table.Geometry() }

// IndexSegments returns the size of the index, which such a client needs too.
func (s *Store) IndexSegments() uint64 { return s.table.Segments() }

// MemoryStats describes the use of memory.
func (s *Store) MemoryStats() memtable.Stats { return s.table.Stats() }

// Touch counts reads that clients have made by themselves, so that those keys stay in memory.
func (s *Store) Touch(hashes []layout.Hash) { s.table.Touch(hashes) }

// Prefetch has the CPU load the memory that reads or writes of these keys will touch.
func (s *Store) Prefetch(keys []string, writes bool) { s.table.Prefetch(keys, writes) }

// Maintain resizes the index if that is due. Call it about once a second.
func (s *Store) Maintain() { s.table.Maintain() }
