package store

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/store/disk"
)

// diskBudget keeps the keys within the disk's limit, and within its file system. Every key counts, resident or not,
// since a clean stop saves them all.
type diskBudget struct {
	*shared
	// limit is the configured one. It never changes.
	limit int64
	// physical is how many bytes the keys could come to before the file system is full.
	physical atomic.Int64
	// claimed is used, plus what admitted changes will add to that.
	claimed atomic.Int64

	// mu guards the rest.

	// keys and used count all changes that have been staged.
	keys, used int64
	// remeasured is when a write last looked at the file system.
	remeasured time.Time
}

// init sets the limit, and starts the counts from what the disk has.
func (b *diskBudget) init(s *shared) {
	b.shared, b.limit = s, s.config.Limit
	if b.limit == 0 {
		b.limit = math.MaxInt64 / 4
		if _, total, known := s.disk.Space(); known {
			b.limit = total / 4 * 3
		}
	}
	b.keys, b.used = s.disk.Usage()
	b.claimed.Store(b.used)
	b.measure()
}

// diskCost returns about how much of the disk a value takes.
func diskCost(s *Summary) int64 {
	if !s.Exists() {
		return 0
	}
	return disk.Cost(s.Payload, s.Size)
}

// promise sets aside the bytes that a change will add, or returns a [LimitError]. A delete always fits.
func (b *diskBudget) promise(c *Change) error {
	next := c.next()
	cost := diskCost(&next)
	if cost == 0 {
		return nil
	}
	growth := max(cost-diskCost(&c.Old), 0)
	for {
		claimed := b.claimed.Load()
		if err := b.check(claimed, cost, growth); err != nil {
			return err
		}
		if b.claimed.CompareAndSwap(claimed, claimed+growth) {
			c.diskBytes = growth
			return nil
		}
	}
}

// check returns a [LimitError] if a value of this cost, which adds growth to the claimed bytes, does not fit.
func (b *diskBudget) check(claimed, cost, growth int64) error {
	if over := claimed + growth - b.limit; over > 0 && growth > 0 {
		limit := "the disk's limit of " + humanize.IBytes(uint64(b.limit)) + " (--disk)"
		return &LimitError{Bytes: over, ValueTooLarge: cost > b.limit, Limit: limit}
	}
	// The whole cost counts here, because the old value's file is removed only after the new one has been written.
	physical := b.physical.Load()
	if over := claimed + cost - physical; over > 0 {
		return &LimitError{Bytes: over, ValueTooLarge: cost > physical, Limit: "the free space of the data folder's file system"}
	}
	return nil
}

// release undoes promise.
func (b *diskBudget) release(c *Change) {
	b.claimed.Add(-c.diskBytes)
	c.diskBytes = 0
}

// account counts a change, which leaves its key as next, in place of its promise. It needs mu.
func (b *diskBudget) account(c *Change, next *Summary) {
	growth := diskCost(next) - diskCost(&c.Old)
	b.keys += next.Keys() - c.Old.Keys()
	b.used += growth
	b.claimed.Add(growth - c.diskBytes)
	c.diskBytes = 0
}

// coldKeys returns how many keys are only on the disk. It needs mu.
func (b *diskBudget) coldKeys() int64 { return max(b.keys-int64(b.table.Keys()), 0) }

// margin returns how much of a file system is kept free for Pebble's log and compactions, so that deletes work on a full disk.
func margin(total int64) int64 { return min(total/4, 1<<30) }

// measure updates physical from the file system. It must not run during a commit, whose files it would count twice.
func (b *diskBudget) measure() {
	physical := int64(math.MaxInt64 / 2)
	if free, total, known := b.disk.Space(); known {
		_, saved := b.disk.Usage()
		physical = saved + free - margin(total)
	}
	b.physical.Store(max(physical, 0))
}

// remeasure is measure for a write that finds the queue empty. An idle committer measures only once a second,
// and another program may have filled the file system since. That must be known before the write is admitted, because a
// write that must be synced can then only wait for free space. It takes mu, and with the zero Wait it returns [ErrWouldWait]
// if a look at the file system is due.
func (b *diskBudget) remeasure(w Wait) error {
	if b.queue.length.Load() > 0 {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.queue.entries) > 0 || time.Since(b.remeasured) < time.Millisecond {
		return nil
	} else if !w.Allowed() {
		return ErrWouldWait
	}
	b.remeasured = time.Now()
	queued := b.queue.queued()
	b.mu.Unlock()
	free, total, known := b.disk.Space()
	b.mu.Lock()
	// With nothing queued meanwhile, the disk has exactly the keys that the budget counts.
	if known && b.queue.queued() == queued {
		b.physical.Store(max(b.used+free-margin(total), 0))
	}
	return nil
}
