package replication

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Expired returns how many keys the node has expired.
func (n *Replicator) Expired() uint64 { return n.expired.Load() }

// expiry returns that of a value that is stored now.
func (n *Replicator) expiry(key string, ttl time.Duration) time.Time {
	if ttl == 0 {
		ttl = n.Map().Policies.Of(key).TTL
	}
	if ttl == 0 || ttl == kvstore.Forever {
		return time.Time{}
	}
	return request.TimeOf(request.Millis(n.env.Clock().Add(ttl)) + 1)
}

func (n *Replicator) noteExpiry(info *kvstore.Info) {
	if !info.Expires.IsZero() && !n.expiring.Load() {
		n.expiring.Store(true)
	}
}

// lapsed reports whether a value is due to be deleted.
func (n *Replicator) lapsed(key string, info *kvstore.Info) bool {
	return !info.Expires.IsZero() && !n.env.Clock().Before(info.Expires) && !n.isHeld(key)
}

// expireNow is for a read, which may be repeated whatever became of the delete.
func (n *Replicator) expireNow(w store.Wait, key string) error {
	write := newDelete(key, byExpiry)
	if !n.TryWriteLocally(write) {
		if !w.Allowed() {
			return store.ErrWouldWait
		}
		n.Write(w.Context, []*Write{write})
	}
	switch {
	case errors.Is(write.Err, kvstore.ErrConflict):
		return nil
	case errors.Is(write.Err, kvstore.ErrOutcomeUnknown):
		return request.ErrMoved
	default:
		return write.Err
	}
}

// idlePages bounds those that one call of Expire looks at in vain.
const idlePages = 64

// Expire deletes the keys and the results of writes that have expired, and reports whether it has left any to look at.
func (n *Replicator) Expire(ctx context.Context) (more bool) {
	n.ageResults()
	more = n.Map() != nil
	for idle := 0; more && idle < idlePages && ctx.Err() == nil; {
		var freed uint64
		if freed, more = n.expireSome(store.NewWait(ctx)); freed == 0 {
			idle++
		}
	}
	return more
}

func (n *Replicator) expireSome(w store.Wait) (freed uint64, more bool) {
	keys, more := n.store.Expired(w, n.env.Clock())
	slices.Sort(keys)
	var writes []*Write
	for _, key := range slices.Compact(keys) {
		if n.enter(key).epoch != 0 {
			writes = append(writes, newDelete(key, byExpiry))
		}
	}
	for _, done := range n.remove(w, writes, false) {
		freed += uint64(done.Old.Payload) + recordOverhead
	}
	return freed, more
}
