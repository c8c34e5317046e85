package replication

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// Exactly-once writes
//
// A client that gets no answer to a write cannot simply send it again: the first attempt may have been applied, or may
// still be on its way. So every replica records each write's result together with the write, as RAMCloud's RIFL does, and
// the client asks the key's primary, which may be another node by then (see [Primary.Resolve]).
//
// A write is named by a lane, a call and an index within the call. A client makes one call at a time on a lane, so the
// table keeps only the results of each lane's latest call, and only until the client would have given up.
//
// The answer "not applied" is also a promise that no earlier attempt ever will be. Two rules keep it:
//
//   - The primary that gave the answer remembers the number of the lane's latest attempt, and refuses lower ones.
//   - A later primary does not know that number. It refuses any attempt that was routed by a map older than its own epoch.
//
// Results travel with the keys: in each round of writes, in repairs, which also take back the results of writes that are
// undone, and at the end of a backfill. If the table is full, it remembers for a while that it has dropped a result, and
// says "outcome unknown" where it would have said "not applied".
//
// A result keeps its age through backfills and restarts. Otherwise a cluster that has one of those every few minutes would
// never forget any lane.

const (
	// maxLanes and maxResults bound the table.
	maxLanes, maxResults = 1 << 18, 1 << 20
	// resultTicks is for how many ticks an idle lane is kept. Ticks are at least a second apart, and there are none
	// while the node is stopped, so this is longer than a client goes on asking.
	resultTicks = 300
)

var (
	errSuperseded = fmt.Errorf("%w: the client has made a later attempt at the write", kvstore.ErrUnavailable)
	errForgotten  = fmt.Errorf("%w: the node has had too many writers to remember each one's results", kvstore.ErrOutcomeUnknown)
)

// results is the table of results, for all partitions and roles. It is ready once load has been called. The methods that
// change it along with a write append the notes of the change, which the caller must commit with that write. The others pass
// their notes to a function save while they hold the lane's lock. A later write on the lane has notes of the same names, which
// they could otherwise replace.
type results struct {
	// noted is whether the disk keeps up with the table. If not, the methods make no notes.
	noted bool

	// shards has the lanes, by their IDs. Writers on different lanes then seldom share a lock.
	shards [laneShards]laneShard
	// laneCount and count are the numbers of lanes and of results in all shards. Writers in different shards may each take the
	// last free place, so the limits can be passed by a few.
	laneCount, count atomic.Int64
	// ticks counts the ticks. It starts at resultTicks or later, so that any age can be subtracted. Before the tick
	// forgottenUntil, a result may be missing because the table was full.
	ticks, forgottenUntil atomic.Uint64

	// tickMu guards tickedAt, which is the time of the last tick. It is taken before a shard's lock.
	tickMu   sync.Mutex
	tickedAt time.Duration
}

const laneShards = 256

// laneShard has some of the lanes. It fills a line of the CPU's cache.
type laneShard struct {
	// mu guards the fields below, and the shard's lanes. Nobody holds the locks of two shards.
	mu    sync.Mutex
	lanes map[uint64]*lane
	// recent is the lane that was last used, which saves a lookup for each write of a batch.
	recent *lane
	_      [40]byte
}

// lock locks the shard of a lane, and returns it. A lane's ID is random, but always odd.
func (t *results) lock(id uint64) *laneShard {
	s := &t.shards[id/2%laneShards]
	s.mu.Lock()
	return s
}

// eachLane visits all lanes, under their shards' locks. The order is fixed, so that a simulation repeats.
func (t *results) eachLane(visit func(*laneShard, *lane)) {
	for i := range t.shards {
		s := &t.shards[i]
		s.mu.Lock()
		for _, id := range slices.Sorted(maps.Keys(s.lanes)) {
			visit(s, s.lanes[id])
		}
		s.mu.Unlock()
	}
}

// mayLackResults reports whether the table has lately been too full for a result.
func (t *results) mayLackResults() bool { return t.ticks.Load() < t.forgottenUntil.Load() }

// lane is what the node knows of one lane of one client.
type lane struct {
	id uint64
	// results are those of call, in the order of their indexes.
	call    uint64
	results []result
	// fenceCall and fenceAttempt name the latest attempt that the node has seen as a primary.
	fenceCall    uint64
	fenceAttempt uint32
	// notedIndexes is one more than the highest index of which the disk may have a note, of any call.
	notedIndexes uint32
	// usedAt is the tick of the lane's last use.
	usedAt uint64
}

// result says that a write was applied. The data folder has its fields in this order.
type result struct {
	Index, Partition uint32
	Generation       kvstore.Generation
}

// find returns where the result with that index is, or belongs. Results mostly arrive in order, so it tries the end first.
func (l *lane) find(index uint32) (place int, found bool) {
	if n := len(l.results); n == 0 || l.results[n-1].Index < index {
		return n, false
	}
	return slices.BinarySearchFunc(l.results, index, func(r result, index uint32) int { return cmp.Compare(r.Index, index) })
}

