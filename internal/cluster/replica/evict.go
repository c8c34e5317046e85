package replica

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/internal/wire"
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
	sharer partition.NodeID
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
func (n *Node) Evicted() uint64 { return n.evicted.Load() }

// reclaimer is the node as a [tier.Reclaimer].
type reclaimer struct{ *Node }

func (r reclaimer) MayReclaim() bool {
	m := r.Map()
	return m != nil && (m.Policies.Evict() || r.expiring.Load())
}

func (r reclaimer) Reclaim(w tier.Wait, bytes uint64) (uint64, error) {
	return r.reclaim(w, demand{bytes: bytes})
}

// relieve reports whether it has made some room under a limit.
func (n *Node) relieve(w tier.Wait, excess *tier.Excess) bool {
	if excess.Hopeless {
		return false
	}
	freed, _ := n.reclaim(w, demand{bytes: uint64(excess.Bytes), quota: excess.Quota, prefix: excess.Prefix})
	return freed > 0
}

func (n *Node) reclaim(w tier.Wait, d demand) (freed uint64, err error) {
	m := n.Map()
	// What could not make enough room is left alone.
	if m.Policies.Evict() && (d.quota && len(m.Members) > 1 || n.store.Evictable(d.prefix) >= int64(d.bytes)) {
		if len(m.Members) == 1 {
			freed, err = n.evict(w, d)
		} else {
			freed, err = n.evictAnywhere(w, m, d)
		}
	}
	if freed > 0 || err != nil {
		return freed, err
	} else if !w.Allowed() {
		return 0, tier.ErrWouldWait
	}
	for more := true; more && freed == 0 && !w.Over(); {
		freed, more = n.expireSome(w)
	}
	return freed, nil
}

// worthARound raises a demand to what is worth a round trip.
func (n *Node) worthARound(bytes uint64) uint64 {
	return max(bytes, min(n.store.Capacity()/1024, 64<<10))
}

func (n *Node) evictAnywhere(w tier.Wait, m *partition.Map, d demand) (uint64, error) {
	if !w.Allowed() {
		return 0, tier.ErrWouldWait
	}
	owners := []partition.NodeID{n.id}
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
		if w.Over() {
			break
		} else if id == n.id {
			if freed, err := n.evict(w, d); freed > 0 || err != nil {
				return freed, err
			}
		} else if n.ask(w.Context, id, wire.Request{Op: wire.OpEvict, Key: d.prefix, Handle: uint64(d.sharer), Size: d.bytes}, m.Lease/2) == nil {
			// The room under a quota shows only once both have reported.
			for i := 0; d.quota && i < 2; i++ {
				n.world.Sleep(w.Context, 5*reportPause)
				n.world.Renew()
			}
			return d.bytes, nil
		}
	}
	return 0, nil
}

// owners returns the primaries of the node's keys. The more bytes one has, the likelier it is to come first.
func (n *Node) owners() []partition.NodeID {
	bytes := n.store.BytesByPrimary()
	owners := slices.Sorted(maps.Keys(bytes))
	var total int64
	for i, id := range owners {
		if total += bytes[id] + 1; rand.Int64N(total) <= bytes[id] {
			owners[0], owners[i] = owners[i], owners[0]
		}
	}
	return owners
}

// Evict runs another node's [wire.OpEvict].
func (n *Node) Evict(w tier.Wait, r *wire.Request) error {
	if n.Map() == nil {
		return wire.ErrMoved
	}
	freed, err := n.evict(w, demand{bytes: r.Size, quota: r.Handle == 0, prefix: r.Key, sharer: partition.NodeID(r.Handle)})
	if freed == 0 && err == nil {
		return kvstore.ErrFull
	} else if r.Handle == 0 {
		n.world.Renew()
	}
	return err
}

// evict deletes the keys that are worth least, of those that the node is the primary of.
func (n *Node) evict(w tier.Wait, d demand) (freed uint64, err error) {
	m := n.Map()
	accept := func(key string) bool {
		number := m.Of(key)
		return n.servedEpoch(m, number) != 0 && (d.sharer == 0 || m.Partitions[number].Involves(d.sharer)) && !n.isHeld(key)
	}
	gain := func(payload int64) uint64 {
		if d.quota {
			return uint64(payload)
		}
		return uint64(payload) + recordOverhead
	}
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
					writes = append(writes, &Write{Key: v.Key, Terms: plan.ForWrite(kvstore.IfGeneration(v.Generation)), cause: byEviction})
					chosen += gain(v.Payload)
				}
			}
		}
		if len(writes) == 0 {
			break
		}
		before := freed
		for _, done := range n.remove(w, writes, failures > 0 && !w.Strict) {
			freed += gain(done.change.Old.Payload)
		}
		switch {
		case !w.Allowed() && freed == 0:
			return 0, tier.ErrWouldWait
		case !w.Allowed() || w.Over():
			return freed, nil
		case freed == before:
			failures++
			n.world.Sleep(w.Context, time.Millisecond<<(failures/2))
		}
	}
	return freed, nil
}

// remove runs those of the node's own deletes whose partitions are free, or if it may insist all, and returns the ones that succeeded.
func (n *Node) remove(w tier.Wait, writes []*Write, insist bool) (done []*Write) {
	if !w.Allowed() {
		return slices.DeleteFunc(writes, func(w *Write) bool { return !n.WriteAlone(w) || w.Err != nil })
	}
	// Apart by the nodes that they wait for, so that one that is slow holds up no other's partitions.
	companies := map[uint64][]*Write{}
	for _, write := range writes {
		company := n.Company(write.Key)
		companies[company] = append(companies[company], write)
	}
	for _, company := range companies {
		done = append(done, n.removeTogether(w, company, insist)...)
	}
	return done
}

func (n *Node) removeTogether(w tier.Wait, writes []*Write, insist bool) (done []*Write) {
	m, locked := n.Map(), map[int]bool{}
	for _, write := range writes {
		locked[m.Of(write.Key)] = true
	}
	for _, number := range slices.Sorted(maps.Keys(locked)) {
		if lock := n.shares[number].lock; insist {
			lock.Lock()
		} else if locked[number] = lock.TryLock(); !locked[number] {
			continue
		}
		defer n.shares[number].lock.Unlock()
	}
	writes = slices.DeleteFunc(writes, func(w *Write) bool { return !locked[m.Of(w.Key)] })
	n.round(w, writes)
	return slices.DeleteFunc(writes, func(w *Write) bool { return w.Err != nil })
}
