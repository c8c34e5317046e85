package memtable

import (
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Stat describes key's value, if it is resident.
func (t *Table) Stat(key string) (Summary, Presence) {
	t.mu.Lock()
	defer t.mu.Unlock()
	found := t.find(key)
	if found.record == 0 {
		return Summary{}, t.missing(found.hash)
	}
	return summaryOf(t.record(found.record)), Resident
}

// Pinned is a record that stays in place, unchanged, until [Pinned.Unpin], even if its key is replaced or deleted.
type Pinned struct {
	// Info's Meta, and Value, point into the record. ValueAddr is the offset of Value in the node's space.
	Info      kvstore.Info
	Value     []byte
	ValueAddr uint64
	// Offset is where Value starts within the whole value. Value is only a part after a ranged read from the disk.
	Offset uint64

	table  *Table
	record uint64
}

// Pin returns the current record of key, if it is resident. With hit, the read counts toward the record's worth.
func (t *Table) Pin(key string, hit bool) (Pinned, Presence) {
	t.mu.Lock()
	defer t.mu.Unlock()
	found := t.find(key)
	if found.record == 0 {
		return Pinned{}, t.missing(found.hash)
	}
	t.pool.Pin(blockOf(found.record))
	r := t.record(found.record)
	if hit {
		t.usage.addHits(r, 1)
	}
	return Pinned{Info: r.Info(), Value: r.Value(), ValueAddr: found.record + r.ValueOffset(), table: t, record: found.record}, Resident
}

// Unpin ends the pin, and must be called only once. It does nothing for a Pinned that has no record, such as the zero one.
func (p *Pinned) Unpin() {
	if t := p.table; t != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.pool.Unpin(blockOf(p.record))
	}
}

// List is [request.ListPage] over the resident keys. An entry's Meta is valid only during the call of keep or take that
// is given it. Those two must not use the table.
func (t *Table) List(q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return request.ListPage(&cursor{table: t}, q, keep, take)
}

// cursor is a [request.Cursor] over the tree. It is valid only while mu is held.
type cursor struct {
	table *Table
	at    uint64
}

func (c *cursor) Seek(key string) bool {
	c.at = c.table.tree.seek(key)
	return c.at != 0
}

func (c *cursor) Next() bool {
	c.at = c.table.tree.next(c.at)
	return c.at != 0
}

func (c *cursor) Entry() kvstore.Entry {
	r := c.table.record(c.at)
	return kvstore.Entry{Key: string(r.Key()), Info: r.Info()}
}
