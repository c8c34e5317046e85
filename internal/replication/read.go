package replication

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// ticket says in which epoch a partition was served when a read of it began.
type ticket struct {
	number int
	epoch  uint64
}

// servedEpoch returns 0 unless the node serves a partition of this map.
func (n *Replicator) servedEpoch(m *clustermap.Map, number int) uint64 {
	if epoch := m.Partitions[number].Epoch; n.shares[number].serving.Load() == epoch {
		return epoch
	}
	return 0
}

// ServesAll reports whether the node has a lease, and serves every partition but those that are lost.
func (n *Replicator) ServesAll() bool {
	m := n.Map()
	if m == nil || n.LeaseLeft() <= 0 {
		return false
	}
	for number := range m.Partitions {
		if n.servedEpoch(m, number) == 0 && m.Live(&m.Partitions[number]) > 0 {
			return false
		}
	}
	return true
}

func (n *Replicator) enter(key string) ticket {
	m := n.Map()
	if m == nil {
		return ticket{}
	}
	number := m.PartitionOf(key)
	return ticket{number, n.servedEpoch(m, number)}
}

// confirm returns [request.ErrMoved] unless what was read since the ticket was current.
func (n *Replicator) confirm(t ticket) error {
	if t.epoch != 0 && n.LeaseLeft() > 0 && n.servedEpoch(n.Map(), t.number) == t.epoch {
		return nil
	}
	n.env.RenewLeaseSoon() // the client may know of a newer map
	return request.ErrMoved
}

// maxLapses bounds how often one read finds that its key has just expired, or gone.
const maxLapses = 100

// Pin is [store.Store.Pin], for the primary. A key that has expired is deleted first, on all replicas, so that no later clock brings it back.
func (n *Replicator) Pin(w store.Wait, key string, want store.ReadSpec) (store.Pinned, error) {
	for range maxLapses {
		t := n.enter(key)
		if t.epoch == 0 {
			return store.Pinned{}, n.confirm(t)
		} else if err := n.checkLasting(key, want.Read.RequireNonEvictable); err != nil {
			return store.Pinned{}, err
		}
		mark, lost := n.shares[t.number].lostKey(key)
		if lost && !mark.damaged {
			return store.Pinned{}, cmp.Or(n.confirm(t), n.lostError(key, mark))
		}
		// The description of a damaged value, and its sound parts, can still be read.
		pinned, err := n.store.Pin(w, key, want)
		if lost && errors.Is(err, kvstore.ErrDataLost) {
			return store.Pinned{}, cmp.Or(n.confirm(t), n.lostError(key, mark))
		}
		if errors.Is(err, kvstore.ErrDataLost) {
			if err := n.examineDamage(w, t.number, key, want); err != nil {
				return store.Pinned{}, cmp.Or(n.confirm(t), err)
			}
			continue
		}
		lapsed, held := err == nil && n.lapsed(key, &pinned.Info), true
		if err == nil && !lapsed && want.Read.RequireNonEvictable {
			err = n.checkLastingMetadata(key, &pinned.Info)
		}
		if err == nil && !lapsed && want.Read.Hold > 0 {
			held, err = n.hold(w, t.number, key, want.Read.Hold)
		}
		if err = cmp.Or(n.confirm(t), err); err == nil && !lapsed && held {
			return pinned, nil
		}
		if pinned.Unpin(); err == nil && lapsed {
			err = n.expireNow(w, key)
		}
		if err != nil {
			return store.Pinned{}, err
		}
	}
	return store.Pinned{}, request.ErrMoved
}

func (n *Replicator) checkLasting(key string, lasting bool) error {
	if !lasting {
		return nil
	}
	p := n.Map().Policies.Of(key)
	if !p.RefusesArrays() {
		return nil
	}
	return fmt.Errorf("%w: keys with prefix %.100q are evicted or expire, and an array reads a missing chunk as its fill value; "+
		"use another prefix, or accept that with allow_loss or `rdram policy set PREFIX --allow-arrays`", kvstore.ErrDenied, p.Prefix)
}

// checkLastingMetadata keeps an array from being opened if its metadata expires. Clients let its chunks have TTLs then.
func (n *Replicator) checkLastingMetadata(key string, info *kvstore.Info) error {
	if info.Expires.IsZero() || !zarrkey.OpensArrays(key) || n.Map().Policies.Of(key).AllowArrays {
		return nil
	}
	return fmt.Errorf("%w: %.200q has a TTL, so its chunks may too, and an array reads a missing chunk as its fill value; "+
		"accept that with allow_loss or `rdram policy set PREFIX --allow-arrays`", kvstore.ErrDenied, key)
}

// Reserve makes room for a write, if the node is the primary and the condition holds so far.
func (n *Replicator) Reserve(w store.Wait, key string, size uint64, terms request.WriteOptions) (store.Reservation, error) {
	if err := n.precheck(key, &terms); err != nil {
		return store.Reservation{}, err
	}
	return n.store.Reserve(w, key, size, terms.Meta)
}

