package replication

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// Env is the node's clocks and its way to the other nodes. Package node has the real one, and tests/simulation
// another. Only a [Lock] is ever held during a call that can block.
type Env interface {
	// Now reads a monotonic clock, by which leases run.
	Now() time.Duration
	// Clock reads the time of day, by which keys expire.
	Clock() time.Time
	// Sleep may end early, for example when there is a new map.
	Sleep(ctx context.Context, d time.Duration)
	// NewBackoff returns the pauses of a retry loop. Their jitter is random, so a simulation supplies its own.
	NewBackoff(first, limit time.Duration) retry.Backoff
	// NewLock returns the lock of one partition.
	NewLock() Lock
	// RenewLeaseSoon asks for a report to be sent soon. The grant that answers it also brings the latest map.
	RenewLeaseSoon()
	// RecoverKeysSoon asks for [LostKeys.Recover] to be run soon.
	RecoverKeysSoon()
	// EvictBlocksSoon asks for [Evictor.Announce] and [Evictor.Follow] to be run soon.
	EvictBlocksSoon()
	// Send sends the batches in parallel, sets their results, and returns when all are answered or have timed out.
	// A batch with large values gets more time than timeout. Batches may share requests, so Send must not change them.
	Send(ctx context.Context, batches []*Batch, timeout time.Duration)

	// Each of these calls runs a method on the node that the request names: Claim runs [Follower.HandleClaim], and
	// so on. All are safe to repeat.
	Claim(ctx context.Context, req *peer.ClaimRequest) (*peer.ClaimResponse, error)
	Compare(ctx context.Context, req *peer.CompareRequest) (*peer.CompareResponse, error)
	FinishBackfill(ctx context.Context, req *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error)
	Fetch(ctx context.Context, req *peer.FetchRequest) (*peer.FetchResponse, error)
}

// Lock is a mutex that may be held while waiting in an [Env]. A simulation needs its own, to switch between tasks.
type Lock interface {
	sync.Locker
	TryLock() bool
}

// Batch is requests for one node. Most are [request.Replicate], for its [Follower.HandleReplicate].
type Batch struct {
	To       clustermap.NodeID
	Requests []request.Request
	// Results has an error for each request. Each starts as [ErrNoAnswer], and [Env.Send] sets those that are answered.
	Results []error

	// updates has the update that each request was made from, if the batch is part of a round.
	updates []*update
}

// newBatch returns a batch with room for so many requests.
func newBatch(to clustermap.NodeID, size int) *Batch {
	return &Batch{To: to, Requests: make([]request.Request, 0, size), Results: make([]error, 0, size), updates: make([]*update, 0, size)}
}

// UploadOf returns [Write.Upload] of the write whose value a request carries, or nil.
func (b *Batch) UploadOf(i int) any {
	if i >= len(b.updates) || b.updates[i].request.Round != request.RoundWrite {
		return nil
	}
	return b.updates[i].write.Upload
}

// ErrNoAnswer is the result of a request that may or may not have arrived.
var ErrNoAnswer = errors.New("no answer")

// Store is what this package uses of a node's store. Package store documents the methods. It is an interface so that a
// simulation can put a disk of its own behind it.
type Store interface {
	// These read keys.
	Stat(w store.Wait, key string) (store.Summary, error)
	Pin(w store.Wait, key string, want store.ReadSpec) (store.Pinned, error)
	View(keys []string, view store.Viewer)
	List(w store.Wait, q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string, err error)
	Walk(ctx context.Context, keep func(key string) bool, visit func([]kvstore.Entry) bool) error

	// These change them, in the steps that package store describes.
	Reserve(w store.Wait, key string, size uint64, meta []byte) (store.Reservation, error)
	Admit(w store.Wait, c *store.Change, primary bool) error
	AdmitsAll() bool
	Replace(key string, r store.Reservation, info kvstore.Info) (oldExpiry time.Time)
	Cancel(c *store.Change)
	Apply(c *store.Change)
	ApplyDurably(ctx context.Context, changes []*store.Change, alone bool) error

	// These queue notes for the data folder, and wait for what has been queued.
	Durability() store.Durability
	Note(name string, note []byte)
	PrepareAck(ctx context.Context, alone bool) error
	Flush(ctx context.Context) error
	SavedChanges() uint64
	Stuck() time.Duration

	// These count what the keys take, and pick those that may go.
	SetMap(self clustermap.NodeID, m *clustermap.Map)
	Counts() *store.Counts
	Capacity() uint64
	SpaceUsage() (used, free int64)
	Victims(w store.Wait, prefix string, accept func(key string, g kvstore.Generation) bool) ([]store.Victim, error)
	Blocks() *store.BlockOrder
	Expired(w store.Wait, now time.Time) (keys []string, more bool)
	SetReclaimer(r store.Reclaimer)
}
