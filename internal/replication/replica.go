// Package replication is one node's part in keeping partitions: serving them as
// primary, following them as backup, and handing them on.
//
//   - A node answers for a partition only while its map makes it the primary, it
//     has reconciled the backups in that epoch, and its lease holds.
//   - Writes to a partition go in rounds, one at a time, each with a higher
//     sequence number. A follower takes only its map's epoch, and no lower number
//     than it has seen. So a late or repeated message changes nothing.
//   - The primary stores a write last, once every replica has it. Replicas can
//     therefore differ only in the keys of the latest round, which they remember.
//   - Each copy of a partition knows the latest round that it has, so copies can be
//     compared after a restart. None is dropped until the partition is whole elsewhere.
//   - A write's result is stored with it, so a client can find out whether it was applied.
//   - A key whose latest value is lost says so, until that is found, replaced or given up.
//
// It has no I/O and no clock of its own: all comes through a [Env], so a
// simulation can run it.
package replication

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// Env is all that a node can wait for. No lock but a [Lock] is held during its calls.
type Env interface {
	// Now reads a monotonic clock.
	Now() time.Duration
	// Clock reads the time of day, by which keys expire.
	Clock() time.Time
	// Sleep may end early, as when there is a new map.
	Sleep(ctx context.Context, d time.Duration)
	// NewBackoff returns the pauses of a retry loop. Their jitter is random, so a simulation supplies its own.
	NewBackoff(first, limit time.Duration) retry.Backoff
	NewLock() Lock
	// RenewLeaseSoon asks for a report to be sent soon.
	RenewLeaseSoon()
	// RecoverKeysSoon asks for [Replicator.RecoverLostKeys] to be run soon.
	RecoverKeysSoon()
	// Send sends the parcels side by side, and sets their results. It allows each
	// patience, and more for its size.
	Send(ctx context.Context, batches []*Batch, patience time.Duration)
	// Claim has a node run [Replicator.HandleClaim]. The other three have it run the methods of their names.
	Claim(ctx context.Context, req *peer.ClaimRequest) (*peer.ClaimResponse, error)
	Compare(ctx context.Context, req *peer.CompareRequest) (*peer.CompareResponse, error)
	FinishBackfill(ctx context.Context, req *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error)
	Fetch(ctx context.Context, req *peer.FetchRequest) (*peer.FetchResponse, error)
}

// Lock may be held while waiting in a [Env].
type Lock interface {
	sync.Locker
	TryLock() bool
}

// Batch is requests for one node, most of them updates to run [Replicator.HandleReplicate] on.
type Batch struct {
	To       clustermap.NodeID
	Requests []request.Request
	// Results has an error for each update: [ErrNoAnswer], or the follower's.
	Results []error
}

// Replicator is safe for concurrent use.
type Replicator struct {
	id    clustermap.NodeID
	store Store
	env   Env
	past  store.Recovered
	// durability is the store's. With [store.None] no write is noted, and [Replicator.SaveState] makes up for that.
	durability store.Durability

	// shares is set before the first map is: in [New] if the past has a map, or else under mu.
	shares      []share
	current     atomic.Pointer[clustermap.Map]
	leaseEnd    atomic.Int64
	sequence    atomic.Uint64
	generations request.Generations
	// marked is set while a report may have marks or copies, so that an idle node need not look for any.
	marked atomic.Bool
	// leaving is what the latest report said.
	leaving atomic.Bool
	// replicasFit is what the latest grant said.
	replicasFit atomic.Bool
	// These count the notes that must be synced before the node next acknowledges a write, as a primary and as a follower.
	beforeWrites, beforeFollows urgency
	// lostKeys is the sum of the shares' lost keys.
	lostKeys atomic.Int64

	results results
	holds   holds
	// expiring is set once any value may have a TTL.
	expiring         atomic.Bool
	evicted, expired atomic.Uint64

	mu      sync.Mutex
	lending lending
	// These have the time of the latest complaint about each backup, and each learner.
	accused, stalled complaints

	// These two are for [Replicator.Backfill] alone. untaught says since when it has failed with each learner.
	lastLearner clustermap.NodeID
	untaught    map[clustermap.NodeID]time.Duration
}

