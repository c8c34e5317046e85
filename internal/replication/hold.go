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

// holds has the keys that must neither be evicted nor expire for now. Only the primary knows them.
type holds struct {
	// last is when the last of them ends.
	last atomic.Int64

	mu sync.Mutex
	// ends is by the keys' hashes: to hold one key too many does no harm.
	ends map[uint64]time.Duration
	// pruneAt is the size at which those that have ended are removed, no earlier than pruneAfter.
	pruneAt    int
	pruneAfter time.Duration
}

func (n *Replicator) isHeld(key string) bool {
	h := &n.holds
	if h.last.Load() == 0 {
		return false
	}
	now := n.env.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	if now >= time.Duration(h.last.Load()) {
		h.last.Store(0)
		h.ends = nil
	}
	return now < h.ends[xxh3.HashString(key)]
}

// hold reports whether the key still has a value, and so is held. The share's lock keeps out an eviction that is under way.
func (n *Replicator) hold(w store.Wait, number int, key string, d time.Duration) (bool, error) {
	s := &n.shares[number]
	if w.Allowed() {
		s.lock.Lock()
	} else if !s.lock.TryLock() {
		return false, store.ErrWouldWait
	}
	defer s.lock.Unlock()
	if current, err := n.store.Stat(w, key); err != nil || !current.Exists() || n.lapsed(key, &current.Info) {
		return false, err
	}
	return true, n.holds.add(xxh3.HashString(key), n.env.Now(), d)
}

func (h *holds) add(hash uint64, now, d time.Duration) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.ends) >= h.pruneAt && (len(h.ends) < maxHeld || now >= h.pruneAfter) {
		maps.DeleteFunc(h.ends, func(_ uint64, end time.Duration) bool { return end <= now })
		h.pruneAt, h.pruneAfter = min(max(2*len(h.ends), 1<<10), maxHeld), now+100*time.Millisecond
	}
	if _, known := h.ends[hash]; !known && len(h.ends) >= maxHeld {
		return fmt.Errorf("%w: a node holds at most %d keys at once", kvstore.ErrFull, maxHeld)
	} else if h.ends == nil {
		h.ends = map[uint64]time.Duration{}
	}
	h.ends[hash] = max(h.ends[hash], now+d)
	h.last.Store(max(h.last.Load(), int64(now+d)))
	return nil
}
