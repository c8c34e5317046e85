package collective

import (
	"fmt"
	"time"
)

// Option changes a group. Those of rank 0 hold for all.
type Option func(*options)

type options struct {
	scratch  int
	liveness time.Duration
	// Tests and benchmarks set these: to do without a window, and to override the selection.
	apart     bool
	algorithm *algorithm
}

const (
	maxSize                  = 1024
	maxName                  = 1024
	maxScratch               = 1 << 30
	minLiveness, maxLiveness = time.Second, time.Hour
	// joinTime is for a context with no deadline.
	joinTime = 10 * time.Minute
)

// WithScratch bounds the bytes that each rank keeps in the store, before replication. Larger calls go in pieces. The default is 5 MiB.
func WithScratch(bytes int) Option { return func(o *options) { o.scratch = bytes } }

// WithLiveness sets how long a rank's process may be stopped, or cut off from the store, before it counts as dead.
// It must outlast a failover, and is between a second and an hour. The default is 10 s.
func WithLiveness(d time.Duration) Option { return func(o *options) { o.liveness = d } }

func (o *options) slotBytes() int { return o.scratch / slots / cellAlign * cellAlign }

func (o *options) check(name string, size, rank int) error {
	switch least := slots * cellAlign * size; {
	case name == "" || len(name) > maxName:
		return fmt.Errorf("a group's name has 1 to %d bytes, not %d", maxName, len(name))
	case size < 1 || size > maxSize:
		return fmt.Errorf("a group has 1 to %d ranks, not %d", maxSize, size)
	case rank < 0 || rank >= size:
		return fmt.Errorf("rank %d is not between 0 and %d", rank, size-1)
	case o.scratch < least || o.scratch > maxScratch:
		return fmt.Errorf("a scratch of %d bytes is not between %d and %d", o.scratch, least, maxScratch)
	case o.liveness < minLiveness || o.liveness > maxLiveness:
		return fmt.Errorf("a liveness of %v is not between %v and %v", o.liveness, minLiveness, maxLiveness)
	}
	return nil
}
