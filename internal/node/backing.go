package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// This file has the goroutines and the waits of backed prefixes. [replication.Backing] says what is to be done, and the node's
// [Buckets] do it.

// Buckets is the part of a [Gateway] that moves values between the cluster and the buckets of backed prefixes.
type Buckets interface {
	// LookUp and WriteBack are the functions that [replication.Lookup.Run] and [replication.WriteBack.Run] take.
	LookUp(context.Context, *replication.Lookup) error
	WriteBack(context.Context, *replication.WriteBack) (bytes int64, err error)
	// EvictCompound is the function that [replication.Backing.Drop] takes.
	EvictCompound(ctx context.Context, owner string) error
	// ListBuckets is [request.ListPage] over the objects of backed prefixes.
	ListBuckets(ctx context.Context, policies clustermap.Policies, q kvstore.Query, take func(kvstore.Entry) bool) (next string, err error)
	// Probe returns an error unless the node can list a folder of a bucket.
	Probe(ctx context.Context, url string) error
}

// startBacking runs the tasks of backed prefixes until the node begins to close.
func (n *Node) startBacking() {
	for _, task := range []func(){n.scanBacked, n.startWriteBacks, n.dropCompounds, n.storeWatermarks} {
		n.background.Go(task)
	}
}

// scanBacked finds the dirty keys after each takeover.
func (n *Node) scanBacked() {
	n.peers.repeat(func() time.Duration {
		if failed := n.replicator.Backing.Scan(n.alive); failed {
			return time.Second
		}
		return n.member.IdleWait()
	})
}

// afterEachChange runs step now, and whenever the state of the backed prefixes has changed.
func (n *Node) afterEachChange(step func()) {
	for n.alive.Err() == nil {
		changed := n.replicator.Backing.Changed.Next()
		step()
		select {
		case <-changed:
		case <-n.alive.Done():
		}
	}
}

// startWriteBacks gives each write-back a goroutine.
func (n *Node) startWriteBacks() {
	n.afterEachChange(func() {
		for n.alive.Err() == nil {
			w := n.replicator.Backing.NextWriteBack()
			if w == nil {
				return
			}
			n.background.Go(func() { n.writeBack(w) })
		}
	})
}

func (n *Node) writeBack(w *replication.WriteBack) {
	err := w.Run(n.alive, func(w *replication.WriteBack) (int64, error) { return n.gateway.WriteBack(n.alive, w) })
	if err != nil && !errors.Is(err, kvstore.ErrConflict) && !errors.Is(err, request.ErrRetry) && n.alive.Err() == nil {
		n.config.Logger.Warn("a key cannot be written back; trying again", "key", w.Key, "error", err)
	}
}

// dropCompounds evicts the compound values that eviction has chosen.
func (n *Node) dropCompounds() {
	n.afterEachChange(func() {
		n.replicator.Backing.Drop(func(owner string) error { return n.gateway.EvictCompound(n.alive, owner) })
	})
}

// watermarkInterval is how long a key may be clean before a new primary would know that.
const watermarkInterval = 2 * time.Second

func (n *Node) storeWatermarks() {
	n.afterEachChange(func() {
		if err := retry.Sleep(n.alive, watermarkInterval); err == nil {
			n.replicator.Backing.StoreWatermarks(n.alive)
		}
	})
}

// startLookup returns the lookup of a key, and starts it unless it is running.
func (n *Node) startLookup(key string, wantsValue bool) (*replication.Lookup, error) {
	l, isNew, err := n.replicator.Backing.LookUp(key, wantsValue)
	if isNew {
		// It serves all who ask, so it does not end with the first caller's session.
		n.background.Go(func() {
			l.Run(n.alive, func(l *replication.Lookup) error { return n.gateway.LookUp(n.alive, l) })
		})
	}
	return l, err
}

// maxLookups bounds the lookups of one request. It needs another if its key is written or evicted just after the first.
const maxLookups = 8

// maxPinnedWait is how long a frame that has pinned values waits for fetches. Its client releases those only after the whole frame
// is answered, and a fetch may need their memory.
const maxPinnedWait = 100 * time.Millisecond

// maxSlowBytesForLookups is how much of [maxSlowBytes] a session may have in use when a request begins to wait for a bucket. The rest
// is for the puts of fetches, which share the node's own session with the misses of stock TensorStore that wait for them.
const maxSlowBytesForLookups = maxSlowBytes * 3 / 4

var errTooManyMisses = request.RetryError("too many of this client's requests are waiting for a bucket")

// withLookups makes a call, and makes it again after each lookup that it needs. It is called through [frame.callUnlocking].
func (f *frame) withLookups(w store.Wait, key string, wantsValue bool, call func(store.Wait) error) error {
	err := call(w)
	for tries := 0; tries < maxLookups && errors.Is(err, replication.ErrNeedsLookup); tries++ {
		// A frame that is not slow yet still holds mu.
		if !f.wait.Allowed() && f.slowBytes >= maxSlowBytesForLookups {
			return f.session.refuse(monitor.RefusedWaiting, errTooManyMisses)
		}
		if !w.Allowed() {
			return store.ErrWouldWait
		}
		var outOfTime <-chan time.Time
		if wantsValue && !f.firstPin.IsZero() {
			left := maxPinnedWait - time.Since(f.firstPin)
			if left <= 0 {
				return errTooMuchLoaded
			}
			outOfTime = time.After(left)
		}
		l, refusal := f.node.startLookup(key, wantsValue)
		if refusal != nil {
			return refusal
		}
		f.startLaterLookups()
		select {
		case <-l.Done:
		case <-outOfTime:
			return errTooMuchLoaded
		case <-f.session.alive.Done():
			return kvstore.ErrUnavailable
		}
		if l.Err != nil {
			return l.Err
		}
		w.Until = time.Now().Add(store.MaxWait)
		err = call(w)
	}
	return err
}

