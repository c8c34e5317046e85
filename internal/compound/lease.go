package compound

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/random"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// A lease lasts for leaseFactor times a node's own lease, which is many failovers, and is renewed renewals times in that time.
const leaseFactor, renewals = 20, 10

func leaseTime(m *clustermap.Map) time.Duration {
	return min(leaseFactor*m.Lease, request.MaxLeaseTime)
}

// terms is what a lease says beside its name. It is stored as the key's meta, so that a listing returns it.
type terms struct {
	// target is the root page of a version that the holder reads, or has the ID of the pieces that it reads. It may be zero.
	target hidden.Name
	// base is the number of the version that a transaction began on, and allowLoss is [Head.AllowLoss].
	base      uint64
	allowLoss bool
	// lost is not stored. It says that a crash has lost the lease's key. Nothing may be stored that could expire, so a sweep deletes it.
	lost bool
}

func (t *terms) code(c *wire.Coder) {
	request.CodeName(c, &t.target)
	wire.Int(c, &t.base)
	c.Bool(&t.allowLoss)
}

// Lease keeps hidden keys from being collected, until it is released or its process stops renewing it. It can also keep
// pieces from being evicted.
type Lease struct {
	store Store
	owner string
	name  hidden.Name
	terms terms
	ttl   time.Duration
	// holder names the lease's holds.
	holder uint64

	// stop ends the goroutine that renews the lease, and renewing waits for it.
	stop     context.CancelFunc
	renewing sync.WaitGroup
	release  sync.Once
	// forget keeps the client from releasing the lease when it is closed.
	forget atomic.Pointer[func()]

	mu   sync.Mutex // guards held
	held []string
}

// takeLease writes a new lease and starts to renew it.
func takeLease(ctx context.Context, s Store, owner string, kind hidden.Kind, t terms) (*Lease, error) {
	m, err := s.Map(ctx)
	if err != nil {
		return nil, err
	}
	name := placeBeside(m, owner, hidden.Name{Kind: kind, ID: hidden.NewID()})
	l := &Lease{store: s, owner: owner, name: name, terms: t, ttl: leaseTime(m), holder: random.ID()}
	err = l.put(ctx, nil)
	if err != nil {
		return nil, withoutDoubt(ctx, err) // It is only the lease that may have been written, and that will expire.
	}
	alive, stop := context.WithCancel(s.Alive())
	l.stop = stop
	l.renewing.Go(func() { l.renew(alive) })
	l.forget.Store(new(s.BeforeClose(l.Release)))
	return l, nil
}

// withoutDoubt restates [kvstore.ErrOutcomeUnknown] for the write of a hidden key, which leaves the user's key unchanged.
func withoutDoubt(ctx context.Context, err error) error {
	if !errors.Is(err, kvstore.ErrOutcomeUnknown) {
		return err
	} else if ctx.Err() != nil {
		return ctx.Err()
	}
	return fmt.Errorf("%w: a part of the value got no answer", kvstore.ErrUnavailable)
}

// put writes the lease, on the condition that the required one exists, unless that is nil. A reader's needs no room in the store.
func (l *Lease) put(ctx context.Context, required *hidden.Name) error {
	options := request.WriteOptions{Meta: encode(l.terms.code), TTL: l.ttl, Pinned: true, Lease: required}
	w := Write{Key: l.name.Key(l.owner), Options: options}
	_, err := writeOne(ctx, l.store, w)
	if l.name.Kind == hidden.ReaderLease && errors.Is(err, kvstore.ErrFull) {
		w.Options.Unstored = true
		_, err = writeOne(ctx, l.store, w)
	}
	return err
}

