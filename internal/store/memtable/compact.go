package memtable

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

// pinWaits are the waits between the tries of a compaction that pins obstruct. Most pins last for one transfer. The sum
// bounds how long a write that cannot fit takes to fail.
var pinWaits = [...]time.Duration{time.Millisecond, 4 * time.Millisecond, 16 * time.Millisecond, 64 * time.Millisecond}

// Shortage is the [kvstore.ErrFull] of a call that was not the caller's last try. It says what would help the next one.
type Shortage struct {
	// Bytes is about how much must be freed. It is 0 if freeing would not help, since pinned records are in the way.
	Bytes uint64
	// Obstructed means that the value would fit, or that enough could be freed, if nothing were pinned.
	Obstructed bool
}

func (s *Shortage) Error() string {
	return fmt.Sprintf("%v: too little of its memory is free, or not in use by clients", kvstore.ErrFull)
}

func (s *Shortage) Unwrap() error { return kvstore.ErrFull }

// compactUnlocking returns a block of n bytes, and moves records to make space for it. If growing is not 0, the result
// is that block after it has grown. lastTry is as for [Table.Reserve].
func (t *Table) compactUnlocking(n, growing uint64, lastTry bool) (block uint64, err error) {
	for try := 0; ; try++ {
		t.runUnlocking(t.compactor.Lock)
		if growing == 0 {
			block, err = t.pool.Compact(n)
		} else {
			block, err = t.pool.Grow(growing, n)
		}
		t.compactor.Unlock()
		switch {
		case err == nil:
			return block, nil
		case !lastTry:
			return 0, t.shortage(n, growing, err)
		case !errors.Is(err, alloc.ErrObstructed) || try == len(pinWaits):
			stats := t.pool.Stats()
			return 0, fmt.Errorf("%w: no room for %s: %w (%s of %s is free)", kvstore.ErrFull, humanize.IBytes(n), err,
				humanize.IBytes(stats.Capacity-stats.Used), humanize.IBytes(stats.Capacity))
		}
		t.runUnlocking(func() { time.Sleep(pinWaits[try]) })
	}
}

// shortage works out what would help a compaction that has failed with cause.
func (t *Table) shortage(n, growing uint64, cause error) *Shortage {
	if !t.pool.FitsBetweenPins(n, growing) {
		return &Shortage{Obstructed: true}
	} else if growing != 0 {
		n -= min(n, t.pool.Size(growing)) // a block that grows needs only the difference
	}
	if errors.Is(cause, alloc.ErrObstructed) {
		// Nobody knows which records are in the way, so they are freed a few at a time.
		return &Shortage{Bytes: n/16 + 1, Obstructed: true}
	}
	// One freed record often makes a hole that is large enough, long before the pool would compact.
	return &Shortage{Bytes: max(min(n, t.pool.Shortfall(n)), 1)}
}

// runUnlocking releases mu while f runs.
func (t *Table) runUnlocking(f func()) {
	t.mu.Unlock()
	defer t.mu.Lock()
	f()
}

// mover is the pool's [alloc.Owner]. It keeps the index and the tree pointing at records as the pool moves them.
type mover struct{ *Table }

// Moving turns readers away before any byte moves, since the record's new place may overlap its old one.
func (m mover) Moving(block uint64) {
	m.moving = m.locate(recordIn(block)).slot
	m.record(recordIn(block)).Unseal()
	m.index.point(m.moving, 0)
}

// Moved seals the record again, because a seal depends on the record's address.
func (m mover) Moved(from, to uint64) {
	record := recordIn(to)
	m.tree.moved(recordIn(from), record)
	m.index.point(m.moving, record)
	m.geometry.Seal(m.record(record), record)
}

// Pause releases mu for a moment, so that reads and writes go on during a long compaction.
func (m mover) Pause() { m.runUnlocking(runtime.Gosched) }