// precheck only saves work: the write is checked again when it is made.
func (n *Replicator) precheck(key string, terms *request.WriteOptions) error {
	t := n.enter(key)
	if t.epoch == 0 {
		return n.confirm(t)
	} else if err := n.checkLasting(key, terms.RequireNonEvictable); err != nil || terms.Condition == request.ConditionNone {
		return err
	}
	old, err := n.store.Stat(store.Wait{}, key)
	if err != nil || n.shares[t.number].hasLost.Load() || n.lapsed(key, &old.Info) || terms.Allows(old.Generation) {
		return nil
	}
	return cmp.Or(n.confirm(t), kvstore.ErrConflict)
}

// List is [store.Store.List] of the partitions that the node serves, and says which those are.
func (n *Replicator) List(w store.Wait, q kvstore.Query, take func(kvstore.Entry) bool) (next string, served clustermap.Set, err error) {
	m := n.Map()
	if m == nil {
		return "", nil, request.ErrMoved
	}
	served = clustermap.NewSet(len(m.Partitions))
	for number := range m.Partitions {
		if n.servedEpoch(m, number) != 0 {
			served.Add(number)
		}
	}
	// This comes first, since a key that is healed during the listing may be missing from it.
	if err := n.checkListing(served, q); err != nil {
		return "", nil, err
	}
	if next, err = n.store.List(w, q, func(e kvstore.Entry) bool { return served.Has(m.PartitionOf(e.Key)) && !n.lapsed(e.Key, &e.Info) }, take); err != nil {
		return "", nil, err
	}
	leased, now := n.LeaseLeft() > 0, n.Map()
	for number := range m.Partitions {
		if served.Has(number) && (!leased || n.servedEpoch(now, number) != m.Partitions[number].Epoch) {
			return "", nil, request.ErrMoved
		}
	}
	return next, served, nil
}

// ReadLease lets a client read the node's memory by itself.
type ReadLease struct {
	Duration   time.Duration
	Partitions clustermap.Set
	// LeaseEpoch is the same in two loans only if the node served the same epochs throughout.
	LeaseEpoch uint64
}

// lending is what clients have been lent.
type lending struct {
	// epochs has, for each partition, that which is lent now, or 0.
	epochs []uint64
	loan   ReadLease
	// end is when all loans so far have ended, and ends when the last that had each partition did.
	end  time.Duration
	ends []time.Duration
	// of is the map that epochs was made from. It is nil if a takeover has happened since.
	of *clustermap.Map
}

// GrantReadLease returns a loan that runs from before the call, within the node's own lease.
func (n *Replicator) GrantReadLease() ReadLease {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.Map() == nil {
		return ReadLease{}
	}
	n.reviseLending()
	loan := n.lending.loan
	loan.Duration = max(n.LeaseLeft(), 0)
	if loan.Duration > 0 {
		n.lending.end = max(n.lending.end, n.env.Now()+clustermap.WithClockMargin(loan.Duration))
	}
	return loan
}

// invalidateLending has the next loan made afresh.
func (n *Replicator) invalidateLending() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lending.of = nil
}

// reviseLending needs mu. A partition that is to be handed over is no longer lent, so that its loans run
// out while it is still served by request. Nor is one with lost keys, of which memory may have older values.
func (n *Replicator) reviseLending() {
	l, m := &n.lending, n.Map()
	if l.of == m {
		return
	}
	if l.of = m; l.epochs == nil {
		l.epochs, l.ends = make([]uint64, len(m.Partitions)), make([]time.Duration, len(m.Partitions))
	}
	before, set := slices.Clone(l.epochs), clustermap.NewSet(len(m.Partitions))
	for number := range m.Partitions {
		if before[number] != 0 {
			l.ends[number] = l.end
		}
		if l.epochs[number] = n.servedEpoch(m, number); m.Partitions[number].Successor != 0 || n.shares[number].hasLost.Load() {
			l.epochs[number] = 0
		}
		if l.epochs[number] != 0 {
			set.Add(number)
		}
	}
	if !slices.Equal(before, l.epochs) {
		l.loan = ReadLease{Partitions: set, LeaseEpoch: l.loan.LeaseEpoch + 1}
	}
}

// Prefetch has the CPU load the node's state of these keys' partitions. The loads do not depend on each
// other, so they overlap. It returns a value of no meaning, which keeps the compiler from dropping them.
func (n *Replicator) Prefetch(keys []string) (sum uint64) {
	m := n.Map()
	if m == nil {
		return 0
	}
	numbers := make([]int, 0, store.PrefetchKeys)
	for _, key := range keys {
		numbers = append(numbers, m.PartitionOf(key))
	}
	for _, number := range numbers {
		p := &m.Partitions[number]
		sum += n.shares[number].serving.Load() + p.Epoch + uint64(len(p.Replicas))
	}
	return sum
}
