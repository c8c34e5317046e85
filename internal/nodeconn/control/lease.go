package control

import (
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// Lease says which of a node's partitions may be read one-sided.
type Lease struct {
	Partitions clustermap.Set
	epoch      uint64
	end        time.Duration
	// Touches is whether the node wants reports of reads.
	Touches bool
	// clock is what the node's showed, in milliseconds, at some moment after sent.
	clock int64
	sent  time.Duration
}

// Next returns the lease after one that a request, sent at that time, was granted.
func (l *Lease) Next(granted *proto.Lease, sent time.Duration) *Lease {
	next := &Lease{granted.GetPartitions(), granted.GetLeaseEpoch(), sent + time.Duration(granted.GetNanos()), granted.GetTouches(), granted.GetClockMillis(), sent}
	if l.epoch == next.epoch {
		next.Partitions = l.Partitions
	}
	return next
}

// Covers reports whether a read counts that began under another lease, and has completed by now.
func (l *Lease) Covers(began *Lease, now time.Duration) bool {
	return l.epoch == began.epoch && now < l.end
}

// age returns the time since the session was opened. It includes any time for which this
// machine was suspended, because leases and TTLs run out at the node meanwhile.
func (s *Session) age() time.Duration { return clock.Now() - s.opened }

// NodeClockBefore reports whether the node's clock is surely still before a time. The client's own time of day plays no part.
func (s *Session) NodeClockBefore(t time.Time) bool {
	l := s.Lease()
	return l.clock+clustermap.WithClockMargin(s.age()-l.sent).Milliseconds()+1 < t.UnixMilli()
}

// Lease returns the latest. Take it before a one-sided read.
func (s *Session) Lease() *Lease { return s.lease.Load() }

// LeaseCovers reports whether a read that began under a lease, and has just completed, counts.
func (s *Session) LeaseCovers(began *Lease) bool {
	now := s.age()
	return s.Lease().Covers(began, now)
}

// Use notes that a call has begun, and wakes a session that dozes.
func (s *Session) Use() {
	if !s.used.Load() && !s.used.Swap(true) {
		parallel.Wake(s.wake)
	}
}

// KeepAlive renews the lease until the session ends. It passes on each, and nil now and then while the node is slow to answer.
// A session that has been neither used nor busy for half its timeout dozes: it has no lease, and only shows that it is alive.
func (s *Session) KeepAlive(busy func() bool, heard func(*proto.Lease)) {
	interval := max(time.Duration(s.Info.GetRenewNanos()), time.Millisecond)
	silence := time.AfterFunc(s.Timeout, func() { s.End(fmt.Errorf("the node was silent for %v", s.Timeout)) })
	defer silence.Stop()
	var sent, lastUse time.Duration
	var wake chan struct{}
	for waiting, wait := false, interval; ; {
		select {
		case <-s.Alive.Done():
			return
		case response := <-s.responses:
			if !waiting {
				s.End(errUnasked)
				return
			}
			silence.Reset(s.Timeout)
			lease, now := s.Lease().Next(response.GetLease(), sent), s.age()
			if waiting, wait = false, sent+interval-now; s.used.Swap(false) || busy() {
				lastUse = now
			} else if doze := s.Timeout / 2; now-lastUse > doze {
				lease.Partitions, lease.epoch, wake, wait = nil, 0, s.wake, sent+doze-now
			}
			s.lease.Store(lease)
			heard(response.GetLease())
			continue
		case <-wake:
		case <-time.After(wait):
		}
		if waiting {
			heard(nil)
			wait = interval / 4
			continue
		}
		// The lease runs from before the request, so no delay can lengthen it.
		sent, waiting, wait, wake = s.age(), true, interval, nil
		// Recv reports the reason for a failure.
		_ = s.stream.Send(&proto.SessionRequest{Request: &proto.SessionRequest_Renew{Renew: &proto.Renew{LeaseEpoch: s.Lease().epoch}}})
	}
}
