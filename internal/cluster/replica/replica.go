// Package replica is one node's part in keeping partitions: serving them as
// primary, following them as backup, and handing them on.
//
//   - A node answers for a partition only while its map makes it the primary, it
//     has reconciled the backups in that epoch, and its lease holds.
//   - Writes to a partition go in rounds, one at a time, each with a higher
//     sequence number. A follower takes only its map's epoch, and no lower number
//     than it has seen. So a late or repeated message changes nothing.
//   - The primary stores a write last, once every replica has it. Replicas can
//     therefore differ only in the keys of the latest round, which they remember.
//
// It has no I/O and no clock of its own: all comes through a [World], so a
// simulation can run it.
package replica

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/proto/peer"
)

// World is all that a node can wait for. No lock but a [Lock] is held during its calls.
type World interface {
	// Now reads a monotonic clock.
	Now() time.Duration
	// Clock reads the time of day, by which keys expire.
	Clock() time.Time
	// Note is [tier.Store.Note].
	Note(name string, note []byte)
	// Sleep may end early, as when there is a new map.
	Sleep(ctx context.Context, d time.Duration)
	NewLock() Lock
	// Renew asks for a report to be sent soon.
	Renew()
	// Deliver sends the parcels side by side, and sets their results. It allows each
	// patience, and more for its size.
	Deliver(ctx context.Context, parcels []*Parcel, patience time.Duration)
	// Claim has a node run [Node.Answer].
	Claim(ctx context.Context, request *peer.ClaimRequest) (*peer.ClaimResponse, error)
}

// Lock may be held while waiting in a [World].
type Lock interface {
	sync.Locker
	TryLock() bool
}

// Parcel is requests for one node, most of them updates to run [Node.Follow] on.
type Parcel struct {
	To      partition.NodeID
	Updates []wire.Request
	// Results has an error for each update: [ErrNoAnswer], or the follower's.
	Results []error
}

// Node is safe for concurrent use.
type Node struct {
	id    partition.NodeID
	store *tier.Store
	world World
	past  tier.Past

	// shares is set before the first map is.
	shares   []share
	current  atomic.Pointer[partition.Map]
	leaseEnd atomic.Int64
	sequence atomic.Uint64
	// marked is set while a report may have marks, so that an idle node need not look for any.
	marked atomic.Bool

	holds holds
	// expiring is set once any value may have a TTL.
	expiring atomic.Bool
	// succeeded is set once the disk has a map without the node's earlier runs. It is for [Node.Tend] alone.
	succeeded        bool
	evicted, expired atomic.Uint64

	mu      sync.Mutex
	lending lending
	// These have the time of the latest complaint about each backup, and each learner.
	accused, stalled complaints

	// These two are for [Node.Teach] alone. untaught says since when it has failed with each learner.
	lastLearner partition.NodeID
	untaught    map[partition.NodeID]time.Duration
}

// share is this node's state of one partition.
type share struct {
	lock Lock
	// Each of these three is an epoch, or 0: that being served, that no longer taking
	// writes, and that whose last write has ended.
	serving, closed, released atomic.Uint64
	lesson                    atomic.Pointer[lesson]
	// damaged is set from a failure of the disk until the keys are no longer wanted.
	damaged atomic.Bool

	// holding is whether the store's keys of the partition are wanted. It and born
	// change only under lock.
	holding atomic.Bool
	born    atomic.Uint64

	// The rest is guarded by lock. newborn means that it holds once the store has no older keys.
	newborn         bool
	epoch, sequence uint64
	// unsettled is the keys in which the replicas may differ.
	unsettled []string
	// stuckSince is when the takeover of epoch stuckIn first failed under a lease, or 0.
	stuckSince time.Duration
	stuckIn    uint64
}

// New returns a node that has no map yet. The store has only what the past has left.
func New(id partition.NodeID, store *tier.Store, past tier.Past, world World) *Node {
	n := &Node{
		id: id, store: store, past: past, world: world,
		accused: complaints{}, stalled: complaints{}, untaught: map[partition.NodeID]time.Duration{},
	}
	store.SetReclaimer(reclaimer{n})
	return n
}

// Map returns nil before the first grant.
func (n *Node) Map() *partition.Map { return n.current.Load() }

