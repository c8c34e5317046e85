package replication

import (
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// maxHeld bounds the keys that one node holds at once.
const maxHeld = 1 << 18

// holds has the keys that clients have read with [kvstore.Hold], which must neither be evicted nor expire for now. Only the
// primary knows them, and only in memory.
type holds struct {
	env Env
	// lastEnd is when the last hold ends, or 0 if there is none. A node without holds therefore takes no lock.
	lastEnd atomic.Int64

	// mu guards the fields below, and changes of lastEnd.
	mu sync.Mutex
	// ends is indexed by the keys' hashes, since holding one key too many does no harm.
	ends map[uint64]time.Duration
	// pruneAt is the size at which holds that have ended are removed. A full table is not pruned before pruneAfter.
	pruneAt    int
	pruneAfter time.Duration
}

// hold holds a key for d if it still has a value, and reports whether it has. It takes the partition's lock, to wait for
// an eviction that is under way.
func (p *Primary) hold(w store.Wait, s *partitionState, key string, d time.Duration) (present bool, err error) {
	if !s.acquire(w.Allowed()) {
		return false, store.ErrWouldWait
	}
	defer s.lock.Unlock()
	if current, err := p.store.Stat(w, key); err != nil || !current.Exists() || p.hasExpired(key, &current.Info) {
		return false, err
	}
	return true, p.holds.add(key, d)
}

// has reports whether a key is held now.
func (h *holds) has(key string) bool {
	if h.lastEnd.Load() == 0 {
		return false
	}
	now := h.env.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	if now >= time.Duration(h.lastEnd.Load()) {
		h.lastEnd.Store(0)
		h.ends = map[uint64]time.Duration{} // which frees the old table
	}
	return now < h.ends[xxh3.HashString(key)]
}

// add holds a key for d from now. It never shortens a hold.
func (h *holds) add(key string, d time.Duration) error {
	hash, now := xxh3.HashString(key), h.env.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.ends) >= h.pruneAt && (len(h.ends) < maxHeld || now >= h.pruneAfter) {
		maps.DeleteFunc(h.ends, func(_ uint64, end time.Duration) bool { return end <= now })
		h.pruneAt, h.pruneAfter = min(max(2*len(h.ends), 1<<10), maxHeld), now+100*time.Millisecond
	}
	if _, known := h.ends[hash]; !known && len(h.ends) >= maxHeld {
		return fmt.Errorf("%w: a node holds at most %d keys at once", kvstore.ErrFull, maxHeld)
	}
	h.ends[hash] = max(h.ends[hash], now+d)
	h.lastEnd.Store(max(h.lastEnd.Load(), int64(now+d)))
	return nil
}
