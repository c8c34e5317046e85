// Package store is all the keys of one node: those in its engine, and those on its disk, if it has one.
//
//   - Memory counts before the disk. A record leaves memory only once the disk has it.
//   - Changes reach the disk through one queue, in order, so a crash leaves a prefix of them.
//   - No change is acknowledged before [Store.PrepareAck], so the next run knows what that prefix lacks.
//   - A call that is not allowed to [Wait] never touches the disk, so no read of memory waits for it.
//
// The caller keeps changes of one key apart, from [Store.Stat] until they are applied.
package store

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// Store is safe for concurrent use.
type Store struct {
	table     *memtable.Table
	reclaimer Reclaimer

	// disk is nil for a node without one, which uses nothing else of this group.
	disk       *disk.Disk
	config     Config
	past       Recovered
	alive      context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	warming    chan string
	readers    chan struct{}
	// hasCold is false only while every key is resident.
	hasCold                  atomic.Bool
	spilled, loaded, damaged atomic.Uint64
	savedChanges, scrubbed   atomic.Uint64
	// unlistable is set once damage has been found in the entries that name the keys.
	unlistable atomic.Bool
	intents    intentLog
	// scrubHand is the key at which the scrub goes on, and scrubNoted whether the disk has an earlier one.
	scrubHand  string
	scrubNoted bool

	// mu is taken before the engine's lock, and is never held while the disk is used.
	mu      sync.Mutex
	ledger  ledger
	journal journal
	budget  budget
	pace    pace
	watches map[string]*watch
	waiters map[string]map[*Waiter]bool
}

// New returns a store without a disk, over an empty engine. It starts no goroutine.
func New(e *memtable.Table) *Store {
	return &Store{table: e, config: Config{Logger: slog.Default()}}
}

// Durable reports whether there is a disk.
func (s *Store) Durable() bool { return s.disk != nil }

// Wait says for how long a call may wait for room. With the zero Wait, one that would wait, or
// use the disk, returns [ErrWouldWait] instead.
type Wait struct {
	Context context.Context
	Until   time.Time
	// Strict allows no more time for a disk that has much to write.
	Strict bool
	// HasMemory says that the caller holds memory itself, so that it must not wait for others who do.
	HasMemory bool
}

// MaxWait is how long a client's request waits for room.
const MaxWait = 5 * time.Second

// NewWait returns the Wait of a client's request.
func NewWait(ctx context.Context) Wait { return Wait{Context: ctx, Until: time.Now().Add(MaxWait)} }

// Allowed reports whether w is not the zero Wait.
func (w Wait) Allowed() bool { return w.Context != nil }

// Expired reports whether the time of a Wait that is allowed is up.
func (w Wait) Expired() bool { return w.Context.Err() != nil || time.Now().After(w.Until) }

// ErrWouldWait ends a call that has had no effect.
var ErrWouldWait = errors.New("the call would have to wait")

// slowestByte is the most that a working disk takes for a byte: 20 MB/s.
const slowestByte = 50 * time.Nanosecond

// awaitDisk returns once the journal has moved on. It needs mu, and lets go of it meanwhile.
func (s *Store) awaitDisk(w Wait) error {
	j := &s.journal
	if j.hurry(); !w.Allowed() {
		return ErrWouldWait
	}
	left, progress := time.Until(w.Until), j.progress
	if !w.Strict && j.problem == nil && !s.disk.Stalled() {
		left += time.Duration(j.bytes) * slowestByte
	}
	s.mu.Unlock()
	defer s.mu.Lock()
	if left <= 0 {
		return request.ErrDiskBehind
	}
	select {
	case <-progress:
		return nil
	case <-time.After(left):
	case <-w.Context.Done():
	case <-s.disk.Failed():
	}
	return request.ErrDiskBehind
}

// explainListing is explain for an error in reading the keys' entries, and not their values.
func (s *Store) explainListing(err error) error {
	if errors.Is(err, disk.ErrDamaged) {
		s.unlistable.Store(true)
	}
	return s.explain(err)
}

// explain turns an error of the disk into a client's.
func (s *Store) explain(err error) error {
	if !errors.Is(err, disk.ErrDamaged) {
		return fmt.Errorf("%w: the node could not read its disk: %w", kvstore.ErrUnavailable, err)
	}
	s.damaged.Add(1)
	s.config.Logger.Error("a read found damage on the disk", "error", err)
	return fmt.Errorf("%w: %w", kvstore.ErrDataLost, err)
}
