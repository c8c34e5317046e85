package store

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// warmer is the background task that brings cold values back into memory, and clears the cold marks that are no longer
// needed. It reads keys as any other caller of the store does.
type warmer struct {
	store *Store
	// ctx ends when the store closes.
	ctx context.Context
	// diskBytes is what the keys took on the disk when the store opened.
	diskBytes int64
}

// run reloads memory after a restart. From then on it loads the values that turn hot, and rebuilds the cold marks whenever
// the number of cold keys has halved.
func (w warmer) run() {
	s := w.store
	if s.hasCold.Load() {
		w.reload()
	}
	ticks := time.Tick(time.Second)
	// mostCold is the largest number of cold keys since the marks were last rebuilt, and so about how many have left a mark.
	for mostCold := int64(math.MaxInt64); w.ctx.Err() == nil; {
		s.mu.Lock()
		cold := s.budget.coldKeys()
		s.mu.Unlock()
		mostCold = max(mostCold, cold)
		if s.hasCold.Load() && cold <= mostCold/2 {
			// A disk that was unavailable is tried again in the next round. Damage would only be met again.
			if err := w.rebuildColdMarks(); !errors.Is(err, kvstore.ErrUnavailable) {
				mostCold = cold
			}
		}
		select {
		case key := <-s.cold.hot:
			w.warm(key)
		case <-ticks:
		case <-w.ctx.Done():
		}
	}
}

// warm makes a value resident, unless it would have to wait for memory or would take more than half of it.
func (w warmer) warm(key string) {
	noDelay := Wait{Context: w.ctx, Until: time.Now(), Strict: true, HasMemory: true}
	if pinned, err := w.store.Pin(noDelay, key, ReadSpec{Limit: w.store.Geometry().Size / 2}); err == nil {
		pinned.Unpin()
	}
}

// reload loads values after a restart, in the order of their keys, until half of memory is in use. If the disk's keys
// come to less than 3/4 of memory, it aims to load them all and stops only at 7/8. The difference allows for a key taking
// more bytes in memory than on the disk.
func (w warmer) reload() {
	table := w.store.table
	capacity := table.Stats().Pool.Capacity
	target := capacity / 2
	if uint64(w.diskBytes) < capacity*3/4 {
		target = capacity * 7 / 8
	}
	// Any damage is reported by the read that meets it.
	_ = w.store.Walk(w.ctx, keepAll, func(page []kvstore.Entry) bool {
		for _, e := range page {
			if w.ctx.Err() != nil || table.Available() < capacity-target+uint64(e.Info.Size) {
				return false
			} else if _, presence := table.Stat(e.Key); presence == memtable.MaybeCold {
				w.warm(e.Key)
			}
		}
		return true
	})
}

// rebuildColdMarks leaves marks only in the home buckets of keys that are cold. Clients can then tell by themselves that
// a key of any other bucket is absent.
func (w warmer) rebuildColdMarks() error {
	s := w.store
	s.table.BeginMarkRebuild()
	s.mu.Lock()
	allResident := s.budget.coldKeys() == 0 && len(s.queue.staged) == 0
	if allResident {
		s.hasCold.Store(false)
	}
	s.mu.Unlock()
	if !allResident {
		// Each page has its own snapshot of the disk, so that a long walk keeps no old files alive.
		err := s.Walk(w.ctx, keepAll, func(page []kvstore.Entry) bool {
			for _, e := range page {
				s.table.KeepColdMark(e.Key)
			}
			return true
		})
		if err != nil {
			return err
		}
	}
	s.table.EndMarkRebuild()
	return nil
}
