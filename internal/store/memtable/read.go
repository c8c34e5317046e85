package memtable

import (
	"bytes"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/kvstore"
)

// Stat describes key's value, if it is resident.
func (t *Table) Stat(key string) (summary Summary, presence Presence) {
	s, found := t.lockKey(key)
	defer s.Unlock()
	if found.record == 0 {
		return summary, s.missing(found.hash)
	}
	s.summarize(found.record, &summary)
	return summary, Resident
}

// Describe returns the Info of key's value, with a copy of its meta, if it is resident. It never waits for a compaction.
func (t *Table) Describe(key string) (info kvstore.Info, resident bool) {
	s, found := t.lockKey(key)
	defer s.Unlock()
	if found.record == 0 {
		return info, false
	}
	s.describe(found.record, &info)
	info.Meta = bytes.Clone(info.Meta)
	return info, true
}

// Pinned is a record that stays in place, unchanged, until [Pinned.Unpin], even if its key is replaced or deleted.
type Pinned struct {
	// Info's Meta, and Value, point into the record. ValueAddr is the offset of Value in the node's space.
	Info      kvstore.Info
	Value     []byte
	ValueAddr uint64
	// Offset is where Value starts within the whole value. Value is only a part after a ranged read from the disk.
	Offset uint64

	shard  *shard
	record uint64
}

// Pin returns the current record of key, if it is resident. With hit, the read counts toward the record's worth. If a
// compaction is copying that very value, Pin waits until it has arrived.
func (t *Table) Pin(key string, hit bool) (Pinned, Presence) { return t.pin(key, hit, true) }

// TryPin is like [Table.Pin], but returns Moving instead of waiting.
func (t *Table) TryPin(key string, hit bool) (Pinned, Presence) { return t.pin(key, hit, false) }

func (t *Table) pin(key string, hit, mayWait bool) (p Pinned, presence Presence) {
	s, found := t.lockKey(key)
	defer s.Unlock()
	for found.record != 0 && s.Moving(found.record) {
		if !mayWait {
			return p, Moving
		}
		s.AwaitMoveUnlocking()
		found = s.find(found.hash, key)
	}
	if found.record == 0 {
		return p, s.missing(found.hash)
	}
	s.Pin(found.record)
	r := t.record(found.record)
	if hit {
		s.addHits(r, 1)
	}
	s.describe(found.record, &p.Info)
	offset, size := r.ValueSpan()
	p.Value, p.ValueAddr, p.shard, p.record = r[offset:][:size], found.record+offset, s, found.record
	return p, Resident
}

// Unpin ends the pin, and must be called only once. It does nothing for a Pinned that has no record, such as the zero one.
func (p *Pinned) Unpin() {
	if s := p.shard; s != nil {
		s.Lock()
		s.Unpin(p.record)
		s.Unlock()
	}
}

// Viewer is shown one key by [Table.View], under a shard's lock. So it must be quick, must not use the table, and must not keep
// info or value. Those are nil unless the key is Resident. It reports whether it has used the value, which then counts as read.
type Viewer func(presence Presence, info *kvstore.Info, value []byte) (used bool)

// View shows at most [PrefetchKeys] keys to a viewer, in order. It needs no pin and never waits: a value
// that a compaction is copying is shown as Moving.
func (t *Table) View(keys []string, view Viewer) {
	var hashes [PrefetchKeys]layout.Hash
	for i, key := range keys {
		hashes[i] = t.geometry.Hash(key)
	}
	t.prefetch(hashes[:len(keys)], false)
	var info kvstore.Info
	for i, key := range keys {
		s := t.shardOf(uint64(hashes[i]))
		s.Lock()
		switch record := s.find(hashes[i], key).record; {
		case record == 0:
			view(s.missing(hashes[i]), nil, nil)
		case s.Moving(record):
			view(Moving, nil, nil)
		default:
			r := t.record(record)
			info = kvstore.Info{}
			s.describe(record, &info)
			offset, size := r.ValueSpan()
			if used := view(Resident, &info, r[offset:][:size]); used {
				s.addHits(r, 1)
			}
		}
		s.Unlock()
	}
}
