package replication

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Only a key's primary evicts it, by a delete that is replicated as any other. A node that is
// short of room asks the primaries of what it holds. Eviction for another node never waits
// for a partition's lock, since the write that needs the room may have it.

// demand is room to be made.
type demand struct {
	bytes uint64
	// For a quota, only the payload of the keys with its prefix counts.
	quota  bool
	prefix string
	// sharer, if set, must hold the victims too.
	sharer clustermap.NodeID
}

const (
	// maxEvictions bounds the tries at one demand that free nothing, and those of one update.
	maxEvictions = 8
	// roundVictims bounds those of one round.
	roundVictims = 512
	// recordOverhead is about what a key takes, in memory or on the disk, beside its payload.
	recordOverhead = 64
)

// Evicted returns how many keys the node has evicted.
func (n *Replicator) Evicted() uint64 { return n.evicted.Load() }

// reclaimer is the node as a [store.Reclaimer].
type reclaimer struct{ *Replicator }

func (r reclaimer) MayReclaim() bool {
	m := r.Map()
	return m != nil && (m.Policies.Evict() || r.expiring.Load())
}

func (r reclaimer) Reclaim(w store.Wait, bytes uint64) (uint64, error) {
	return r.reclaim(w, demand{bytes: bytes})
}

// relieve reports whether it has made some room under a limit.
func (n *Replicator) relieve(w store.Wait, excess *store.LimitError) bool {
	if excess.ValueTooLarge {
		return false
	}
	freed, _ := n.reclaim(w, demand{bytes: uint64(excess.Bytes), quota: excess.Quota, prefix: excess.Prefix})
	return freed > 0
}

func (n *Replicator) reclaim(w store.Wait, d demand) (freed uint64, err error) {
	m := n.Map()
	// What could not make enough room is left alone.
	if m.Policies.Evict() && (d.quota && len(m.Members) > 1 || n.store.Counts().Evictable(d.prefix) >= int64(d.bytes)) {
		if len(m.Members) == 1 {
			freed, err = n.evict(w, d)
		} else {
			freed, err = n.evictAnywhere(w, m, d)
		}
	}
	if freed > 0 || err != nil {
		return freed, err
	} else if !w.Allowed() {
		return 0, store.ErrWouldWait
	}
	for more := true; more && freed == 0 && !w.Expired(); {
		freed, more = n.expireSome(w)
	}
	return freed, nil
}

// worthARound raises a demand to what is worth a round trip.
func (n *Replicator) worthARound(bytes uint64) uint64 {
	return max(bytes, min(n.store.Capacity()/1024, 64<<10))
}

func (n *Replicator) evictAnywhere(w store.Wait, m *clustermap.Map, d demand) (uint64, error) {
	if !w.Allowed() {
		return 0, store.ErrWouldWait
	}
	owners := []clustermap.NodeID{n.id}
	if d.quota {
		for _, i := range rand.Perm(len(m.Members)) {
			if id := m.Members[i].ID; id != n.id {
				owners = append(owners, id)
			}
		}
	} else {
		owners, d.bytes, d.sharer = n.owners(), n.worthARound(d.bytes), n.id
	}
	for _, id := range owners {
		if w.Expired() {
			break
		} else if id == n.id {
			if freed, err := n.evict(w, d); freed > 0 || err != nil {
				return freed, err
			}
		} else if n.ask(w.Context, id, &request.Evict{Prefix: d.prefix, SharedWith: uint64(d.sharer), Bytes: d.bytes}, m.Lease/2) == nil {
			// The room under a quota shows only once both have reported.
			for i := 0; d.quota && i < 2; i++ {
				n.env.Sleep(w.Context, 5*reportPause)
				n.env.RenewLeaseSoon()
			}
			return d.bytes, nil
		}
	}
	return 0, nil
}

// owners returns the primaries of the node's keys. The more bytes one has, the likelier it is to come first.
func (n *Replicator) owners() []clustermap.NodeID {
	bytes := n.store.Counts().BytesByPrimary()
	owners := slices.Sorted(maps.Keys(bytes))
	var total int64
	for i, id := range owners {
		if total += bytes[id] + 1; rand.Int64N(total) <= bytes[id] {
			owners[0], owners[i] = owners[i], owners[0]
		}
	}
	return owners
}

