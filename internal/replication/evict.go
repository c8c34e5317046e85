package replication

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Evictor removes keys that no client has deleted: a cache's keys when room is short, and any key whose TTL has ended.
// It is the store's [store.Reclaimer].
//
// Only a key's primary removes it, by a delete that is replicated like any other. A node that is short of room therefore
// asks the primaries of the keys that it stores, itself among them. Eviction for another node never waits for a
// partition's lock, since the write that needs the room may be holding it.
type Evictor struct {
	*nodeState
	primary          *Primary
	evicted, expired atomic.Uint64
	// unannounced has the node's own evictions of blocks, for Announce. unfollowed has those of all nodes, for Follow.
	unannounced, unfollowed horizons
}

// demand is room to be made.
type demand struct {
	bytes uint64
	// With quota, the room is under the quota of prefix, where only keys' payloads count. Otherwise it is a node's.
	quota  bool
	prefix string
	// storedOn, if not 0, is the node that needs the room. Only keys that it stores too are of use.
	storedOn clustermap.NodeID
}

// gain returns how much the eviction of a key with that payload counts toward the demand.
func (d demand) gain(payload int64) uint64 {
	if d.quota {
		return uint64(payload)
	}
	return uint64(payload) + recordOverhead
}

const (
	// maxEvictionTries bounds the rounds for one demand that free nothing, and the demands for one replicated mutation.
	maxEvictionTries = 8
	// maxRoundVictims is about the most keys that one round evicts.
	maxRoundVictims = 512
	// maxIdlePages bounds the pages of keys that one call of Expire looks at in vain.
	maxIdlePages = 64
	// recordOverhead is about what a key takes, in memory or on the disk, beside its payload.
	recordOverhead = 64
	// reportRoundTrip is about how long a report takes to reach the leader, and its grant to come back.
	reportRoundTrip = 2 * time.Millisecond
)

// Evicted returns how many keys the node has evicted as a primary.
func (e *Evictor) Evicted() uint64 { return e.evicted.Load() }

// Expired returns how many expired values the node has deleted or replaced as a primary.
func (e *Evictor) Expired() uint64 { return e.expired.Load() }

// MayReclaim reports whether any key may be evicted or have a TTL.
func (e *Evictor) MayReclaim() bool {
	m := e.Map()
	return m != nil && (m.Policies.Evict() || e.mayExpire.Load())
}

// Reclaim tries to free so many bytes of the node's room, and returns about how many it has freed.
func (e *Evictor) Reclaim(w store.Wait, bytes uint64) (uint64, error) {
	return e.reclaim(w, demand{bytes: bytes})
}

// reclaimUnder is Reclaim for the limit that a change has run into. If it frees nothing because of a bucket, it returns the error
// to refuse the change with. The caller must hold no partition's lock.
func (e *Evictor) reclaimUnder(w store.Wait, limit *store.LimitError) (freed uint64, refusal error) {
	if limit.ValueTooLarge {
		return 0, nil
	}
	freed, err := e.reclaim(w, demand{bytes: uint64(limit.Bytes), quota: limit.Quota, prefix: limit.Prefix})
	return freed, bucketRefusal(err)
}

