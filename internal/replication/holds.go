package replication

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// maxHeld bounds the holds that one node has at once.
const maxHeld = 1 << 18

// holds has the keys that clients have read with [kvstore.Hold], which must neither be evicted nor expire for now. Only the
// primary knows them, and only in memory.
type holds struct {
	env Env
	// lastEnd is when the last hold ends, or 0 if there is none. A node without holds therefore takes no lock.
	lastEnd atomic.Int64

	// mu guards the fields below, and changes of lastEnd.
	mu sync.Mutex
	// byKey is indexed by the keys' hashes, since holding one key too many does no harm. count is the number of its holds.
	byKey map[uint64][]hold
	count int
	// pruneAt is the size at which holds that have ended are removed. A full table is not pruned before pruneAfter.
	pruneAt    int
	pruneAfter time.Duration
}

// hold is one holder's hold of a key. All of a user's holds have the holder 0.
type hold struct {
	holder uint64
	end    time.Duration
}

// hold holds a key for d if it still has a value, and reports whether it has. It takes the partition's lock, to wait for
// an eviction that is under way.
func (p *Primary) hold(w store.Wait, s *partitionState, key string, holder uint64, d time.Duration) (present bool, err error) {
	if !s.acquire(w.Allowed()) {
		return false, store.ErrWouldWait
	}
	defer s.lock.Unlock()
	if current, err := p.store.Stat(w, key); err != nil || !current.Exists() || p.hasExpired(key, &current.Info) {
		return false, err
	}
	return true, p.holds.add(key, holder, d)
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
		h.byKey, h.count = map[uint64][]hold{}, 0 // which frees the old table
	}
	return slices.ContainsFunc(h.byKey[xxh3.HashString(key)], func(one hold) bool { return now < one.end })
}

// add holds a key for d from now. It may shorten the hold of the same holder, unless that is 0.
func (h *holds) add(key string, holder uint64, d time.Duration) error {
	hash, now := xxh3.HashString(key), h.env.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.count >= h.pruneAt && (h.count < maxHeld || now >= h.pruneAfter) {
		h.prune(now)
	}
	ofKey := h.byKey[hash]
	switch i := slices.IndexFunc(ofKey, func(one hold) bool { return one.holder == holder }); {
	case i >= 0 && holder == 0:
		ofKey[i].end = max(ofKey[i].end, now+d)
	case i >= 0:
		ofKey[i].end = now + d
	case h.count >= maxHeld:
		return fmt.Errorf("%w: a node holds at most %d keys at once", kvstore.ErrFull, maxHeld)
	default:
		h.byKey[hash] = append(ofKey, hold{holder, now + d})
		h.count++
	}
	h.lastEnd.Store(max(h.lastEnd.Load(), int64(now+d)))
	return nil
}

// prune removes the holds that have ended. It needs mu.
func (h *holds) prune(now time.Duration) {
	h.count = 0
	for hash, ofKey := range h.byKey {
		ofKey = slices.DeleteFunc(ofKey, func(one hold) bool { return one.end <= now })
		h.count += len(ofKey)
		h.byKey[hash] = ofKey
		if len(ofKey) == 0 {
			delete(h.byKey, hash)
		}
	}
	h.pruneAt, h.pruneAfter = min(max(2*h.count, 1<<10), maxHeld), now+100*time.Millisecond
}
