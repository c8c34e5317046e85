package tensorstore

import (
	"testing"
	"time"
)

func TestStampsAreBackdatedAndAdvanceWhenTheClockDoesNot(t *testing.T) {
	now := time.Unix(1000, 0)
	c := clock{skew: time.Second, now: func() time.Time { return now }}
	last := c.timestamp().AsTime()
	if want := time.Unix(999, 0); !last.Equal(want) {
		t.Fatalf("the stamp is %v, want %v", last, want)
	}
	for _, step := range []time.Duration{0, -time.Millisecond, 0, time.Hour} {
		now = now.Add(step)
		stamp := c.timestamp().AsTime()
		if !stamp.After(last) {
			t.Fatalf("after a step of %v the stamp went from %v to %v", step, last, stamp)
		}
		last = stamp
	}
	now = now.Add(-time.Hour)
	if stamp := c.timestamp().AsTime(); stamp.After(now) {
		t.Fatalf("a stamp of %v is in the future of a clock that was set back", stamp)
	}
}
