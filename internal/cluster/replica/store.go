package replica

import (
	"context"
	"time"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/kvstore"
)

// Store is what a node needs of [tier.Store], which documents the methods. It is an
// interface so that a simulation can put a disk of its own behind it.
type Store interface {
	Engine() *engine.Engine
	SetMap(self partition.NodeID, m *partition.Map)

	// These read keys.
	Stat(w tier.Wait, key string) (engine.Summary, error)
	Pin(w tier.Wait, key string, want tier.Want) (engine.Pinned, error)
	List(w tier.Wait, q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string, err error)
	Walk(ctx context.Context, keep func(key string) bool, visit func([]kvstore.Entry) bool) error
	Expired(w tier.Wait, now time.Time) (keys []string, more bool)

	// These change them.
	Reserve(w tier.Wait, key string, size uint64, meta []byte) (engine.Reservation, error)
	Admit(w tier.Wait, c *tier.Change, primary bool) error
	Withdraw(c *tier.Change)
	Apply(c *tier.Change)
	ApplyDurably(ctx context.Context, changes []*tier.Change, alone bool) error

	// These concern the disk.
	Durability() tier.Durability
	Note(name string, note []byte)
	Secure(ctx context.Context, alone bool) error
	Flush(ctx context.Context) error
	SavedChanges() uint64
	Stuck() time.Duration

	// These concern room.
	Partition(number int) (c tier.Count, counted bool)
	Capacity() uint64
	Room() (used, free int64)
	PrimaryShare() (partitions int, share float64)
	Uses() []tier.Use
	SetElsewhere(prefix string, bytes int64)
	BytesByPrimary() map[partition.NodeID]int64
	Evictable(prefix string) int64
	Victims(w tier.Wait, prefix string, accept func(key string) bool) ([]engine.Victim, error)
	SetReclaimer(r tier.Reclaimer)
}
