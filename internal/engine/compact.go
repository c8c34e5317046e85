package engine

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/kvstore"
)

// Most holds last for one transfer, so a compaction that they obstruct waits
// this long between tries.
var obstructionWaits = [...]time.Duration{time.Millisecond, 4 * time.Millisecond, 16 * time.Millisecond, 64 * time.Millisecond}

// compact runs one of the pool's compacting methods, for a value of size bytes.
// It is called with mu held, and lets go of it meanwhile.
func (e *Engine) compact(size uint64, run func() (uint64, error)) (uint64, error) {
	for try := 0; ; try++ {
		e.unlocked(e.compactor.Lock)
		block, err := run()
		e.compactor.Unlock()
		if err == nil {
			return block, nil
		}
		if !errors.Is(err, memory.ErrObstructed) || try == len(obstructionWaits) {
			stats := e.pool.Stats()
			return 0, fmt.Errorf("%w: no room for %s: %w (%s of %s is free)", kvstore.ErrFull, humanize.IBytes(size), err,
				humanize.IBytes(stats.Capacity-stats.Used), humanize.IBytes(stats.Capacity))
		}
		e.unlocked(func() { time.Sleep(obstructionWaits[try]) })
	}
}

func (e *Engine) unlocked(wait func()) {
	e.mu.Unlock()
	defer e.mu.Lock()
	wait()
}

// mover follows records as the pool moves them.
type mover struct{ *Engine }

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
