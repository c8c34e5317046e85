package store

import (
	"math"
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

	// mu guards the rest.

	// physical is how many bytes the keys could come to before the file system is full.
	physical int64
	// keys and used count all changes that have been staged. promised is what admitted changes will add to used.
	keys, used, promised int64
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
	b.measure()
}

// diskCost returns about how much of the disk a value takes.
func diskCost(s *Summary) int64 {
	if !s.Exists() {
		return 0
	}
	return disk.Cost(s.Payload, s.Size)
}

// promise sets aside the bytes that a change will add, or returns a [LimitError]. A delete always fits. It needs mu.
func (b *diskBudget) promise(c *Change) error {
	next := c.next()
	cost := diskCost(&next)
	if cost == 0 {
		return nil
	}
	growth := max(cost-diskCost(&c.Old), 0)
	if over := b.used + b.promised + growth - b.limit; over > 0 && growth > 0 {
		limit := "the disk's limit of " + humanize.IBytes(uint64(b.limit)) + " (--disk)"
		return &LimitError{Bytes: over, ValueTooLarge: cost > b.limit, Limit: limit}
	}
	// The whole cost counts here, because the old value's file is removed only after the new one has been written.
	if over := b.used + b.promised + cost - b.physical; over > 0 {
		return &LimitError{Bytes: over, ValueTooLarge: cost > b.physical, Limit: "the free space of the data folder's file system"}
	}
	c.diskBytes = growth
	b.promised += growth
	return nil
}

// account counts the change of a key from old to next. It needs mu.
func (b *diskBudget) account(old, next *Summary) {
	b.keys += next.Keys() - old.Keys()
	b.used += diskCost(next) - diskCost(old)
}

// coldKeys returns how many keys are only on the disk. It needs mu.
func (b *diskBudget) coldKeys() int64 { return max(b.keys-int64(b.table.Stats().Keys), 0) }

// margin returns how much of a file system is kept free for Pebble's log and compactions, so that deletes work on a full disk.
func margin(total int64) int64 { return min(total/4, 1<<30) }

// measure updates physical from the file system. It must not run during a commit, whose files it would count twice.
func (b *diskBudget) measure() {
	physical := int64(math.MaxInt64 / 2)
	if free, total, known := b.disk.Space(); known {
		_, saved := b.disk.Usage()
		physical = saved + free - margin(total)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.physical = max(physical, 0)
}

// remeasureUnlocking is measure for a write that finds the queue empty. An idle committer measures only once a second,
// and another program may have filled the file system since. That must be known before the write is admitted, because a
// write that must be synced can then only wait for free space.
func (b *diskBudget) remeasureUnlocking() {
	if len(b.queue.entries) > 0 || time.Since(b.remeasured) < time.Millisecond {
		return
	}
	b.remeasured = time.Now()
	queued := b.queue.queued()
	b.mu.Unlock()
	free, total, known := b.disk.Space()
	b.mu.Lock()
	// With nothing queued meanwhile, the disk has exactly the keys that the budget counts.
	if known && b.queue.queued() == queued {
		b.physical = max(b.used+free-margin(total), 0)
	}
}
