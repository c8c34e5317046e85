package memtable

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// expiry is the state of the search for expired records. No index orders them by time. Instead the table keeps a lower
// bound on their expiries, and walks all keys once that time has come. Times are those of [request.Millis].
type expiry struct {
	// soonest is the bound: no record expires before it, except for those that the walk has yet to pass.
	soonest atomic.Int64

	// mu guards cursor, the key at which the walk goes on. That is empty between two walks.
	mu     sync.Mutex
	cursor string
}

// never is the bound of a table in which nothing expires.
const never = math.MaxInt64

// include lowers the bound to cover an expiry. A commit calls it under its shard's lock, so a walk that begins later finds
// the record.
func (x *expiry) include(expires time.Time) {
	for millis := request.Millis(expires); ; {
		if bound := x.soonest.Load(); bound <= millis || x.soonest.CompareAndSwap(bound, millis) {
			return
		}
	}
}

// Expired looks at the next page of the resident keys, and returns those that have expired by now. It reports whether
// the walk goes on. It starts a walk only if some key may have expired.
func (t *Table) Expired(now int64) (keys []string, more bool) {
	x := &t.expiry
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.cursor == "" {
		if now < x.soonest.Load() {
			return nil, false
		}
		x.soonest.Store(never)
	}
	x.cursor = t.List(kvstore.Query{Start: x.cursor}, func(kvstore.Entry) bool { return true }, func(e kvstore.Entry) bool {
		if expires := request.Millis(e.Info.Expires); expires != 0 {
			x.include(e.Info.Expires)
			if expires <= now {
				keys = append(keys, e.Key)
			}
		}
		return true
	})
	return keys, x.cursor != ""
}
