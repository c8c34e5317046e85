package tensorstore

import (
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
)

// clock makes the timestamps of responses. It is safe for concurrent use. TensorStore needs two things of them:
//
//   - They must not be ahead of its own clock, or it serves from its cache until that clock has caught up. So
//     timestamps are backdated by skew.
//   - They must increase, because it retries a failed write from the same cached copy unless the failure's timestamp is
//     newer. So if the host's clock has not advanced, the timestamp advances by a nanosecond.
type clock struct {
	skew time.Duration
	now  func() time.Time

	mu sync.Mutex
	// last is the latest timestamp, in nanoseconds since 1970.
	last int64
}

// maxLead is how far timestamps may run ahead of a clock that was set back. Beyond that they jump back with it.
const maxLead = 10 * time.Millisecond

func (c *clock) timestamp() *timestamppb.Timestamp {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := c.now().Add(-c.skew).UnixNano(); now > c.last || c.last-now > int64(maxLead) {
		c.last = now
	} else {
		c.last++
	}
	return timestamppb.New(time.Unix(0, c.last))
}
