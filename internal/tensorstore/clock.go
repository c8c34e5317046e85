package tensorstore

import (
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
)

// clock stamps answers. TensorStore compares a stamp with its own clock, and
// serves from its cache until that has caught up, so stamps are backdated. It
// retries a failed write from the same cached copy unless the failure's stamp is
// newer, so they always advance.
type clock struct {
	skew time.Duration
	now  func() time.Time

	mu   sync.Mutex
	last int64
}

func (c *clock) stamp() *timestamppb.Timestamp {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last = max(c.now().Add(-c.skew).UnixNano(), c.last+1)
	return timestamppb.New(time.Unix(0, c.last))
}
