package control

import (
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/proto"
)

// sessionOpened returns a session that got its only lease so long ago by [clock.Now].
// No monotonic time has passed since, just as if the machine had been suspended.
func sessionOpened(ago time.Duration, granted *proto.Lease) *Session {
	s := &Session{opened: clock.Now() - ago}
	s.lease.Store(new(Lease).Next(granted, 0))
	return s
}

func TestALeaseRunsOutDuringASuspend(t *testing.T) {
	granted := &proto.Lease{Nanos: int64(2 * time.Hour), LeaseEpoch: 1}
	for suspended, want := range map[time.Duration]bool{0: true, time.Hour: true, 2 * time.Hour: false} {
		s := sessionOpened(suspended, granted)
		got := s.LeaseCovers(s.Lease())
		if got != want {
			t.Errorf("after %v, a lease of two hours holds: %t, want %t", suspended, got, want)
		}
	}
}

func TestATTLRunsOutDuringASuspend(t *testing.T) {
	// The node's time of day is nothing like this machine's.
	atNode := time.Date(2001, time.February, 3, 0, 0, 0, 0, time.UTC)
	granted := &proto.Lease{LeaseEpoch: 1, ClockMillis: atNode.UnixMilli()}
	for suspended, want := range map[time.Duration]bool{0: true, time.Hour: true, 2 * time.Hour: false} {
		got := sessionOpened(suspended, granted).NodeClockBefore(atNode.Add(2 * time.Hour))
		if got != want {
			t.Errorf("after %v, a TTL of two hours is sure to last: %t, want %t", suspended, got, want)
		}
	}
}