// makeRoomFor follows a round. It makes room for the writes that found none, and returns those that may find it now.
// failedRounds counts the rounds in a row in which no write succeeded. The caller must hold no partition's lock.
func (e *Evictor) makeRoomFor(wait store.Wait, writes []*Write, failedRounds int) (again []*Write) {
	var needsReport bool
	seen := map[string]bool{}
	for _, w := range writes {
		var retry bool
		limit, overLimit := errors.AsType[*store.LimitError](w.Err)
		switch {
		case w.Err == nil:
		case errors.Is(w.Err, store.ErrQuotaUnknown):
			// The next grant says how much of the quota the other nodes use. If it comes too late, the write is refused.
			retry, needsReport = !wait.Expired(), true
			w.Err = fmt.Errorf("%w: %w", kvstore.ErrFull, w.Err)
		case wait.Expired():
		case overLimit:
			// A write's excess over a limit includes that of the writes before it, so a later one adds only its own size.
			name := fmt.Sprint(limit.Quota, limit.Prefix)
			if seen[name] {
				limit.Bytes = min(limit.Bytes, int64(len(w.Key)+len(w.Info.Meta))+w.Info.Size)
			}
			seen[name] = true
			freed, refusal := e.reclaimUnder(wait, limit)
			retry, w.Err = freed > 0, cmp.Or(refusal, w.Err)
		case errors.Is(w.Err, request.ErrDiskBehind), errors.Is(w.Err, request.ErrBusy):
			// These count as ErrFull too, but say that a disk or other transfers are in the way. Nothing is evicted for them.
		case w.refusedBy != 0 && errors.Is(w.Err, kvstore.ErrFull) && failedRounds < 4:
			// The backup could not have this node evict, since the round held the locks.
			freed, err := e.evictOwn(wait, demand{bytes: e.roundUp(uint64(w.Info.Size)), storedOn: w.refusedBy})
			retry, w.Err = freed > 0, cmp.Or(bucketRefusal(err), w.Err)
		}
		if retry {
			again = append(again, w)
		}
	}
	if needsReport {
		e.env.RenewLeaseSoon()
		e.env.Sleep(wait.Context, reportRoundTrip)
	}
	return again
}

// reclaim evicts keys, and if that frees nothing, deletes expired ones.
func (e *Evictor) reclaim(w store.Wait, d demand) (freed uint64, err error) {
	m := e.Map()
	// Nothing is evicted if all that could be would not make enough room. Under a quota, other nodes' keys count too.
	if m.Policies.Evict() && (d.quota && len(m.Members) > 1 || e.counts.Evictable(d.prefix) >= int64(d.bytes)) {
		if len(m.Members) == 1 {
			freed, err = e.evictOwn(w, d)
		} else {
			freed, err = e.evictAnywhere(w, m, d)
		}
	}
	if freed > 0 || err != nil && bucketRefusal(err) == nil {
		return freed, err
	} else if !w.Allowed() {
		return 0, store.ErrWouldWait
	}
	for more := true; more && freed == 0 && !w.Expired(); {
		freed, more = e.expirePage(w)
	}
	if freed > 0 {
		return freed, nil
	}
	return 0, err
}

// roundUp raises a demand for so many bytes to what is worth a round trip.
func (e *Evictor) roundUp(bytes uint64) uint64 {
	return max(bytes, min(e.store.Capacity()/1024, 64<<10))
}

// evictAnywhere asks one primary after another to evict, until one does.
func (e *Evictor) evictAnywhere(w store.Wait, m *clustermap.Map, d demand) (uint64, error) {
	if !w.Allowed() {
		return 0, store.ErrWouldWait
	}
	// Under a quota, any key with the prefix helps, so this node goes first and the others follow in random order. For
	// this node's own room, only the primaries of its keys can help.
	primaries := []clustermap.NodeID{e.id}
	if d.quota {
		for _, i := range rand.Perm(len(m.Members)) {
			if id := m.Members[i].ID; id != e.id {
				primaries = append(primaries, id)
			}
		}
	} else {
		primaries, d.bytes, d.storedOn = e.primariesOfStoredKeys(), e.roundUp(d.bytes), e.id
	}
	var refusal error
	for _, id := range primaries {
		if w.Expired() {
			break
		}
		if id == e.id {
			freed, err := e.evictOwn(w, d)
			if freed > 0 || err != nil && bucketRefusal(err) == nil {
				return freed, err
			}
			refusal = worthWaiting(refusal, err)
			continue
		}
		req := &request.Evict{Prefix: d.prefix, SharedWith: uint64(d.storedOn), Bytes: d.bytes}
		err := e.call(w.Context, id, req, m.Lease/2)
		refusal = worthWaiting(refusal, bucketRefusal(err))
		if err == nil {
			// The room under a quota shows here only once both nodes have reported.
			for i := 0; d.quota && i < 2; i++ {
				e.env.Sleep(w.Context, 5*reportRoundTrip)
				e.env.RenewLeaseSoon()
			}
			// The reply does not say how much was freed. If it was too little, the caller finds no room and asks again.
			return d.bytes, nil
		}
	}
	return 0, refusal
}

