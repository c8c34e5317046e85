package replication

import (
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// ReadLease lets a client read some partitions straight from the node's memory. The node cannot stop such a read, so it
// must not let another node become the primary of those partitions until the lease has run out.
type ReadLease struct {
	Duration   time.Duration
	Partitions clustermap.Set
	// LeaseEpoch is the same in two leases only if they cover the same epochs of the same partitions, with no gap.
	LeaseEpoch uint64
}

// readLeases remembers enough of the leases granted so far to say when the last one of each partition ends. It keeps
// nothing for each client.
type readLeases struct {
	node *nodeState

	// mu guards the fields below. [Replicator.ApplyGrant] holds it too, so that a read lease is always made from a map
	// and a node's lease that belong together.
	mu sync.Mutex
	// epochs has, for each partition, the epoch that new leases cover, or 0. next is such a lease, without its duration.
	epochs []uint64
	next   ReadLease
	// madeFrom is the map that epochs and next were made from. It is nil if something else has outdated them.
	madeFrom *clustermap.Map
	// end is when all leases so far will have ended. For a partition that new leases no longer cover, ends has the end
	// of the last one that did.
	end  time.Duration
	ends []time.Duration
}

// GrantReadLease returns a lease that ends no later than the node's own. The client counts its duration from before it asked.
func (r *Replicator) GrantReadLease() ReadLease {
	l := &r.readLeases
	l.mu.Lock()
	defer l.mu.Unlock()
	if r.Map() == nil {
		return ReadLease{}
	}
	l.refresh()
	lease := l.next
	lease.Duration = max(r.LeaseLeft(), 0)
	if lease.Duration > 0 {
		// The client's clock may be slower than this one.
		l.end = max(l.end, r.env.Now()+clustermap.WithClockMargin(lease.Duration))
	}
	return lease
}

// refresh works out which partitions new leases cover. The caller must hold mu.
//
// A partition that is to be handed over is left out, so that its leases run out while it is still served by request.
// So is one with lost keys, of which memory may have older values.
func (l *readLeases) refresh() {
	m := l.node.Map()
	if l.madeFrom == m {
		return
	}
	l.madeFrom = m
	if l.epochs == nil {
		l.epochs, l.ends = make([]uint64, len(m.Partitions)), make([]time.Duration, len(m.Partitions))
	}
	before, covered := slices.Clone(l.epochs), clustermap.NewSet(len(m.Partitions))
	for number := range m.Partitions {
		// Any lease so far may cover the partition. Once it is left out, its end no longer moves.
		if before[number] != 0 {
			l.ends[number] = l.end
		}
		l.epochs[number] = 0
		epoch := l.node.servedEpoch(m, number)
		if epoch != 0 && m.Partitions[number].Successor == 0 && !l.node.partitions[number].hasLost.Load() {
			l.epochs[number] = epoch
			covered.Add(number)
		}
	}
	if !slices.Equal(before, l.epochs) {
		l.next = ReadLease{Partitions: covered, LeaseEpoch: l.next.LeaseEpoch + 1}
	}
}

// invalidate is for when a partition may be covered again although the map has not changed.
func (l *readLeases) invalidate() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.madeFrom = nil
}

// startServing ends the takeover of partitions, which have the given epochs. The caller must hold their locks.
func (l *readLeases) startServing(epochs map[int]uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.madeFrom = nil
	for number, epoch := range epochs {
		s := &l.node.partitions[number]
		s.unsettled, s.refusedSince = nil, 0
		s.serving.Store(epoch)
	}
}

// tryStopServing closes an epoch of a partition if no client can have a lease on it any more, and reports whether it did.
func (l *readLeases) tryStopServing(s *partitionState, epoch uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.refresh()
	if l.epochs[s.number] != 0 || l.node.env.Now() < l.ends[s.number] {
		return false
	}
	s.closed.Store(epoch)
	s.serving.Store(0)
	return true
}
