package memtable

import (
	"crypto/rand"
	"encoding/binary"
	"math/bits"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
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
	pool     *alloc.Pool
	// linksSize is how many bytes a tree's links take before each record.
	linksSize uint64
	// shards has a power of two of them.
	shards []shard
	index  index
	// cursors has the idle cursors of listings.
	cursors sync.Pool

	resizer resizer
	expiry  expiry
	usage   usage
}

const (
	// A table has one shard for each bytesPerShard of its space, since each needs a segment of the index even when it is
	// empty. More than maxShards would slow listings down, which search the trees of all.
	bytesPerShard, maxShards = 8 << 20, 32
)

// New returns an empty table over space, whose length is a multiple of [layout.SegmentSize]. It draws the node's
// incarnation and seed at random.
func New(space []byte) *Table {
	shards := min(max(len(space)/bytesPerShard, 1), maxShards)
	return newSharded(space, 1<<(bits.Len(uint(shards))-1))
}

// newSharded is [New] with a number of shards, which is a power of two.
func newSharded(space []byte, shards int) *Table {
	var random [16]byte
	_, _ = rand.Read(random[:]) // never fails
	t := &Table{space: space, started: time.Now(), shards: make([]shard, shards), geometry: layout.Geometry{
		Size:        uint64(len(space)),
		Seed:        binary.LittleEndian.Uint64(random[:]),
		Incarnation: binary.LittleEndian.Uint64(random[8:]),
	}}
	empty := newTree(space)
	t.linksSize = empty.linksSize()
	t.pool = alloc.NewPool(space[:len(space)-shards*layout.SegmentSize], t.linksSize, shards, mover{t})
	for number := range t.shards {
		s := &t.shards[number]
		s.Shard, s.table, s.tree, s.version = t.pool.Shard(number), t, empty, uint64(number)
	}
	t.index.init(t.geometry, space, uint64(shards))
	t.resizer.init(t)
	t.expiry.soonest.Store(never)
	t.usage.init(t.geometry.Size, uint64(shards))
	return t
}

// Geometry returns what a client needs to read the space.
func (t *Table) Geometry() layout.Geometry { return t.geometry }

// Segments returns the size of the index, which follows the number of keys up and down.
func (t *Table) Segments() uint64 { return t.index.segments.Load() }

// Available returns about how many bytes are free. It takes no lock.
func (t *Table) Available() uint64 { return t.pool.Available() }

// Keys returns the number of resident keys. It takes no lock.
func (t *Table) Keys() (keys uint64) {
	for i := range t.shards {
		keys += uint64(t.shards[i].keys.Load())
	}
	return keys
}

// Reserved returns the bytes of the values that are being filled. It takes no lock.
func (t *Table) Reserved() (bytes int64) {
	for i := range t.shards {
		bytes += t.shards[i].reserved.Load()
	}
	return bytes
}

// Stats is a table's use of its space.
type Stats struct {
	Keys uint64
	// Unindexed counts the keys that have no slot, so that clients must ask the node for them.
	Unindexed                uint64
	PayloadBytes, IndexBytes uint64
	Pool                     alloc.Stats
}

// Stats returns the table's statistics. It looks at one shard after another, so they are not those of one moment.
func (t *Table) Stats() Stats {
	stats := Stats{Keys: t.Keys(), IndexBytes: t.resizer.owned.Load() * layout.SegmentSize, Pool: t.pool.Stats()}
	for i := range t.shards {
		s := &t.shards[i]
		s.Lock()
		stats.Unindexed += s.unindexed
		stats.PayloadBytes += s.payload
		s.Unlock()
	}
	return stats
}

func (t *Table) record(addr uint64) layout.Record { return t.space[addr:] }

// shardOf returns the shard of a key's hash, or of a segment's number.
func (t *Table) shardOf(bits uint64) *shard { return &t.shards[bits&uint64(len(t.shards)-1)] }

// lockKey returns a key's shard, locked, and where the key is.
func (t *Table) lockKey(key string) (*shard, location) {
	h := t.geometry.Hash(key)
	s := t.shardOf(uint64(h))
	s.Lock()
	return s, s.find(h, key)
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
	// Moving means that the key is resident, but a compaction is copying its value. Only a call that needs the value and
	// does not wait reports it.
	Moving
)

// Summary describes a key's value. The zero Summary means that it has none.
type Summary struct {
	// Info has no Meta, so a Summary stays valid when the record moves.
	kvstore.Info
	// Payload is the bytes of key, meta and value.
	Payload int64
	// Saved is whether the disk has the value. Only [Table.Stat] and [Table.Victims] set it.
	Saved bool
	// Compound is whether the value has hidden keys, and CompoundSize is then the size that users see.
	Compound     bool
	CompoundSize int64
	// IsBlock is whether the value is a block of a KV cache that may be evicted. Priority is then the one that it was written with.
	IsBlock  bool
	Priority block.Priority
}

// takeMeta sets the fields that come from Meta, and then drops that.
func (s *Summary) takeMeta() {
	s.CompoundSize, s.Compound = hidden.SizeOf(s.Meta)
	s.Priority, s.IsBlock = block.ParseMeta(s.Meta)
	s.IsBlock = s.IsBlock && !s.Pinned
	s.Meta = nil
}

// Summarize describes a value that need not be resident.
func Summarize(key string, info *kvstore.Info) Summary {
	s := Summary{Info: *info, Payload: request.Payload(key, info)}
	s.takeMeta()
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
