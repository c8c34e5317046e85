package engine

import (
	"github.com/remotedram/remotedram/internal/layout"
	"github.com/remotedram/remotedram/internal/memory"
)

// ReserveOutlook says whether a call of [Engine.Reserve] that found no room may find some soon.
func (e *Engine) ReserveOutlook(key string, size uint64, meta []byte) memory.Outlook {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.pool.Outlook(linksSize+layout.ValueOffset(len(key), len(meta), size)+size, 0)
}

// GrowOutlook is [Engine.ReserveOutlook] for [Engine.Grow].
func (e *Engine) GrowOutlook(r *Reservation, size uint64) memory.Outlook {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.pool.Outlook(linksSize+r.ValueAddr-r.record+size, blockOf(r.record))
}
