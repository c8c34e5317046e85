package collective

import (
	"fmt"
	"time"
)

// Option configures a group. The options of rank 0 apply to all ranks.
type Option func(*options)

type options struct {
	scratch  int
	liveness time.Duration
}

var defaultOptions = options{scratch: 5 << 20, liveness: 10 * time.Second}

const (
	maxSize                  = 1024
	maxName                  = 1024
	maxScratch               = 1 << 30
	minLiveness, maxLiveness = time.Second, time.Hour
	// defaultJoinTimeout applies to a Join whose context has no deadline.
	defaultJoinTimeout = 10 * time.Minute
)

// WithScratch bounds the bytes that each rank keeps in the store, before replication. Larger calls go in pieces. The
// default is 5 MiB.
func WithScratch(bytes int) Option { return func(o *options) { o.scratch = bytes } }

// WithLiveness sets how long a rank's process may be stopped, or cut off from the store, before it counts as dead.
// It must outlast a failover, and is between a second and an hour. The default is 10 s.
func WithLiveness(d time.Duration) Option { return func(o *options) { o.liveness = d } }

// slotBytes divides the scratch space among a rank's slots, in multiples of cellAlign.
func (o *options) slotBytes() int { return o.scratch / slots / cellAlign * cellAlign }

// check validates the arguments of Join. The scratch space must give each slot a cell for every rank.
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
