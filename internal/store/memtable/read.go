package memtable

import "github.com/remotedram/remotedram/kvstore"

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
func (t *Table) Pin(key string, hit bool) (p Pinned, presence Presence) {
	s, found := t.lockKey(key)
	defer s.Unlock()
	for found.record != 0 && s.Moving(found.record) {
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