// fence returns errSuperseded unless an attempt is the lane's latest. If it is, earlier ones are refused from now on.
func (l *lane) fence(attempt *request.Attempt) error {
	if attempt.Call < l.fenceCall || attempt.Call == l.fenceCall && attempt.Number < l.fenceAttempt {
		return errSuperseded
	}
	l.fenceCall, l.fenceAttempt = attempt.Call, attempt.Number
	return nil
}

// lane finds or adds a lane, and counts it as used. It returns nil if the table is full. The caller must hold s.mu.
func (t *results) lane(s *laneShard, id uint64) *lane {
	l := s.recent
	if l == nil || l.id != id {
		l = s.lanes[id]
	}
	if l == nil {
		if t.laneCount.Load() >= maxLanes {
			return nil
		}
		l = &lane{id: id}
		s.lanes[id] = l
		t.laneCount.Add(1)
	}
	s.recent, l.usedAt = l, t.ticks.Load()
	return l
}

// examine fences the earlier attempts at a write, and returns its generation if one of them was applied. Otherwise it returns:
//
//   - [kvstore.ErrNotFound] if none was applied.
//   - errSuperseded if the client has made a later attempt, and waits for no answer to this one.
//   - errForgotten if the table may have been too full for the result.
func (t *results) examine(attempt *request.Attempt) (kvstore.Generation, error) {
	s := t.lock(attempt.Lane)
	defer s.mu.Unlock()
	l := t.lane(s, attempt.Lane)
	if l == nil {
		return kvstore.Generation{}, errForgotten
	}
	if err := l.fence(attempt); err != nil {
		return kvstore.Generation{}, err
	}
	if i, found := l.find(attempt.Index); found && l.call == attempt.Call {
		return l.results[i].Generation, nil
	}
	if t.mayLackResults() {
		return kvstore.Generation{}, errForgotten
	}
	return kvstore.Generation{}, kvstore.ErrNotFound
}

// has reports whether a write is known to be applied.
func (t *results) has(id request.WriteID) bool {
	s := t.lock(id.Lane)
	defer s.mu.Unlock()
	l := s.lanes[id.Lane]
	if l == nil || l.call != id.Call {
		return false
	}
	_, found := l.find(id.Index)
	return found
}

// recordIfLatest records a write's result, or returns errSuperseded. It fences and records under one acquisition of a lock,
// for [Primary.TryWriteLocally] and [Primary.PutShort], which run only on nodes that need no notes.
func (t *results) recordIfLatest(attempt *request.Attempt, number int, generation kvstore.Generation) (err error) {
	s := t.lock(attempt.Lane)
	l := t.lane(s, attempt.Lane)
	if l != nil {
		err = l.fence(attempt)
	}
	if err == nil {
		t.add(l, attempt.Call, result{attempt.Index, uint32(number), generation}, nil)
	}
	s.mu.Unlock()
	return err
}

// record records that a write has been applied, unless its id is zero.
func (t *results) record(id request.WriteID, number int, generation kvstore.Generation, notes []store.Note) []store.Note {
	if id.Lane == 0 {
		return notes
	}
	s := t.lock(id.Lane)
	defer s.mu.Unlock()
	return t.add(t.lane(s, id.Lane), id.Call, result{id.Index, uint32(number), generation}, notes)
}

// addEarlier is add for a result from another node or from the disk, whose lane was last used at the tick usedAt. It takes the lock.
func (t *results) addEarlier(id, call, usedAt uint64, r result, save func([]store.Note)) {
	s := t.lock(id)
	defer s.mu.Unlock()
	if known := s.lanes[id]; known != nil {
		usedAt = max(usedAt, known.usedAt)
	}
	l := t.lane(s, id)
	if l != nil {
		l.usedAt = usedAt
	}
	save(t.add(l, call, r, nil))
}

// ageOf returns how many whole seconds have surely passed since a tick was counted, up to resultTicks. The next tick may have
// come at once.
func (t *results) ageOf(tick uint64) uint32 {
	ticks := t.ticks.Load()
	if ticks <= tick {
		return 0
	}
	return uint32(min(ticks-tick-1, resultTicks))
}

// add adds a result to a lane, which is nil if the table has no room for it. The first result of a later call replaces
// all that the lane has. The caller must hold the lane's lock.
func (t *results) add(l *lane, call uint64, r result, notes []store.Note) []store.Note {
	if l != nil && call < l.call {
		return notes
	}
	if l != nil && call > l.call {
		t.dropCall(l)
		l.call = call
	}
	if l == nil || t.count.Load() >= maxResults {
		return t.forget(t.ticks.Load(), notes)
	}
	if i, found := l.find(r.Index); found {
		l.results[i] = r
	} else {
		l.results = slices.Insert(l.results, i, r)
		t.count.Add(1)
	}
	l.notedIndexes = max(l.notedIndexes, r.Index+1)
	if t.noted {
		notes = append(notes, l.note(r))
	}
	return notes
}

