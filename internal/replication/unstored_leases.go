package replication

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// maxUnstoredLeases and maxUnstoredTerms bound the heap that unstored leases take.
const maxUnstoredLeases, maxUnstoredTerms = 4096, 64

// unstoredLeases has the leases of readers that found no room for their keys. A full node must stay readable, and whatever
// frees its memory is just what would take a reader's pieces. Only the primary knows of such a lease, so if the partition
// moves it is missing until its next renewal.
type unstoredLeases struct {
	mu    sync.Mutex // guards byKey
	byKey map[string]kvstore.Info
}

func newUnstoredLeases() *unstoredLeases { return &unstoredLeases{byKey: map[string]kvstore.Info{}} }

var (
	errNoReaderLease   = fmt.Errorf("%w: only a reader's lease can be kept without being stored", kvstore.ErrDenied)
	errTooManyUnstored = fmt.Errorf("%w: it has no room for another reader", kvstore.ErrFull)
)

// KeepUnstored takes or renews a reader's lease, for a put with [request.WriteOptions.Unstored].
func (p *Primary) KeepUnstored(w store.Wait, key string, options *request.WriteOptions) error {
	if hidden.NameOf(key).Kind != hidden.ReaderLease || len(options.Meta) > maxUnstoredTerms {
		return errNoReaderLease
	}
	at, now, u := p.locate(key), p.env.Clock(), p.unstored
	if at.epoch == 0 {
		return p.checkServing(at)
	}
	if options.Lease != nil {
		if err := p.checkLease(w, at, options.Lease.Key(hidden.Owner(key))); err != nil {
			return err
		}
	}
	u.mu.Lock()
	maps.DeleteFunc(u.byKey, func(_ string, lease kvstore.Info) bool { return !now.Before(lease.Expires) })
	var err error
	if _, renews := u.byKey[key]; renews || len(u.byKey) < maxUnstoredLeases {
		expires := now.Add(min(options.TTL, request.MaxLeaseTime))
		u.byKey[key] = kvstore.Info{Generation: p.generations.Next(now), Meta: slices.Clone(options.Meta), Expires: expires}
	} else {
		err = errTooManyUnstored
	}
	u.mu.Unlock()
	return cmp.Or(p.checkServing(at), err)
}

// forget ends a lease, if it is here.
func (u *unstoredLeases) forget(key string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.byKey, key)
}

// listUnstored returns the unstored leases that have not expired, and whose keys are selected.
func (p *Primary) listUnstored(selected func(key string) bool) (entries []kvstore.Entry) {
	now, u := p.env.Clock(), p.unstored
	u.mu.Lock()
	defer u.mu.Unlock()
	for key, lease := range u.byKey {
		if now.Before(lease.Expires) && selected(key) {
			entries = append(entries, kvstore.Entry{Key: key, Info: lease})
		}
	}
	return entries
}