// primariesOfStoredKeys returns the primaries of the node's keys. The more bytes of caches one has here, the
// likelier it is to come first.
func (e *Evictor) primariesOfStoredKeys() []clustermap.NodeID {
	bytes := e.counts.CacheBytesByPrimary()
	primaries := slices.Sorted(maps.Keys(bytes))
	// This is weighted reservoir sampling, with the first place as the reservoir.
	var total int64
	for i, id := range primaries {
		total += bytes[id] + 1
		if rand.Int64N(total) <= bytes[id] {
			primaries[0], primaries[i] = primaries[i], primaries[0]
		}
	}
	return primaries
}

// HandleEvict evicts for another node. It returns [kvstore.ErrFull] if it could free nothing.
func (e *Evictor) HandleEvict(w store.Wait, r *request.Evict) error {
	if e.Map() == nil {
		return request.ErrMoved
	}
	d := demand{bytes: r.Bytes, quota: r.SharedWith == 0, prefix: r.Prefix, storedOn: clustermap.NodeID(r.SharedWith)}
	freed, err := e.evictOwn(w, d)
	if freed == 0 && err == nil {
		return kvstore.ErrFull
	} else if d.quota {
		e.env.RenewLeaseSoon() // the other node learns of the room only through the leader
	}
	return err
}

// mayEvict reports whether this node may evict a key's value, and whether that would help with a demand.
func (e *Evictor) mayEvict(m *clustermap.Map, d demand, key string, g kvstore.Generation) bool {
	number := m.PartitionOf(key)
	forOther := d.storedOn != 0 && d.storedOn != e.id
	if forOther && (request.IsUnreplicated(g) || !m.Partitions[number].Involves(d.storedOn)) {
		return false
	}
	if e.servedEpoch(m, number) == 0 || !strings.HasPrefix(key, d.prefix) || e.primary.holds.has(key) {
		return false
	}
	policy := m.Policies.Of(key)
	return policy.Cache || policy.Backing != "" && e.primary.backing.mayEvict(number, key, g)
}

// pickVictims returns about enough victims for so many bytes of a demand. It passes over the blocks in picked, and adds those
// that it returns. Otherwise every try would pick the same blocks, whose partitions the write that needs the room may have locked.
//
// It stops at a victim that goes with its owner, and leaves that to a drop.
func (e *Evictor) pickVictims(w store.Wait, d demand, bytes uint64, picked map[string]block.Priority) (victims []store.Victim, _ error) {
	m := e.Map()
	accept := func(key string, g kvstore.Generation) bool { return e.mayEvict(m, d, key, g) }
	acceptBlock := func(key string, g kvstore.Generation) bool {
		_, isPicked := picked[key]
		return !isPicked && accept(key, g)
	}
	for chosen := uint64(0); len(victims) < maxRoundVictims; {
		sample, err := e.store.Victims(w, d.prefix, accept)
		if len(sample) == 0 {
			return victims, err
		}
		for _, v := range sample {
			if lowest, found := e.lowestBlockFor(v, acceptBlock); found {
				v, picked[lowest.Key] = lowest, lowest.Priority
			}
			// A compound value is likely to be larger than the demand, so nothing else is evicted until its drop has been tried.
			if e.primary.backing.goesWithOwner(v.Key) {
				e.primary.backing.proposeDrop(v.Key)
				return victims, nil
			}
			// Samples are random. A victim that comes up twice shows that there are few others.
			if slices.ContainsFunc(victims, func(other store.Victim) bool { return other.Key == v.Key }) {
				return victims, nil
			}
			victims = append(victims, v)
			chosen += d.gain(v.Payload)
			if chosen >= bytes {
				return victims, nil
			}
		}
	}
	return victims, nil
}

