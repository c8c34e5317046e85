// Package memtable keeps one node's keys: records in a pool, a hash index that
// clients read remotely, and an ordered tree. It knows no network.
//
// All state per key lies in the node's space. Records are immutable and written
// out of place. Remote readers take no lock, so every change goes in the order
// that package layout relies on: unseal the old record, change the slot, seal
// the new record, and only then free the old one.
package memtable

import (
	"crypto/rand"
	"encoding/binary"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

// Table is safe for concurrent use.
type Table struct {
	geometry layout.Geometry
	space    []byte
	started  time.Time
	// segments is the index's size, for readers that don't hold mu.
	segments atomic.Uint64
	reserved atomic.Int64

	// compactor is taken before mu, and kept while a compaction lets go of mu.
	compactor sync.Mutex

	mu      sync.Mutex
	pool    *alloc.Pool
	index   index
	tree    tree
	commits uint64
	keys    uint64
	// payload is the bytes of all keys, meta and values.
	payload uint64
	growth  growth
	usage   usage
	expiry  expiry
	// moving is the slot of the record that the pool is moving.
	moving position
	// loaded keeps the compiler from dropping the reads of a prefetch.
	loaded byte
}

// New returns an empty engine over space, a whole number of index segments.
func New(space []byte) *Table {
	var random [24]byte
	_, _ = rand.Read(random[:]) // never fails
	e := &Table{space: space, started: time.Now(), tree: tree{space: space}, geometry: layout.Geometry{
		Size:        uint64(len(space)),
		Seed:        binary.LittleEndian.Uint64(random[:]),
		Incarnation: binary.LittleEndian.Uint64(random[8:]),
	}}
	e.pool = alloc.NewPool(space[:len(space)-layout.SegmentSize], mover{e})
	e.index = newIndex(e.geometry, space, binary.LittleEndian.Uint64(random[16:]))
	e.segments.Store(1)
	e.growth.ceded = 1
	e.usage.unit = uint64(len(space)) / turnover
	return e
}

// Geometry returns what a client needs to read the space.
func (e *Table) Geometry() layout.Geometry { return e.geometry }

// Segments returns the size of the index, which follows the number of keys up and down.
func (e *Table) Segments() uint64 { return e.segments.Load() }

// Reserved returns the bytes of the values that are being filled.
func (e *Table) Reserved() int64 { return e.reserved.Load() }

// Stats is an engine's use of its space.
type Stats struct {
	Keys uint64
	// Unindexed counts the keys that clients must ask for, having no slot.
	Unindexed                uint64
	PayloadBytes, IndexBytes uint64
	Pool                     alloc.Stats
}

// Stats returns the engine's statistics.
func (e *Table) Stats() Stats {
	e.mu.Lock()
	defer e.mu.Unlock()
	return Stats{
		Keys: e.keys, Unindexed: e.growth.unindexed, PayloadBytes: e.payload,
		IndexBytes: e.growth.ceded * layout.SegmentSize, Pool: e.pool.Stats(),
	}
}

// A block of the pool holds the tree's links and then a record. The engine
// names both by the record's address.
func blockOf(record uint64) uint64 { return record - linksSize }
func recordIn(block uint64) uint64 { return block + linksSize }

func (e *Table) record(addr uint64) layout.Record { return e.space[addr:] }

// entry is where a key is, or would be.
type entry struct {
	hash layout.Hash
	// record is 0 for a key with no value, and slot is zero for one outside the index.
	record uint64
	slot   position
}

func (e *Table) find(key string) entry {
	found := entry{hash: e.geometry.Hash(key)}
	found.slot, found.record = e.index.find(found.hash, func(record uint64) bool {
		return string(e.record(record).Key()) == key
	})
	if found.record == 0 && e.index.marks(found.hash)&layout.Unindexed != 0 {
		if at := e.tree.seek(key); at != 0 && string(e.record(at).Key()) == key {
			found.record = at
		}
	}
	return found
}

// entryOf is find for a record that is known to be current.
func (e *Table) entryOf(record uint64) entry {
	found := entry{hash: e.geometry.HashBytes(e.record(record).Key()), record: record}
	found.slot, _ = e.index.find(found.hash, func(candidate uint64) bool { return candidate == record })
	return found
}

// Presence is what memory knows of a key.
type Presence uint8

// A key that is not resident may be cold, if one of its home has been spilled.
const (
	Absent Presence = iota
	MaybeCold
	Resident
)

func (e *Table) presence(found entry) Presence {
	switch {
	case found.record != 0:
		return Resident
	case e.index.marks(found.hash)&layout.Cold != 0:
		return MaybeCold
	default:
		return Absent
	}
}

// Summary describes a value. The zero Summary is of none.
type Summary struct {
	// Info has no Meta.
	kvstore.Info
	// Payload is the bytes of key, meta and value.
	Payload int64
	// Saved is whether the disk has it.
	Saved bool
}

// Exists reports whether there is a value.
func (s *Summary) Exists() bool { return s.Generation != kvstore.Generation{} }

func summaryOf(r layout.Record) Summary {
	s := Summary{r.Info(), int64(payloadOf(r)), r.Use().Notes&savedNote != 0}
	s.Meta = nil
	return s
}

// Stat describes key's value, if it is resident.
func (e *Table) Stat(key string) (Summary, Presence) {
	e.mu.Lock()
	defer e.mu.Unlock()
	found := e.find(key)
	if found.record == 0 {
		return Summary{}, e.presence(found)
	}
	return summaryOf(e.record(found.record)), Resident
}

func payloadOf(r layout.Record) uint64 { return uint64(len(r.Key())+len(r.Meta())) + r.ValueLen() }
