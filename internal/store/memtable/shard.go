package memtable

import (
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

// shard is the keys whose hashes have the same lowest bits.
type shard struct {
	table *Table
	// keys changes only under the lock. reserved is the length of the values of the shard's reservations.
	keys, reserved atomic.Int64

	// Shard has the lock, which guards the rest, and the shard's part of the space but for its reservations.
	*alloc.Shard
	tree tree
	// payload is the bytes of all keys, meta and values.
	payload uint64
	// version is the latest that a record has been sealed with. Its lowest bits are the shard's number.
	version uint64
	// unindexed counts the keys that have no slot, and marked is whether any bucket may have the Unindexed mark.
	unindexed uint64
	marked    bool
	extras    extras
	usage     shardUsage

	// The padding keeps two shards off one cache line.
	_ [cacheLine]byte
}

// location is where a key is, or would be.
type location struct {
	hash layout.Hash
	// record is 0 for a key that is not resident, and slot is zero for one that is not in the index.
	record uint64
	slot   slotRef
}

// find looks for a key in the index and then, if its home bucket says that the index is incomplete, in the tree.
func (s *shard) find(h layout.Hash, key string) location {
	t, found := s.table, location{hash: h}
	found.slot, found.record = t.index.find(h, func(record uint64) bool { return string(t.record(record).Key()) == key })
	if found.record == 0 && s.unindexed > 0 && t.index.marks(h)&layout.Unindexed != 0 {
		if at := s.tree.seek(key); at != 0 && string(t.record(at).Key()) == key {
			found.record = at
		}
	}
	return found
}

// locate is find for a record that is known to be its key's current one.
func (s *shard) locate(record uint64) location {
	t := s.table
	found := location{hash: t.geometry.HashBytes(t.record(record).Key()), record: record}
	found.slot, _ = t.index.find(found.hash, func(candidate uint64) bool { return candidate == record })
	return found
}

// missing returns the presence of a key that is not resident.
func (s *shard) missing(h layout.Hash) Presence {
	if s.table.index.marks(h)&layout.Cold != 0 {
		return MaybeCold
	}
	return Absent
}

// describe sets info to a record's description, whose Meta points into the record.
func (s *shard) describe(record uint64, info *kvstore.Info) {
	s.table.geometry.Describe(s.table.record(record), info)
	if len(s.extras.overflow) > 0 {
		s.extras.complete(record, info)
	}
}

// summarize sets summary to that of a record.
func (s *shard) summarize(record uint64, summary *Summary) {
	r := s.table.record(record)
	s.describe(record, &summary.Info)
	summary.takeMeta()
	summary.Payload, summary.Saved = int64(r.Payload()), r.Use().Notes&savedBit != 0
}

// seal lets clients read a record, unless it lacks some of its extras.
func (s *shard) seal(record uint64) {
	if !s.extras.overflows(record) {
		s.version += maxShards
		s.table.geometry.Seal(s.table.record(record), record, s.version)
	}
}