// share is this node's state of one partition. It has what every request needs, in one line of the CPU's cache.
type share struct {
	lock Lock
	// Each of these three is an epoch, or 0: that being served, that no longer taking
	// writes, and that whose last write has ended.
	serving, closed, released atomic.Uint64
	lesson                    atomic.Pointer[lesson]
	// damaged is set from when the disk fails to list the keys until they are no longer wanted.
	damaged atomic.Bool
	// hasLost is whether lost has any key.
	hasLost atomic.Bool
	*shareDetails
}

// shareDetails is the rest of a share.
type shareDetails struct {
	// mu is taken last, and is never held while waiting. To change what it guards takes the share's lock too, so either is enough to read.
	mu   sync.Mutex
	copy copyState
	lost map[string]lostKey

	// The rest is guarded by the share's lock. fence is the latest message from a primary, and claimed the claim that began the latest lesson.
	fence, claimed position
	// unsettled is the keys in which the replicas may differ.
	unsettled []unsettled
	// hasFormat1Note says that the disk still describes the copy as format 1 did.
	hasFormat1Note bool
	// stuckSince is when the takeover of epoch stuckIn first failed under a lease, or 0.
	stuckSince time.Duration
	stuckIn    uint64

	// spareSince is for [Replicator.DropStaleCopies] alone: when it first found the copy of no more use, or 0.
	spareSince time.Duration
}

// New returns a node that has no map yet. The store has only what the past has left.
func New(id clustermap.NodeID, store Store, past store.Recovered, env Env) *Replicator {
	n := &Replicator{
		id: id, store: store, past: past, env: env, durability: store.Durability(),
		accused: complaints{}, stalled: complaints{}, untaught: map[clustermap.NodeID]time.Duration{},
	}
	n.generations.Incarnation = uint64(id)
	n.recallResults()
	if past.Map != nil {
		n.makeShares(past.Map)
	}
	store.SetReclaimer(reclaimer{n})
	return n
}

func (n *Replicator) makeShares(m *clustermap.Map) {
	n.shares = make([]share, len(m.Partitions))
	for number := range n.shares {
		n.shares[number].lock, n.shares[number].shareDetails = n.env.NewLock(), new(shareDetails)
		n.recallCopy(m, number)
	}
	for _, key := range slices.Sorted(maps.Keys(n.past.Unsaved)) {
		generation := n.past.Unsaved[key]
		if number := m.PartitionOf(key); n.shares[number].copy.Holding {
			n.setLost(number, key, lostKey{generation: generation})
		} else {
			n.store.Note(store.UnsavedNote(key), nil)
		}
	}
	n.marked.Store(true)
}

// Map returns nil before the first grant.
func (n *Replicator) Map() *clustermap.Map { return n.current.Load() }

// ApplyGrant takes a grant, whose report was sent at that time. Grants may come in any order.
func (n *Replicator) ApplyGrant(grant *peer.Grant, sent time.Duration) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	// Before the map, which may make the node a learner.
	n.replicasFit.Store(grant.GetReplicasFit())
	m := n.Map()
	if len(grant.GetMap()) > 0 || m == nil {
		var err error
		if m, err = m.Update(grant.GetMap()); err != nil {
			return err
		}
		if n.shares == nil {
			n.makeShares(m)
		}
		if m != n.Map() {
			n.adopt(m)
		}
	}
	for _, use := range grant.GetRemoteUsage() {
		n.store.Counts().SetRemoteUsage(string(use.GetPrefix()), use.GetBytes())
	}
	// After the map: whoever sees the longer lease sees the map that it was granted under.
	if grant.GetGranted() {
		n.leaseEnd.Store(max(n.leaseEnd.Load(), int64(sent+m.Lease)))
	}
	return nil
}

func (n *Replicator) adopt(m *clustermap.Map) {
	n.store.SetMap(n.id, m)
	n.current.Store(m)
	n.marked.Store(true)
}

// DropLease ends the lease now. It must not run beside [Replicator.ApplyGrant].
func (n *Replicator) DropLease() {
	n.leaseEnd.Store(min(n.leaseEnd.Load(), int64(n.env.Now())))
}

// LeaseLeft is negative once the lease has ended.
func (n *Replicator) LeaseLeft() time.Duration {
	end := time.Duration(n.leaseEnd.Load())
	return end - n.env.Now()
}