// HandleEvict runs another node's [request.Evict].
func (n *Replicator) HandleEvict(w store.Wait, r *request.Evict) error {
	if n.Map() == nil {
		return request.ErrMoved
	}
	freed, err := n.evict(w, demand{bytes: r.Bytes, quota: r.SharedWith == 0, prefix: r.Prefix, sharer: clustermap.NodeID(r.SharedWith)})
	if freed == 0 && err == nil {
		return kvstore.ErrFull
	} else if r.SharedWith == 0 {
		n.env.RenewLeaseSoon()
	}
	return err
}

// evict deletes the keys that are worth least, of those that the node is the primary of.
func (n *Replicator) evict(w store.Wait, d demand) (freed uint64, err error) {
	m := n.Map()
	accept := func(key string) bool {
		number := m.PartitionOf(key)
		return n.servedEpoch(m, number) != 0 && (d.sharer == 0 || m.Partitions[number].Involves(d.sharer)) && !n.isHeld(key)
	}
	gain := func(payload int64) uint64 {
		if d.quota {
			return uint64(payload)
		}
		return uint64(payload) + recordOverhead
	}
	backoff := n.env.NewBackoff(time.Millisecond, 4*time.Millisecond)
	for failures := 0; freed < d.bytes && failures < maxEvictions; {
		var writes []*Write
		// A victim that comes up twice shows that there are few others.
		for chosen, fresh := freed, true; fresh && chosen < d.bytes && len(writes) < roundVictims; {
			victims, err := n.store.Victims(w, d.prefix, accept)
			if err != nil && freed == 0 {
				return 0, err
			}
			fresh = len(victims) > 0
			for _, v := range victims {
				if fresh = fresh && !slices.ContainsFunc(writes, func(w *Write) bool { return w.Key == v.Key }); fresh && chosen < d.bytes {
					writes = append(writes, newDelete(v.Key, byEviction, kvstore.IfGeneration(v.Generation)))
					chosen += gain(v.Payload)
				}
			}
		}
		if len(writes) == 0 {
			break
		}
		before := freed
		for _, done := range n.remove(w, writes, failures > 0 && !w.Strict) {
			freed += gain(done.Old.Payload)
		}
		switch {
		case !w.Allowed() && freed == 0:
			return 0, store.ErrWouldWait
		case !w.Allowed() || w.Expired():
			return freed, nil
		case freed == before:
			failures++
			n.env.Sleep(w.Context, backoff.NextBackOff())
		}
	}
	return freed, nil
}

// remove runs those of the node's own deletes whose partitions are free, or if it may insist all, and returns the ones that succeeded.
func (n *Replicator) remove(w store.Wait, writes []*Write, insist bool) (done []*Write) {
	if !w.Allowed() {
		return slices.DeleteFunc(writes, func(w *Write) bool { return !n.TryWriteLocally(w) || w.Err != nil })
	}
	// Apart by the nodes that they wait for, so that one that is slow holds up no other's partitions.
	companies := map[uint64][]*Write{}
	for _, write := range writes {
		company := n.ReplicaSetID(write.Key)
		companies[company] = append(companies[company], write)
	}
	for _, company := range companies {
		done = append(done, n.removeTogether(w, company, insist)...)
	}
	return done
}

func (n *Replicator) removeTogether(w store.Wait, writes []*Write, insist bool) (done []*Write) {
	m, locked := n.Map(), map[int]bool{}
	for _, write := range writes {
		locked[m.PartitionOf(write.Key)] = true
	}
	for _, number := range slices.Sorted(maps.Keys(locked)) {
		if lock := n.shares[number].lock; insist {
			lock.Lock()
		} else if locked[number] = lock.TryLock(); !locked[number] {
			continue
		}
		defer n.shares[number].lock.Unlock()
	}
	writes = slices.DeleteFunc(writes, func(w *Write) bool { return !locked[m.PartitionOf(w.Key)] })
	n.round(w, writes)
	return slices.DeleteFunc(writes, func(w *Write) bool { return w.Err != nil })
}
