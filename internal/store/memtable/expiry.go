package memtable

import (
	"cmp"

	"github.com/remotedram/remotedram/internal/protocol/request"
)

// expiry is the state of the search for expired records. No index orders them by time. Instead the table keeps a lower
// bound on their expiries, and walks all keys once that time has come. Times are those of [request.Millis], and 0 is never.
type expiry struct {
	// soonest is the bound: no record expires before it.
	soonest int64
	// nextSoonest is the same for the records that the walk has passed, or that were written since it began.
	nextSoonest int64
	// cursor is the key at which the walk goes on. It is empty between two walks.
	cursor string
}

// include lowers both bounds to cover an expiry.
func (x *expiry) include(expires int64) {
	if expires != 0 {
		x.soonest, x.nextSoonest = min(cmp.Or(x.soonest, expires), expires), min(cmp.Or(x.nextSoonest, expires), expires)
	}
}

// Expired looks at the next page of the resident keys, and returns those that have expired by now. It reports whether
// the walk goes on. It starts a walk only if some key may have expired.
func (t *Table) Expired(now int64) (keys []string, more bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	x := &t.expiry
	if x.cursor == "" {
		if x.soonest == 0 || now < x.soonest {
			return nil, false
		}
		x.nextSoonest = 0
	}
	for at, left := t.tree.seek(x.cursor), request.MaxPageSize; at != 0; at, left = t.tree.next(at), left-1 {
		r := t.record(at)
		if left == 0 {
			x.cursor = string(r.Key())
			return keys, true
		}
		x.include(r.Expires())
		if r.Expires() != 0 && r.Expires() <= now {
			keys = append(keys, string(r.Key()))
		}
	}
	x.soonest, x.cursor = x.nextSoonest, ""
	return keys, false
}