// renew runs until ctx ends, or a writer's lease has. It goes on after any other failure, which the next try may mend.
func (l *Lease) renew(ctx context.Context) {
	required := &l.name
	if l.name.Kind == hidden.ReaderLease {
		required = nil // It may come back, since a reader loses nothing by finding a piece gone.
	}
	for retry.Sleep(ctx, l.ttl/renewals) == nil {
		// A busy node could keep the put waiting for longer than the lease lasts.
		bounded, cancel := context.WithTimeout(ctx, 2*l.ttl/renewals)
		err := l.put(bounded, required)
		cancel()
		if errors.Is(err, request.ErrLeaseEnded) {
			return
		} else if err != nil {
			// A hold needs no room, and postpones the expiry of the key that is there.
			_, _ = l.setHolds(ctx, []string{l.name.Key(l.owner)}, l.ttl)
		}
		l.holdAll(ctx, l.ttl)
	}
}

// hasEnded reports whether a writer's lease is known to be gone.
func (l *Lease) hasEnded(ctx context.Context) bool {
	_, err := readOne(ctx, l.store, Read{Key: l.name.Key(l.owner), InfoOnly: true})
	return errors.Is(err, kvstore.ErrNotFound)
}

// hold keeps pieces from being evicted while the lease lasts. It returns [ErrPieceGone] if it is too late for that, and in any
// case each key's own result.
func (l *Lease) hold(ctx context.Context, keys []string) ([]Read, error) {
	l.mu.Lock()
	l.held = append(l.held, keys...)
	l.mu.Unlock()
	return l.setHolds(ctx, keys, l.ttl)
}

// holdAll has all the lease's holds end after d, as far as it can.
func (l *Lease) holdAll(ctx context.Context, d time.Duration) {
	l.mu.Lock()
	keys := slices.Clip(l.held)
	l.mu.Unlock()
	_, _ = l.setHolds(ctx, keys, d)
}

func (l *Lease) setHolds(ctx context.Context, keys []string, d time.Duration) ([]Read, error) {
	reads := make([]Read, len(keys))
	for i, key := range keys {
		reads[i] = Read{Key: key, Options: request.ReadOptions{Hold: d, Holder: l.holder}, InfoOnly: true}
	}
	return reads, ReadPieces(ctx, l.store, reads)
}

// Release ends the lease. If it cannot reach the nodes, the lease expires. It may be repeated, and does nothing for nil.
func (l *Lease) Release() {
	if l == nil {
		return
	}
	l.release.Do(func() {
		if forget := l.forget.Load(); forget != nil {
			(*forget)()
		}
		l.stop()
		l.renewing.Wait()
		ctx, cancel := cleanUpContext(l.store)
		defer cancel()
		_ = endLease(ctx, l.store, l.name.Key(l.owner))
		l.holdAll(ctx, time.Nanosecond)
	})
}

func endLease(ctx context.Context, s Store, key string) error {
	_, err := writeOne(ctx, s, Write{Key: key, Delete: true})
	return err
}

// isLost reports whether a listing's entry is that of a hidden key which a crash has lost.
func isLost(e kvstore.Entry) bool { return e.Info.Generation == kvstore.Generation{} }

// leasesOf returns the terms of an owner's leases, by their names.
func leasesOf(ctx context.Context, s Store, owner string) (map[hidden.Name]terms, error) {
	leases := map[hidden.Name]terms{}
	var unknown error
	list := func(q kvstore.Query) (kvstore.Page, error) {
		return s.ListBeside(ctx, owner, request.List{Query: q, Scope: request.Leases})
	}
	err := listAll(kvstore.Query{Prefix: hidden.Prefix(owner), End: hidden.LeasesEnd(owner)}, list, func(e kvstore.Entry) {
		name, t := hidden.NameOf(e.Key), terms{lost: isLost(e)}
		// A writer's terms of a later format may mean anything. A reader's cover nothing, or it could stop all sweeps.
		if err := decode(e.Info.Meta, "a lease", t.code); errors.Is(err, errors.ErrUnsupported) && name.Kind != hidden.ReaderLease {
			unknown = err
		}
		leases[name] = t
	})
	return leases, errors.Join(err, unknown)
}
