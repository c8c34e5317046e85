package store

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/internal/store/blocks"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/store/quota"
	"github.com/remotedram/remotedram/kvstore"
)

// Store is all the keys of one node. It is safe for concurrent use.
type Store struct {
	shared
	reserver reserver
	ledger   *quota.Ledger
	counts   Counts
	waiters  waiters

	// expiryCursor is where the search of the disk for expired keys goes on. mu guards it.
	expiryCursor string

	// These parts are idle in a store without a disk.
	intents   intentLog
	budget    diskBudget
	committer committer
	cold      coldReader
	scrubber  scrubber
	recovered Recovered
	// stopWarmer ends the warmer's goroutine, and background waits for it.
	stopWarmer context.CancelFunc
	background sync.WaitGroup
}

// shared is what all parts of a store use. Each part embeds a pointer to it.
type shared struct {
	table *memtable.Table
	// disk is nil for a node without a data folder.
	disk   *disk.Disk
	config Config
	// blocks orders the blocks of KV caches. The ledger adds and removes them.
	blocks *blocks.Order
	// queue stays empty without a disk.
	queue writeQueue

	// hasCold is false only while every key is resident. It changes under mu.
	hasCold atomic.Bool
	// unlistable is set once damage has been found in the disk's entries, which name the keys.
	unlistable atomic.Bool
	// These are the totals that [Store.Stats] reports.
	spilledBytes, loadedBytes, scrubbedBytes, damagedReads atomic.Uint64

	// mu is the lock of what concerns the disk. Each part says which of its fields it guards.
	mu parallel.BriefMutex
	// listings has those that are looking at memory, in a store with a disk.
	listings []*listing
}

// New returns a store without a disk, over an empty table. It starts no goroutine, so it suits a simulation.
func New(table *memtable.Table) *Store {
	order := blocks.NewOrder(table.Geometry().Size)
	s := &Store{shared: shared{table: table, config: Config{Logger: slog.Default()}, blocks: order}, ledger: quota.NewLedger(order)}
	s.counts = s.ledger.Counts()
	s.queue.shared, s.reserver = &s.shared, reserver{shared: &s.shared, counts: &s.counts}
	return s
}

// These types of the packages below are part of the store's interface. The layers above use them under these names,
// because a key must change only through the store.
type (
	// Reservation is memory for a value that nobody can read yet.
	Reservation = memtable.Reservation
	// Pinned is a value that stays in place until it is unpinned.
	Pinned = memtable.Pinned
	// Presence is what memory knows of a key.
	Presence = memtable.Presence
	// Viewer is shown a key's presence and value.
	Viewer = memtable.Viewer
	// Summary describes a value.
	Summary = memtable.Summary
	// Victim is a candidate for eviction.
	Victim = memtable.Victim
	// BlockOrder is the order in which the blocks of KV caches are evicted.
	BlockOrder = blocks.Order
	// Block is one of those blocks.
	Block = blocks.Block
	// Label says which cluster and node a data folder belongs to.
	Label = disk.Label
	// Counts is what a store has counted of its keys, by partition and by the prefix of each policy.
	Counts = quota.Counts
	// Count is the number, bytes and digest of some keys.
	Count = quota.Count
	// LimitError refuses a write that would pass a quota or the disk's limit.
	LimitError = quota.LimitError
)

// PrefetchKeys is the most keys that [Store.Prefetch] takes.
const PrefetchKeys = memtable.PrefetchKeys

// Geometry returns what a client needs to read the node's memory by itself.
func (s *Store) Geometry() layout.Geometry { return s.table.Geometry() }

// IndexSegments returns the size of the index, which such a client needs too.
func (s *Store) IndexSegments() uint64 { return s.table.Segments() }

// Touch counts reads that clients have made by themselves, so that those keys stay in memory.
func (s *Store) Touch(hashes []layout.Hash) { s.table.Touch(hashes) }

// Blocks returns the order of the store's blocks.
func (s *Store) Blocks() *BlockOrder { return s.blocks }

// Prefetch has the CPU load the memory that reads or writes of these keys will touch.
func (s *Store) Prefetch(keys []string, writes bool) { s.table.Prefetch(keys, writes) }

// Maintain resizes the index if that is due. Call it about once a second.
func (s *Store) Maintain() { s.table.Maintain() }

// Wait says for how long a call may wait for memory or for the disk. With the zero Wait, a call that would wait, or
// use the disk, returns [ErrWouldWait] instead. Callers try that first, and repeat the call in a goroutine that may block.
type Wait struct {
	Context context.Context
	Until   time.Time
	// Strict makes Until a hard limit. Otherwise a disk that has much to write gets more time.
	Strict bool
	// HasMemory says that the caller has pins or reservations itself. It must then not wait for those of others, who may
	// be waiting for it.
	HasMemory bool
}

// MaxWait is how long a client's request waits for memory or for the disk.
const MaxWait = 5 * time.Second

// NewWait returns the Wait of a client's request.
func NewWait(ctx context.Context) Wait { return Wait{Context: ctx, Until: time.Now().Add(MaxWait)} }

// Allowed reports whether w is not the zero Wait.
func (w Wait) Allowed() bool { return w.Context != nil }

// Expired reports whether the time is up. w must be allowed.
func (w Wait) Expired() bool { return w.Context.Err() != nil || time.Now().After(w.Until) }

// ErrWouldWait is returned by a call with the zero [Wait] that cannot finish at once. The call has had no effect.
var ErrWouldWait = alloc.ErrWouldWait

// readFailed turns an error in reading the disk into one for a client. It counts and logs damage.
func (s *shared) readFailed(err error) error {
	if !errors.Is(err, disk.ErrDamaged) {
		return fmt.Errorf("%w: the node could not read its disk: %w", kvstore.ErrUnavailable, err)
	}
	s.damagedReads.Add(1)
	s.config.Logger.Error("a read found damage on the disk", "error", err)
	return fmt.Errorf("%w: %w", kvstore.ErrDataLost, err)
}

// entryReadFailed is readFailed for the keys' entries. Damage there also means that listings may miss keys.
func (s *shared) entryReadFailed(err error) error {
	if errors.Is(err, disk.ErrDamaged) {
		s.unlistable.Store(true)
	}
	return s.readFailed(err)
}
