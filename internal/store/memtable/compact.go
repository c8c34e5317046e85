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

// Shortage is the [kvstore.ErrFull] of an [Attempt] that was not the caller's last. It says what would help the next one.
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

// compact returns a shard's block of n bytes, and moves records to make space for it. If growing is not 0, the result is
// that reservation's record after it has grown.
func (t *Table) compact(s *shard, n, growing uint64, attempt Attempt) (record uint64, err error) {
	for try := 0; ; try++ {
		if growing == 0 {
			record, err = t.pool.Compact(s.Shard, n, attempt.MayWait)
		} else {
			record, err = t.pool.Grow(s.Shard, growing, n, attempt.MayWait, t.copyRecord)
		}
		switch {
		case err == nil || errors.Is(err, alloc.ErrWouldWait):
			return record, err
		case !attempt.Last:
			return 0, t.shortage(n, growing, err)
		case !errors.Is(err, alloc.ErrObstructed) || try == len(pinWaits):
			stats := t.pool.Stats()
			return 0, fmt.Errorf("%w: no room for %s: %w (%s of %s is free)", kvstore.ErrFull, humanize.IBytes(n), err,
				humanize.IBytes(stats.Capacity-stats.Used), humanize.IBytes(stats.Capacity))
		case !attempt.MayWait:
			return 0, alloc.ErrWouldWait
		}
		time.Sleep(pinWaits[try])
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

// tailOf says how to copy the value of a record that moves. The padding before it depends on the record's address.
func (t *Table) tailOf(from, to uint64) alloc.Body {
	offset, length := t.record(from).Tail()
	return alloc.Body{From: from + offset, To: to + t.record(from).ValueOffsetAt(to), Length: length}
}

// copyHead copies a record up to its padding.
func (t *Table) copyHead(from, to uint64) {
	copy(t.space[to-t.linksSize:], t.space[from-t.linksSize:from+uint64(len(t.record(from).Head()))])
	t.record(to).Align(to)
}

// copyRecord copies the record of a reservation. The two places may overlap only if it moves down.
func (t *Table) copyRecord(from, to uint64) {
	tail := t.tailOf(from, to)
	t.copyHead(from, to)
	t.pool.Copy(tail)
}

// mover is the pool's [alloc.Owner]. It keeps the index and the trees pointing at records as the pool moves them.
type mover struct{ *Table }

// Detach turns readers away before any byte moves, since the record's new place may overlap its old one.
func (t mover) Detach(m alloc.Move) alloc.Body {
	t.record(m.From).Unseal()
	if slot := t.shards[m.Shard].locate(m.From).slot; slot.exists() {
		t.index.restamp(slot.bucket)
	}
	return t.tailOf(m.From, m.To)
}

// MoveHead moves the links and the key, by which the record is found.
func (t mover) MoveHead(m alloc.Move) {
	s := &t.shards[m.Shard]
	slot := s.locate(m.From).slot
	t.copyHead(m.From, m.To)
	s.tree.moved(m.From, m.To)
	s.extras.moved(m.From, m.To)
	t.index.point(slot, m.To)
}

// Attach seals the record again, because a seal depends on the record's address.
func (t mover) Attach(m alloc.Move) { t.shards[m.Shard].seal(m.To) }

// Pause lets the goroutines run that have waited for the pool.
func (mover) Pause() { runtime.Gosched() }
