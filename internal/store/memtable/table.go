package memtable

import (
	"crypto/rand"
	"encoding/binary"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

// Table is the resident keys of one node. It is safe for concurrent use.
type Table struct {
	geometry layout.Geometry
	space    []byte
	started  time.Time
	// segments is the size of the index, for readers that do not hold mu.
	segments atomic.Uint64
	// reserved is the length of the values of all reservations.
	reserved atomic.Int64

	// compactor is held during every call of the pool that moves blocks or its top, also while that call releases mu.
	// It is taken before mu.
	compactor sync.Mutex

	// mu guards the rest, and all of space but the values of reservations.
	mu      sync.Mutex
	pool    *alloc.Pool
	index   index
	tree    tree
	commits uint64
	keys    uint64
	// payload is the bytes of all keys, meta and values.
	payload uint64
	resizer resizer
	usage   usage
	expiry  expiry
	// moving is the slot of the record that the pool is moving.
	moving slotRef
	// prefetched keeps the compiler from dropping the reads of a prefetch.
	prefetched byte
}

// New returns an empty table over space, whose length is a multiple of [layout.SegmentSize]. It draws the node's
// incarnation and secrets at random.
func New(space []byte) *Table {
	var random [24]byte
	_, _ = rand.Read(random[:]) // never fails
	t := &Table{space: space, started: time.Now(), tree: tree{space: space}, geometry: layout.Geometry{
		Size:        uint64(len(space)),
		Seed:        binary.LittleEndian.Uint64(random[:]),
		Incarnation: binary.LittleEndian.Uint64(random[8:]),
	}}
	t.pool = alloc.NewPool(space[:len(space)-layout.SegmentSize], mover{t})
	t.index = newIndex(t.geometry, space, binary.LittleEndian.Uint64(random[16:]))
	t.segments.Store(1)
	t.resizer = resizer{Table: t, owned: 1}
	t.usage.size, t.usage.unit = t.geometry.Size, t.geometry.Size/ticksPerTurnover
	return t
}

// Geometry returns what a client needs to read the space.
func (t *Table) Geometry() layout.Geometry { return t.geometry }

// Segments returns the size of the index, which follows the number of keys up and down.
func (t *Table) Segments() uint64 { return t.segments.Load() }

// Reserved returns the bytes of the values that are being filled.
func (t *Table) Reserved() int64 { return t.reserved.Load() }

// Stats is a table's use of its space.
type Stats struct {
	Keys uint64
	// Unindexed counts the keys that have no slot, so that clients must ask the node for them.
	Unindexed                uint64
	PayloadBytes, IndexBytes uint64
	Pool                     alloc.Stats
}

// Stats returns the table's statistics.
func (t *Table) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	return Stats{
		Keys: t.keys, Unindexed: t.resizer.unindexed, PayloadBytes: t.payload,
		IndexBytes: t.resizer.owned * layout.SegmentSize, Pool: t.pool.Stats(),
	}
}

// A block of the pool has the tree's links, and then a record. The table names both by the record's address.
func blockOf(record uint64) uint64 { return record - linksSize }
func recordIn(block uint64) uint64 { return block + linksSize }

func (t *Table) record(addr uint64) layout.Record { return t.space[addr:] }

// location is where a key is, or would be.
type location struct {
	hash layout.Hash
	// record is 0 for a key that is not resident, and slot is zero for one that is not in the index.
	record uint64
	slot   slotRef
}

// find looks for a key in the index and then, if its home bucket says that the index is incomplete, in the tree.
func (t *Table) find(key string) location {
	found := location{hash: t.geometry.Hash(key)}
	found.slot, found.record = t.index.find(found.hash, func(record uint64) bool {
		return string(t.record(record).Key()) == key
	})
	if found.record == 0 && t.index.marks(found.hash)&layout.Unindexed != 0 {
		if at := t.tree.seek(key); at != 0 && string(t.record(at).Key()) == key {
			found.record = at
		}
	}
	return found
}

// locate is find for a record that is known to be its key's current one.
func (t *Table) locate(record uint64) location {
	found := location{hash: t.geometry.HashBytes(t.record(record).Key()), record: record}
	found.slot, _ = t.index.find(found.hash, func(candidate uint64) bool { return candidate == record })
	return found
}

// Presence is what memory knows of a key.
type Presence uint8

const (
	// Absent means that the key has no value, in memory or on the disk.
	Absent Presence = iota
	// MaybeCold means that the key is not resident, and that some key of its home bucket may be on the disk.
	MaybeCold
	// Resident means that memory has the key's value.
	Resident
)

// missing returns the presence of a key that is not resident.
func (t *Table) missing(h layout.Hash) Presence {
	if t.index.marks(h)&layout.Cold != 0 {
		return MaybeCold
	}
	return Absent
}

// Summary describes a key's value. The zero Summary means that it has none.
type Summary struct {
	// Info has no Meta, so a Summary stays valid when the record moves.
	kvstore.Info
	// Payload is the bytes of key, meta and value.
	Payload int64
	// Saved is whether the disk has the value. Only [Table.Stat] and [Table.Victims] set it.
	Saved bool
}

// Summarize describes a value that need not be resident.
func Summarize(key string, info *kvstore.Info) Summary {
	s := Summary{Info: *info, Payload: request.Payload(key, info)}
	s.Meta = nil
	return s
}

// Exists reports whether there is a value.
func (s *Summary) Exists() bool { return s.Generation != kvstore.Generation{} }

// Keys returns what the value adds to a count of keys: 1 if it exists, and otherwise 0.
func (s *Summary) Keys() int64 {
	if s.Exists() {
		return 1
	}
	return 0
}

func summaryOf(r layout.Record) Summary {
	s := Summary{r.Info(), int64(payloadOf(r)), r.Use().Notes&savedBit != 0}
	s.Meta = nil
	return s
}

func payloadOf(r layout.Record) uint64 { return uint64(len(r.Key())+len(r.Meta())) + r.ValueLen() }