// renewLookup is for a conditional commit, whose lookup was made for its reservation and may have ended since. If it has, the commit is
// refused, and this has the answer ready for the client's next try.
func (f *frame) renewLookup(key string) {
	if f.node.replicator.Backing.NeedsLookup(store.Wait{}, key, false) {
		_, _ = f.node.startLookup(key, false) // The commit is refused in any case.
	}
}

// lookupsAhead is how many of a frame's later requests have their keys looked up while one waits for its own. A frame runs in order,
// so a batch would otherwise ask the bucket for one key at a time. More could evict values before they are read.
const lookupsAhead = 32

// startLaterLookups starts the lookups that the frame's next requests will need.
func (f *frame) startLaterLookups() {
	var decoder request.Decoder
	backing, rest := &f.node.replicator.Backing, f.later
	for range lookupsAhead {
		r, next, err := decoder.Decode(rest, f.session.protocol)
		if err != nil {
			return
		}
		rest = next
		key, wantsValue, needed := lookupOf(r)
		if needed && authorize(f.session.grant, r) == nil && backing.NeedsLookup(store.NewWait(f.node.alive), key, wantsValue) {
			// The key must not point into the frame, which the lookup may outlast. A refusal is given to the request itself.
			_, _ = f.node.startLookup(strings.Clone(key), wantsValue)
		}
	}
}

// lookupOf says which lookup a request needs if its key is not resident.
func lookupOf(r request.Request) (key string, wantsValue, needed bool) {
	switch r := r.(type) {
	case *request.Get:
		return r.Key, readSpecOf(r).WantsValue(), !r.Options.ResidentOnly && !r.Options.MemoryOnly
	case *request.Put:
		return r.Key, false, r.Options.HasUserCondition()
	case *request.Reserve:
		return r.Key, false, r.Options.HasUserCondition()
	case *request.Delete:
		return r.Key, false, r.Options.HasUserCondition()
	default:
		return "", false, false
	}
}

// awaitBarrier waits until the buckets have the writes so far that a barrier selects, and returns the partitions that this holds for.
func (n *Node) awaitBarrier(ctx context.Context, barrier replication.Barrier) (clustermap.Set, error) {
	backing := &n.replicator.Backing
	backing.SetBarrier(&barrier)
	for {
		changed, began := backing.Changed.Next(), time.Now()
		served, err := backing.Passed(&barrier)
		if served != nil || err != nil {
			return served, err
		}
		// Each look holds up the writes, so the looks must be a small part of the time.
		if err := retry.Sleep(ctx, 20*time.Since(began)); err != nil {
			return nil, fmt.Errorf("%w: %w", kvstore.ErrUnavailable, err)
		}
		retry.SleepUnless(ctx, 100*time.Millisecond, changed)
	}
}

// mayRead returns a function that selects the keys with a prefix that the session may read. It must neither wait for other keys,
// nor see their names in an error.
func (f *frame) mayRead(prefix string) func(key string) bool {
	grant := f.session.grant
	return func(key string) bool { return strings.HasPrefix(key, prefix) && grant.May(auth.ReadOnly, key) == nil }
}

// writeBackUnlocking answers once the buckets have the earlier writes, and a later primary would know that.
func (f *frame) writeBackUnlocking(r *request.WriteBack) error {
	if !f.wait.Allowed() {
		return store.ErrWouldWait
	}
	var reply request.Reply
	reply.Err = f.callUnlocking(func(store.Wait) (err error) {
		reply.Served, err = f.node.awaitBarrier(f.session.alive, replication.Barrier{Prefix: r.Prefix, Selects: f.mayRead(r.Prefix)})
		if err == nil {
			f.node.replicator.Backing.StoreWatermarks(f.node.alive)
		}
		return err
	})
	return f.conclude(reply)
}

// refresh forgets the lookups of a prefix.
func (f *frame) refresh(r *request.Refresh) error {
	served, err := f.node.replicator.Backing.ForgetLookups(f.mayRead(r.Prefix))
	return f.conclude(request.Reply{Served: served, Err: err})
}

// awaitDeletes comes before a listing of resident keys that buckets will add to. A bucket would list a key whose delete it has not had.
// awaitDeletes returns the partitions in which there is none of those any more.
func (f *frame) awaitDeletes(w store.Wait, q kvstore.Query) (clustermap.Set, error) {
	if !w.Allowed() {
		return nil, store.ErrWouldWait
	}
	selects := func(key string) bool {
		return strings.HasPrefix(key, q.Prefix) && key >= q.Start && (q.End == "" || key < q.End)
	}
	return f.node.awaitBarrier(f.session.alive, replication.Barrier{Prefix: q.Prefix, Selects: selects, OnlyDeletes: true})
}

// writeBackBeforeStop gives the buckets the dirty keys of the partitions that no other node has taken over.
func (n *Node) writeBackBeforeStop(ctx context.Context) error {
	m := n.replicator.Map()
	if m == nil || len(m.Policies.Backed("")) == 0 || !slices.ContainsFunc(m.Partitions, func(p clustermap.Partition) bool { return p.Primary() == n.id() }) {
		return nil
	}
	_, err := n.awaitBarrier(ctx, replication.Barrier{Selects: func(string) bool { return true }})
	n.replicator.Backing.StoreWatermarks(ctx)
	if err != nil && !n.store.Durable() {
		return fmt.Errorf("the node has stopped, and writes that were not flushed may be missing from their buckets: %w", err)
	}
	return nil
}