// evictOwn deletes the keys that are worth least, of those that the node is the primary of. It picks enough victims to meet
// the demand, deletes them, and repeats that for whatever is still missing. A delete names the victim's generation, so a
// key that has been written since it was picked stays.
func (e *Evictor) evictOwn(w store.Wait, d demand) (freed uint64, err error) {
	blocks := map[string]block.Priority{}
	// The pauses of all tries come to about 45 ms, in which the rounds that hold the victims' locks can end.
	backoff := e.env.NewBackoff(time.Millisecond, 8*time.Millisecond)
	for failures := 0; freed < d.bytes && failures < maxEvictionTries; {
		victims, err := e.pickVictims(w, d, d.bytes-freed, blocks)
		if err != nil && freed == 0 {
			return 0, err
		} else if len(victims) == 0 {
			break
		}
		deletes := make([]*Write, len(victims))
		for i, v := range victims {
			deletes[i] = newDelete(v.Key, byEviction, kvstore.IfGeneration(v.Generation))
		}
		// The first round skips locked partitions. If it frees nothing, later ones wait for the locks, unless the wait is
		// strict, as that of another node's request is.
		before := freed
		for _, done := range e.runDeletes(w, deletes, failures > 0 && !w.Strict) {
			freed += d.gain(done.Old.Payload)
			if priority, isBlock := blocks[done.Key]; isBlock {
				e.noteEvictedBlock(done.Key, priority, d.quota)
			}
		}
		switch {
		case !w.Allowed() && freed == 0:
			return 0, store.ErrWouldWait
		case !w.Allowed() || w.Expired():
			return freed, nil
		case freed == before:
			failures++
			e.env.Sleep(w.Context, backoff.NextBackOff())
		}
	}
	if freed > 0 {
		return freed, nil
	}
	return 0, e.primary.backing.refusal(d.prefix)
}

// Expire deletes expired keys, and drops the results of writes that no client can still ask about. It reports whether
// it has left any keys to look at. It should be called about once a second.
func (e *Evictor) Expire(ctx context.Context) (more bool) {
	e.results.tick(e.env.Now(), e.writeNotes)
	more = e.Map() != nil
	for idle := 0; more && idle < maxIdlePages && ctx.Err() == nil; {
		var freed uint64
		freed, more = e.expirePage(store.NewWait(ctx))
		if freed == 0 {
			idle++
		}
	}
	return more
}

// expirePage deletes those of the store's next page of expired keys that the node is the primary of.
func (e *Evictor) expirePage(w store.Wait) (freed uint64, more bool) {
	keys, more := e.store.Expired(w, e.env.Clock())
	slices.Sort(keys)
	var deletes []*Write
	for _, key := range slices.Compact(keys) {
		if e.locate(key).epoch != 0 && !e.primary.backing.hasTombstone(key) {
			deletes = append(deletes, newDelete(key, byExpiry))
		}
	}
	for _, done := range e.runDeletes(w, deletes, false) {
		freed += uint64(done.Old.Payload) + recordOverhead
	}
	return freed, more
}

// runDeletes returns the deletes that succeeded. It skips those whose partitions are locked, unless waitForLocks is set.
func (e *Evictor) runDeletes(w store.Wait, deletes []*Write, waitForLocks bool) (done []*Write) {
	if !w.Allowed() {
		// A caller that may not wait can do only the deletes that need no round.
		return slices.DeleteFunc(deletes, func(w *Write) bool { return !e.primary.TryWriteLocally(w) || w.Err != nil })
	}
	// Each replica set has a round of its own, so that a slow node keeps only its own partitions locked.
	rounds := map[uint64][]*Write{}
	for _, write := range deletes {
		id, _ := e.primary.ReplicaSetID(write.Key)
		rounds[id] = append(rounds[id], write)
	}
	partitionOf := func(w *Write) int { return e.Map().PartitionOf(w.Key) }
	for _, round := range rounds {
		locked := lockPartitions(e.nodeState, round, partitionOf, waitForLocks)
		round = slices.DeleteFunc(round, func(w *Write) bool { return !slices.Contains(locked, partitionOf(w)) })
		e.primary.runRound(w, round)
		e.unlockPartitions(locked)
		done = append(done, round...)
	}
	return slices.DeleteFunc(done, func(w *Write) bool { return w.Err != nil })
}
