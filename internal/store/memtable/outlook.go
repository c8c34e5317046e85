package memtable

import (
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store/alloc"
)

// ReserveOutlook says whether a call of [Table.Reserve] that found no room may find some soon.
func (e *Table) ReserveOutlook(key string, size uint64, meta []byte) alloc.Outlook {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.pool.Outlook(linksSize+layout.ValueOffset(len(key), len(meta), size)+size, 0)
}

// GrowOutlook is [Table.ReserveOutlook] for [Table.Grow].
func (e *Table) GrowOutlook(r *Reservation, size uint64) alloc.Outlook {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.pool.Outlook(linksSize+r.ValueAddr-r.record+size, blockOf(r.record))
}
