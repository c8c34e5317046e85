package store

import (
	"fmt"
	"math"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// LimitError is the [kvstore.ErrFull] of a write that would pass a quota or the disk's limit.
type LimitError struct {
	// Quota says which. Prefix is then the quota's.
	Quota  bool
	Prefix string
	// Bytes is by how much. Hopeless means that the value alone is too large.
	Bytes         int64
	ValueTooLarge bool

	limit string
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("%v: the write would pass %s by %s", kvstore.ErrFull, e.limit, humanize.IBytes(uint64(e.Bytes)))
}

func (e *LimitError) Unwrap() error { return kvstore.ErrFull }

// budget is the disk's room. Every key counts, resident or not, since a clean stop saves them all.
type budget struct {
	limit int64
	// physical is what the keys could come to before the file system is full.
	physical             int64
	keys, used, promised int64
	// remeasured is when a write last looked at the file system.
	remeasured time.Time
}

func (b *budget) promise(c *Change) error {
	cost := diskCost(c.next())
	if cost == 0 {
		return nil
	}
	growth := max(cost-diskCost(c.Old), 0)
	// The old value's file goes only after the new one's is there.
	overLimit, overPhysical := b.used+b.promised+growth-b.limit, b.used+b.promised+cost-b.physical
	switch {
	case overLimit > 0 && growth > 0:
		return &LimitError{Bytes: overLimit, ValueTooLarge: cost > b.limit, limit: "the disk's limit of " + humanize.IBytes(uint64(b.limit)) + " (--disk)"}
	case overPhysical > 0:
		return &LimitError{Bytes: overPhysical, ValueTooLarge: cost > b.physical, limit: "the free space of the data folder's file system"}
	}
	c.diskBytes, b.promised = growth, b.promised+growth
	return nil
}

func (b *budget) account(old, next memtable.Summary) {
	b.keys += presence(next) - presence(old)
	b.used += diskCost(next) - diskCost(old)
}

// maxMargin is kept free for Pebble's log and compactions, so that deletes work on a full disk.
const maxMargin = 1 << 30

func margin(total int64) int64 { return min(total/4, maxMargin) }

// measure looks at the file system. It must not run during a commit, whose files it would count twice.
func (s *Store) measure() {
	physical := int64(math.MaxInt64 / 2)
	if free, total, known := s.disk.Space(); known {
		_, saved := s.disk.Usage()
		physical = saved + free - margin(total)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.budget.physical = max(physical, 0)
}

// remeasure is measure for a write that finds the queue empty, since an idle store measures only once a second. Another program
// may have filled the file system meanwhile, and a write that must be synced can only wait for room once it is admitted.
// It needs mu, and lets go of it meanwhile.
func (s *Store) remeasure() {
	j, b := &s.journal, &s.budget
	if len(j.queue) > 0 || time.Since(b.remeasured) < time.Millisecond {
		return
	}
	b.remeasured = time.Now()
	queued := j.queued
	s.mu.Unlock()
	free, total, known := s.disk.Space()
	s.mu.Lock()
	// With nothing queued meanwhile, the disk has exactly the keys that the budget counts.
	if known && j.queued == queued {
		b.physical = max(b.used+free-margin(total), 0)
	}
}

// Capacity returns how many bytes the node is meant to hold.
func (s *Store) Capacity() uint64 {
	if s.disk != nil {
		return uint64(s.budget.limit)
	}
	return s.table.Geometry().Size
}

// SpaceUsage returns about how many bytes the keys take, and how many more would fit. What may be evicted counts as free.
func (s *Store) SpaceUsage() (used, free int64) {
	pool := s.table.Stats().Pool
	s.mu.Lock()
	defer s.mu.Unlock()
	used, capacity := int64(pool.Used), int64(pool.Capacity)
	if s.disk != nil {
		used, capacity = s.budget.used, min(s.budget.limit, s.budget.physical)
	}
	used = max(used-s.ledger.evictable(""), 0)
	return used, max(capacity-used, 0)
}
