package control

import (
	"errors"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// A read lease is a node's promise that no other node takes writes for some partitions before a certain time. While it
// runs, the node's memory is current for those partitions, so a client may read it one-sided. A failover never needs to
// reach the old primary or its clients: it waits until their leases have ended.
//
// The two sides share no clock. The node grants a duration, and the client counts it from before it sent its request.
// So the lease ends here no later than at the node, whatever the delays.
//
// Two leases have the same lease epoch only if the node has served the same partitions throughout, with no gap. A reader
// takes the lease before it reads, and checks afterwards that the latest lease has the same epoch and has not ended.
// Checking afterwards is what protects a reader that was stopped in the middle of its read.

// Lease is one read lease. It never changes once a session has published it. Its times count from the session's start.
type Lease struct {
	// Partitions are those that may be read one-sided.
	Partitions clustermap.Set
	// WantsTouches is whether the node wants reports of those reads.
	WantsTouches bool
	// backed has the prefixes that a bucket backs.
	backed [][]byte
	epoch  uint64
	// sent is when the request for the lease was sent, and end is when the lease ends.
	sent, end time.Duration
	// nodeClock is the node's time of day, in Unix milliseconds, at some moment after sent.
	nodeClock int64
}

// Next returns the lease that follows l, given the node's answer to a request that was sent at the time sent.
func (l *Lease) Next(granted *proto.Lease, sent time.Duration) *Lease {
	next := &Lease{
		Partitions: granted.GetPartitions(), WantsTouches: granted.GetTouches(), epoch: granted.GetLeaseEpoch(),
		sent: sent, end: sent + time.Duration(granted.GetNanos()), nodeClock: granted.GetClockMillis(), backed: granted.GetBackedPrefixes(),
	}
	// The node leaves the partitions out if the epoch has not changed.
	if l.epoch == next.epoch {
		next.Partitions = l.Partitions
	}
	return next
}

// IsBacked reports whether a bucket may have a key, so that its absence from the node's memory proves nothing.
func (l *Lease) IsBacked(key string) bool {
	for _, prefix := range l.backed {
		if len(key) >= len(prefix) && key[:len(prefix)] == string(prefix) {
			return true
		}
	}
	return false
}

// Covers reports whether a one-sided read counts, if it began under the lease began and has completed by now. l must be
// the latest lease.
func (l *Lease) Covers(began *Lease, now time.Duration) bool {
	return l.epoch == began.epoch && now < l.end
}

// age returns the time since the session was opened. It includes any time for which this
// machine was suspended, because leases and TTLs run out at the node meanwhile.
func (s *Session) age() time.Duration { return clock.Now() - s.opened }

// NodeClockBefore reports whether the node's clock is surely still before a time. The client's own time of day plays no part.
func (s *Session) NodeClockBefore(t time.Time) bool {
	l := s.Lease()
	return l.nodeClock+clustermap.WithClockMargin(s.age()-l.sent).Milliseconds()+1 < t.UnixMilli()
}

// NodeClock returns about what the node's time of day is now.
func (s *Session) NodeClock() time.Time {
	l := s.Lease()
	return time.UnixMilli(l.nodeClock).Add(s.age() - l.sent)
}

// Lease returns the latest lease. Take it before a one-sided read, and pass it to LeaseCovers afterwards.
func (s *Session) Lease() *Lease { return s.lease.Load() }

// LeaseCovers reports whether a read that began under a lease, and has just completed, counts.
func (s *Session) LeaseCovers(began *Lease) bool {
	now := s.age()
	return s.Lease().Covers(began, now)
}

// Use notes that a call has begun, and wakes the session if it is idle. In the common case it is one atomic load.
func (s *Session) Use() {
	if !s.used.Load() && !s.used.Swap(true) {
		parallel.Wake(s.wake)
	}
}

var errUnused = errors.New("the session was closed, since it was not in use")

// KeepAlive renews the lease until the session ends, and ends the session if the node is silent for its timeout. It
// passes each lease to onLease, and passes nil now and then while the node is slow to answer.
//
// A session that has been neither used nor busy for half its timeout becomes idle. It gives up its lease, and renews
// only often enough to show that it is alive. So idle clients cost a node little, and their next get is a request.
// Unless closeAfter is 0, the session ends once it has not been in use for that long.
func (s *Session) KeepAlive(closeAfter time.Duration, busy func() bool, onLease func(*proto.Lease)) {
	interval := max(time.Duration(s.Info.GetRenewNanos()), time.Millisecond)
	silence := time.AfterFunc(s.Timeout, func() { s.End(fmt.Errorf("the node was silent for %v", s.Timeout)) })
	defer silence.Stop()
	var sent, lastUse time.Duration
	// wake is nil unless the session is idle.
	var wake chan struct{}
	// waiting is whether a renewal is under way, and wait is the time until the next renewal or report of slowness.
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
			waiting, wait = false, sent+interval-now
			if used := s.used.Swap(false); used || busy() {
				lastUse = now
			} else if closeAfter > 0 && now-lastUse > closeAfter {
				s.End(errUnused)
				return
			} else if idleAfter := s.Timeout / 2; now-lastUse > idleAfter {
				lease.Partitions, lease.epoch = nil, 0
				wake, wait = s.wake, sent+idleAfter-now
			}
			s.lease.Store(lease)
			onLease(response.GetLease())
			continue
		case <-wake:
		case <-time.After(wait):
		}
		if waiting {
			onLease(nil)
			wait = interval / 4
			continue
		}
		// The lease runs from before the request, so no delay can lengthen it.
		sent, waiting, wait, wake = s.age(), true, interval, nil
		// Recv reports the reason for a failure.
		_ = s.stream.Send(&proto.SessionRequest{Request: &proto.SessionRequest_Renew{Renew: &proto.Renew{LeaseEpoch: s.Lease().epoch}}})
	}
}
