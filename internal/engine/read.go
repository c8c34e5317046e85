package engine

import (
	"iter"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// Pinned is a record that stays in place, unchanged, until [Engine.Unpin], even
// if its key is replaced or deleted.
type Pinned struct {
	// Info's Meta and Value are in place.
	Info      kvstore.Info
	Value     []byte
	ValueAddr uint64
	record    uint64
}

// Pin returns the current record of key, if it has one.
func (e *Engine) Pin(key string) (Pinned, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	addr := e.find(key).record
	if addr == 0 {
		return Pinned{}, false
	}
	e.pool.Hold(blockOf(addr))
	r := e.record(addr)
	return Pinned{Info: r.Info(), Value: r.Value(), ValueAddr: addr + r.ValueOffset(), record: addr}, true
}

// Unpin ends a pin.
func (e *Engine) Unpin(p Pinned) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pool.Unhold(blockOf(p.record))
}

// These bound the keys that one call lists, and looks at, under the lock.
const pageLimit, scanLimit = 1000, 4000

// List offers take the entries of one page, until it declines one. Their Meta
// is valid only during the call. Keys that keep refuses count as absent. List returns [kvstore.Page.Next].
func (e *Engine) List(q kvstore.Query, keep func(key string) bool, take func(kvstore.Entry) bool) (next string) {
	limit := pageLimit
	if q.Limit > 0 {
		limit = min(limit, q.Limit)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	for at, scanned := e.tree.seek(max(q.Start, q.Prefix)), 0; at != 0; scanned++ {
		r := e.record(at)
		key := string(r.Key())
		if !strings.HasPrefix(key, q.Prefix) || q.End != "" && key >= q.End {
			break
		}
		if scanned == scanLimit {
			return key
		} else if !keep(key) {
			at = e.tree.next(at)
			continue
		}
		entry := kvstore.Entry{Key: key, Info: r.Info()}
		if i := strings.Index(key[len(q.Prefix):], q.Delimiter); i >= 0 && q.Delimiter != "" {
			entry = kvstore.Entry{Key: key[:len(q.Prefix)+i+len(q.Delimiter)], IsPrefix: true}
		}
		if limit == 0 || !take(entry) {
			return key
		}
		if limit--; !entry.IsPrefix {
			at = e.tree.next(at)
		} else if end := kvstore.PrefixEnd(entry.Key); end != "" {
			at = e.tree.seek(end)
		} else {
			break
		}
	}
	return ""
}

// Pages yields, without their meta, the keys that keep accepts and that exist throughout, and
// perhaps others. The engine may be used between pages, but not by keep.
func (e *Engine) Pages(keep func(key string) bool) iter.Seq[[]kvstore.Entry] {
	return func(yield func([]kvstore.Entry) bool) {
		for q, more := (kvstore.Query{}), true; more; {
			var page []kvstore.Entry
			q.Start = e.List(q, keep, func(entry kvstore.Entry) bool {
				entry.Info.Meta = nil
				page = append(page, entry)
				return true
			})
			more = yield(page) && q.Start != ""
		}
	}
}
