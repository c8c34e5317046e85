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

// Most holds last for one transfer, so a compaction that they obstruct waits
// this long between tries.
var obstructionWaits = [...]time.Duration{time.Millisecond, 4 * time.Millisecond, 16 * time.Millisecond, 64 * time.Millisecond}

// Shortage is the [kvstore.ErrFull] of a call that was told not to insist.
type Shortage struct {
	// Bytes is about how much must be freed. It is 0 if freeing would not help, since held records are in the way.
	Bytes uint64
	// Obstructed means that it would fit, or that enough could be freed, if nothing were held.
	Obstructed bool
}

func (s *Shortage) Error() string {
	return fmt.Sprintf("%v: too little of its memory is free, or not in use by clients", kvstore.ErrFull)
}
func (s *Shortage) Unwrap() error { return kvstore.ErrFull }

// compact runs one of the pool's compacting methods, for a block of n bytes, which may
// be one that is growing. It is called with mu held, and lets go of it meanwhile.
func (e *Table) compact(n, growing uint64, insist bool, run func() (uint64, error)) (uint64, error) {
	for try := 0; ; try++ {
		e.unlocked(e.compactor.Lock)
		block, err := run()
		e.compactor.Unlock()
		switch {
		case err == nil:
			return block, nil
		case !insist:
			return 0, e.shortage(n, growing, err)
		case !errors.Is(err, alloc.ErrObstructed) || try == len(obstructionWaits):
			stats := e.pool.Stats()
			return 0, fmt.Errorf("%w: no room for %s: %w (%s of %s is free)", kvstore.ErrFull, humanize.IBytes(n), err,
				humanize.IBytes(stats.Capacity-stats.Used), humanize.IBytes(stats.Capacity))
		}
		e.unlocked(func() { time.Sleep(obstructionWaits[try]) })
	}
}

func (e *Table) shortage(n, growing uint64, cause error) *Shortage {
	if !e.pool.Spans(n, growing) {
		return &Shortage{Obstructed: true}
	} else if growing != 0 {
		n -= min(n, e.pool.Size(growing))
	}
	if errors.Is(cause, alloc.ErrObstructed) {
		return &Shortage{Bytes: n/16 + 1, Obstructed: true}
	}
	// One record's room often serves as it is, long before the pool would compact.
	return &Shortage{Bytes: max(min(n, e.pool.Shortfall(n)), 1)}
}

func (e *Table) unlocked(wait func()) {
	e.mu.Unlock()
	defer e.mu.Lock()
	wait()
}

// mover follows records as the pool moves them.
type mover struct{ *Table }

// Moving turns readers away first, since a record may move onto itself.
func (m mover) Moving(block uint64) {
	m.moving = m.entryOf(recordIn(block)).slot
	m.record(recordIn(block)).Unseal()
	m.index.point(m.moving, 0)
}

func (m mover) Moved(from, to uint64) {
	record := recordIn(to)
	m.tree.moved(recordIn(from), record)
	m.index.point(m.moving, record)
	m.geometry.Seal(m.record(record), record)
}

func (m mover) Pause() { m.unlocked(runtime.Gosched) }