// forget records that some result was dropped at a tick. Every caller gets the note, since another's might reach the disk after its write.
func (t *results) forget(tick uint64, notes []store.Note) []store.Note {
	for {
		old := t.forgottenUntil.Load()
		if t.forgottenUntil.CompareAndSwap(old, max(old, tick+resultTicks)) {
			break
		}
	}
	if t.noted && t.mayLackResults() {
		notes = append(notes, forgottenMark())
	}
	return notes
}

// dropCall drops all results of a lane, and leaves their notes. The writes of the next call may reach the disk in any order, so
// a delete that went with one could remove the note of another. Notes of an earlier call do no harm, since load ignores them.
// The caller must hold the lane's lock.
func (t *results) dropCall(l *lane) {
	t.count.Add(-int64(len(l.results)))
	// The memory of a large batch is kept only for as long as the lane's calls need it.
	if len(l.results) < cap(l.results)/4 {
		l.results = nil
	}
	l.results = l.results[:0]
}

// remove drops the chosen results of a lane. The caller must hold the lane's lock.
func (t *results) remove(l *lane, chosen func(result) bool, notes []store.Note) []store.Note {
	kept := l.results[:0]
	for _, r := range l.results {
		if !chosen(r) {
			kept = append(kept, r)
		} else if t.noted {
			notes = append(notes, store.Note{Name: resultNoteName(l.id, r.Index)})
		}
	}
	t.count.Add(int64(len(kept) - len(l.results)))
	l.results = kept
	return notes
}

// undo records that a write has not been applied after all.
func (t *results) undo(id request.WriteID, notes []store.Note) []store.Note {
	s := t.lock(id.Lane)
	defer s.mu.Unlock()
	if l := s.lanes[id.Lane]; l != nil && l.call == id.Call {
		return t.remove(l, func(r result) bool { return r.Index == id.Index }, notes)
	}
	return notes
}

// clear drops the results of some partitions.
func (t *results) clear(partitions map[uint32]bool, save func([]store.Note)) {
	t.eachLane(func(_ *laneShard, l *lane) {
		save(t.remove(l, func(r result) bool { return partitions[r.Partition] }, nil))
	})
}

// export returns the results of some partitions, for a learner's merge. The learner gets those that are recorded
// meanwhile with their writes.
func (t *results) export(partitions clustermap.Set) (exported []*peer.WriteResult) {
	t.eachLane(func(_ *laneShard, l *lane) {
		for _, r := range l.results {
			if partitions.Has(int(r.Partition)) {
				id := &peer.WriteID{Lane: l.id, Call: l.call, Index: r.Index}
				exported = append(exported, &peer.WriteResult{Write: id, Partition: r.Partition, Generation: r.Generation[:], AgeSeconds: t.ageOf(l.usedAt)})
			}
		}
	})
	if t.mayLackResults() {
		exported = append(exported, &peer.WriteResult{Forgotten: true, AgeSeconds: t.ageOf(t.forgottenUntil.Load() - resultTicks)})
	}
	return exported
}

// merge adds the results that a primary has exported.
func (t *results) merge(exported []*peer.WriteResult, save func([]store.Note)) {
	for _, e := range exported {
		tick := t.ticks.Load() - uint64(min(e.GetAgeSeconds(), resultTicks))
		if id := e.GetWrite(); e.GetForgotten() {
			save(t.forget(tick, nil))
		} else {
			t.addEarlier(id.GetLane(), id.GetCall(), tick, result{id.GetIndex(), e.GetPartition(), generationOf(e.GetGeneration())}, save)
		}
	}
}

// tick counts a tick if a second has passed since the last, and drops the lanes that have been idle for too long.
func (t *results) tick(now time.Duration, save func([]store.Note)) {
	t.tickMu.Lock()
	defer t.tickMu.Unlock()
	if now-t.tickedAt < time.Second {
		return
	}
	t.tickedAt = now
	ticks := t.ticks.Add(1)
	if ticks == t.forgottenUntil.Load() && t.noted {
		save([]store.Note{{Name: forgottenNote}})
		// A writer may have dropped a result just now, and its note may have come before that delete.
		if t.mayLackResults() {
			save([]store.Note{forgottenMark()})
		}
	}
	if ticks%(resultTicks/10) != 0 {
		return
	}
	t.eachLane(func(s *laneShard, l *lane) {
		if ticks-l.usedAt >= resultTicks {
			t.dropCall(l)
			for index := uint32(0); t.noted && index < l.notedIndexes; index++ {
				save([]store.Note{{Name: resultNoteName(l.id, index)}})
			}
			delete(s.lanes, l.id)
			s.recent = nil
			t.laneCount.Add(-1)
		}
	})
}

func generationOf(bytes []byte) (generation kvstore.Generation) {
	copy(generation[:], bytes)
	return generation
}