// Accept takes a grant, whose report was sent at that time. Grants may come in any order.
func (n *Node) Accept(grant *peer.Grant, sent time.Duration) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	m := n.Map()
	if len(grant.GetMap()) > 0 || m == nil {
		var err error
		if m, err = m.Update(grant.GetMap()); err != nil {
			return err
		}
		if n.shares == nil {
			n.shares = make([]share, len(m.Partitions))
			for number := range n.shares {
				n.shares[number].lock = n.world.NewLock()
				n.recall(number)
			}
		}
		if m != n.Map() {
			n.store.SetMap(n.id, m)
		}
		n.current.Store(m)
	}
	for _, use := range grant.GetElsewhere() {
		n.store.SetElsewhere(string(use.GetPrefix()), use.GetBytes())
	}
	// After the map: whoever sees the longer lease sees the map that it was granted under.
	if grant.GetGranted() {
		n.leaseEnd.Store(max(n.leaseEnd.Load(), int64(sent+m.Lease)))
	}
	return nil
}

// DropLease ends the lease now. It must not run beside [Node.Accept].
func (n *Node) DropLease() {
	n.leaseEnd.Store(min(n.leaseEnd.Load(), int64(n.world.Now())))
}

// LeaseLeft is negative once the lease has ended.
func (n *Node) LeaseLeft() time.Duration {
	end := time.Duration(n.leaseEnd.Load())
	return end - n.world.Now()
}

// Report sets what the leader must hear of this node's partitions. It is for one goroutine.
func (n *Node) Report(report *peer.Report) {
	// In this order, the map is at least as new as every mark.
	marked, m := n.marked.Swap(false), n.Map()
	if report.Past = n.Past(); m == nil {
		return
	}
	report.Version = m.Version
	for _, use := range n.store.Uses() {
		if use.Quota > 0 && use.Usable {
			report.Uses = append(report.Uses, &peer.Use{Prefix: []byte(use.Prefix), Bytes: use.Bytes})
		}
	}
	for number := 0; marked && number < len(m.Partitions); number++ {
		p, s := &m.Partitions[number], &n.shares[number]
		if s.damaged.Load() && p.Has(n.id) {
			report.Damaged = append(report.Damaged, uint32(number))
		}
		if p.Primary() != n.id {
			continue
		}
		if l := s.lessonFor(p); l != nil && l.taught {
			report.Taught = append(report.Taught, markOf(number, p.Epoch, p.Since))
		}
		if s.released.Load() == p.Epoch {
			report.Released = append(report.Released, markOf(number, p.Epoch, 0))
		}
	}
	if len(report.GetTaught())+len(report.GetReleased())+len(report.GetDamaged()) > 0 {
		n.marked.Store(true)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	recent := n.world.Now() - m.Lease/2
	report.Accused, report.Stalled = n.accused.since(recent), n.stalled.since(recent)
}

type complaints map[partition.NodeID]time.Duration

// since returns the nodes of later complaints, and forgets the others.
func (c complaints) since(moment time.Duration) (ids []uint64) {
	maps.DeleteFunc(c, func(_ partition.NodeID, at time.Duration) bool { return at < moment })
	for _, id := range slices.Sorted(maps.Keys(c)) {
		ids = append(ids, uint64(id))
	}
	return ids
}

func markOf(number int, epoch, since uint64) *peer.Mark {
	return &peer.Mark{Partition: uint32(number), Epoch: epoch, Since: since}
}

// noteFailure complains of a node that has failed for long, though both should be well.
// It returns the since to pass next time.
func (n *Node) noteFailure(of complaints, id partition.NodeID, since time.Duration) time.Duration {
	now := n.world.Now()
	// Without a lease, this node may be the one that is cut off.
	if since == 0 || n.LeaseLeft() <= 0 {
		return now
	}
	if now-since > 2*n.Map().Lease {
		n.mu.Lock()
		of[id] = now
		n.mu.Unlock()
		n.world.Renew()
	}
	return since
}

// align makes a share agree with the map, and returns its partition. It needs the share's lock.
func (n *Node) align(number int) *partition.Partition {
	p, s := &n.Map().Partitions[number], &n.shares[number]
	before := s.standing()
	if s.born.Load() != p.Born {
		s.born.Store(p.Born)
		s.holding.Store(false)
		s.newborn = true
	}
	if !p.Involves(n.id) && !n.mayInherit(p) {
		s.holding.Store(false)
		s.newborn, s.unsettled = false, nil
	}
	if s.newborn && p.Has(n.id) && n.isEmpty(number) {
		s.holding.Store(true)
		s.newborn = false
	}
	if !s.holding.Load() {
		s.damaged.Store(false)
	}
	if s.standing() != before {
		n.note(number)
	}
	return p
}

func (n *Node) isEmpty(number int) bool {
	count, counted := n.store.Partition(number)
	return counted && count.Keys == 0
}
