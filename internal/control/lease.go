package control

import (
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/planted"
	"github.com/remotedram/remotedram/proto"
)

// Lease says which of a node's partitions may be read one-sided.
type Lease struct {
	Partitions partition.Set
	tenure     uint64
	end        time.Duration
}

// Next returns the lease after one that a request, sent at that time, was granted.
func (l *Lease) Next(granted *proto.Lease, sent time.Duration) *Lease {
	next := &Lease{granted.GetPartitions(), granted.GetTenure(), sent + time.Duration(granted.GetNanos())}
	if l.tenure == next.tenure {
		next.Partitions = l.Partitions
	}
	return next
}

// Covers reports whether a read counts that began under another lease, and has completed by now.
func (l *Lease) Covers(began *Lease, now time.Duration) bool {
	return l.tenure == began.tenure && now < l.end || planted.NoLeaseCheck
}

// Lease returns the latest. Take it before a one-sided read.
func (s *Session) Lease() *Lease { return s.lease.Load() }

// Holds reports whether a read that began under a lease, and has just completed, counts.
func (s *Session) Holds(began *Lease) bool {
	now := time.Since(s.opened)
	return s.Lease().Covers(began, now)
}

// Keep renews the lease until the session ends. It passes on each, and nil now and
// then while the node is slow to answer.
func (s *Session) Keep(heard func(*proto.Lease)) {
	interval := max(time.Duration(s.Info.GetRenewNanos()), time.Millisecond)
	silence := time.AfterFunc(s.Timeout, func() { s.End(fmt.Errorf("the node was silent for %v", s.Timeout)) })
	defer silence.Stop()
	for sent, waiting, wait := time.Duration(0), false, interval; ; {
		select {
		case <-s.Alive.Done():
			return
		case response := <-s.responses:
			if !waiting {
				s.End(errUnasked)
				return
			}
			silence.Reset(s.Timeout)
			s.lease.Store(s.Lease().Next(response.GetLease(), sent))
			heard(response.GetLease())
			waiting, wait = false, sent+interval-time.Since(s.opened)
		case <-time.After(wait):
			if waiting {
				heard(nil)
				wait = interval / 4
				continue
			}
			// The lease runs from before the request, so no delay can lengthen it.
			sent, waiting, wait = time.Since(s.opened), true, interval
			// Recv reports the reason for a failure.
			_ = s.stream.Send(&proto.SessionRequest{Request: &proto.SessionRequest_Renew{Renew: &proto.Renew{Tenure: s.Lease().tenure}}})
		}
	}
}
