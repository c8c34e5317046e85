package memtable

import (
	"cmp"

	"github.com/remotedram/remotedram/internal/protocol/request"
)

// expiry is the state of the walks that look for expired records. Times are those of [request.Millis].
type expiry struct {
	// No record expires before soonest, nor any that the walk has passed or that has come since before soonestBehind.
	soonest, soonestBehind int64
	// next is the key at which a walk goes on, and is empty between two.
	next string
}

func sooner(a, b int64) int64 { return min(cmp.Or(a, b), cmp.Or(b, a)) }

func (x *expiry) note(expires int64) {
	if expires != 0 {
		x.soonest, x.soonestBehind = sooner(x.soonest, expires), sooner(x.soonestBehind, expires)
	}
}

// Expired looks at the next page of the resident keys, and returns those that have expired
// by now. It reports whether its walk goes on. It starts none unless some key may have.
func (e *Table) Expired(now int64) (keys []string, more bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	x := &e.expiry
	if x.next == "" {
		if x.soonest == 0 || now < x.soonest {
			return nil, false
		}
		x.soonestBehind = 0
	}
	for at, left := e.tree.seek(x.next), request.MaxPageSize; at != 0; at, left = e.tree.next(at), left-1 {
		r := e.record(at)
		if left == 0 {
			x.next = string(r.Key())
			return keys, true
		}
		if x.note(r.Expires()); r.Expires() != 0 && r.Expires() <= now {
			keys = append(keys, string(r.Key()))
		}
	}
	x.soonest, x.next = x.soonestBehind, ""
	return keys, false
}
