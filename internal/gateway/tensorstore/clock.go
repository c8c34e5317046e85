package tensorstore

import (
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
)

// clock stamps answers. TensorStore compares a stamp with its own clock, and
// serves from its cache until that has caught up, so stamps are backdated. It
// retries a failed write from the same cached copy unless the failure's stamp is
// newer, so they advance.
type clock struct {
	skew time.Duration
	now  func() time.Time

	mu   sync.Mutex
	last int64
}

// maxLead is how far stamps run ahead of a clock that was set back, before they follow it.
const maxLead = 10 * time.Millisecond

func (c *clock) stamp() *timestamppb.Timestamp {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := c.now().Add(-c.skew).UnixNano(); now > c.last || c.last-now > int64(maxLead) {
		c.last = now
	} else {
		c.last++
	}
	return timestamppb.New(time.Unix(0, c.last))
}
