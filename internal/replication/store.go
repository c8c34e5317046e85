package replication

import (
	"context"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Store is what a node needs of [store.Store], which documents the methods. It is an
// interface so that a simulation can put a disk of its own behind it.
type Store interface {
	SetMap(self clustermap.NodeID, m *clustermap.Map)

	// These read keys.
	Stat(w store.Wait, key string) (store.Summary, error)
	Pin(w store.Wait, key string, want store.ReadSpec) (store.Pinned, error)
	List(w store.Wait, q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string, err error)
	Walk(ctx context.Context, keep func(key string) bool, visit func([]kvstore.Entry) bool) error
	Expired(w store.Wait, now time.Time) (keys []string, more bool)

	// These change them.
	Reserve(w store.Wait, key string, size uint64, meta []byte) (store.Reservation, error)
	Admit(w store.Wait, c *store.Change, primary bool) error
	Cancel(c *store.Change)
	Apply(c *store.Change)
	ApplyDurably(ctx context.Context, changes []*store.Change, alone bool) error

	// These concern the disk.
	Durability() store.Durability
	Note(name string, note []byte)
	PrepareAck(ctx context.Context, alone bool) error
	Flush(ctx context.Context) error
	SavedChanges() uint64
	Stuck() time.Duration

	// These concern room.
	Counts() *store.Counts
	Capacity() uint64
	SpaceUsage() (used, free int64)
	Victims(w store.Wait, prefix string, accept func(key string) bool) ([]store.Victim, error)
	SetReclaimer(r store.Reclaimer)
}
