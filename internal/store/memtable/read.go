package memtable

import (
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Pinned is a record that stays in place, unchanged, until [Pinned.Unpin], even
// if its key is replaced or deleted.
type Pinned struct {
	// Info's Meta and Value are in place.
	Info      kvstore.Info
	Value     []byte
	ValueAddr uint64
	// Offset is where in the whole value Value starts. It is only a part after a ranged read from the disk.
	Offset uint64

	table  *Table
	record uint64
}

// Pin returns the current record of key, if it is resident. hit counts the read.
func (e *Table) Pin(key string, hit bool) (Pinned, Presence) {
	e.mu.Lock()
	defer e.mu.Unlock()
	found := e.find(key)
	if found.record == 0 {
		return Pinned{}, e.presence(found)
	}
	e.pool.Pin(blockOf(found.record))
	r := e.record(found.record)
	if hit {
		e.usage.addHits(r, 1)
	}
	return Pinned{Info: r.Info(), Value: r.Value(), ValueAddr: found.record + r.ValueOffset(), table: e, record: found.record}, Resident
}

// Unpin ends the pin. It does nothing for a Pinned that has no record, such as the zero value.
func (p *Pinned) Unpin() {
	if e := p.table; e != nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.pool.Unpin(blockOf(p.record))
	}
}

// List is [request.ListPage] of the resident keys. An entry's Meta is valid only during
// the call that is given it, which must not use the engine.
func (e *Table) List(q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return request.ListPage(&cursor{engine: e}, q, keep, take)
}

type cursor struct {
	engine *Table
	at     uint64
}

func (c *cursor) Seek(key string) bool {
	c.at = c.engine.tree.seek(key)
	return c.at != 0
}

func (c *cursor) Next() bool {
	c.at = c.engine.tree.next(c.at)
	return c.at != 0
}

func (c *cursor) Entry() kvstore.Entry {
	r := c.engine.record(c.at)
	return kvstore.Entry{Key: string(r.Key()), Info: r.Info()}
}
