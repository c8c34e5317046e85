package replication

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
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
// change it return or append the notes of the change, which the caller must pass on to the disk.
type results struct {
	// noted is whether the disk keeps up with the table. If not, the methods make no notes.
	noted bool

	// mu guards the fields below, and all lanes.
	mu    sync.Mutex
	lanes map[uint64]*lane
	// recent is the lane that was last used, which saves a lookup for each write of a batch.
	recent *lane
	// count is the number of results in all lanes.
	count int
	// ticks counts the ticks, of which the last was at tickedAt.
	ticks    uint64
	tickedAt time.Duration
	// Before the tick forgottenUntil, a result may be missing because the table was full.
	forgottenUntil uint64
}

// lane is what the node knows of one lane of one client.
type lane struct {
	id uint64
	// results are those of call, in the order of their indexes.
	call    uint64
	results []result
	// fenceCall and fenceAttempt name the latest attempt that the node has seen as a primary.
	fenceCall    uint64
	fenceAttempt uint32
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

// lane finds or adds a lane, and counts it as used. It returns nil if the table is full. The caller must hold mu.
func (t *results) lane(id uint64) *lane {
	l := t.recent
	if l == nil || l.id != id {
		l = t.lanes[id]
	}
	if l == nil {
		if len(t.lanes) >= maxLanes {
			return nil
		}
		l = &lane{id: id}
		t.lanes[id] = l
	}
	t.recent, l.usedAt = l, t.ticks
	return l
}

// examine fences the earlier attempts at a write, and returns its generation if one of them was applied. Otherwise it returns:
//
//   - [kvstore.ErrNotFound] if none was applied.
//   - errSuperseded if the client has made a later attempt, and waits for no answer to this one.
//   - errForgotten if the table may have been too full for the result.
func (t *results) examine(attempt *request.Attempt) (kvstore.Generation, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.lane(attempt.Lane)
	if l == nil {
		return kvstore.Generation{}, errForgotten
	}
	if err := l.fence(attempt); err != nil {
		return kvstore.Generation{}, err
	}
	if i, found := l.find(attempt.Index); found && l.call == attempt.Call {
		return l.results[i].Generation, nil
	}
	if t.ticks < t.forgottenUntil {
		return kvstore.Generation{}, errForgotten
	}
	return kvstore.Generation{}, kvstore.ErrNotFound
}

// has reports whether a write is known to be applied.
func (t *results) has(id request.WriteID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.lanes[id.Lane]
	if l == nil || l.call != id.Call {
		return false
	}
	_, found := l.find(id.Index)
	return found
}

// recordIfLatest records a write's result, or returns errSuperseded. It fences and records under one acquisition of mu,
// for [Primary.TryWriteLocally], which runs only on nodes that need no notes.
func (t *results) recordIfLatest(attempt *request.Attempt, number int, generation kvstore.Generation) (err error) {
	t.mu.Lock()
	l := t.lane(attempt.Lane)
	if l != nil {
		err = l.fence(attempt)
	}
	if err == nil {
		t.add(l, attempt.Call, result{attempt.Index, uint32(number), generation}, nil)
	}
	t.mu.Unlock()
	return err
}

// record records that a write has been applied, unless its id is zero.
func (t *results) record(id request.WriteID, number int, generation kvstore.Generation, notes []store.Note) []store.Note {
	if id.Lane == 0 {
		return notes
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.add(t.lane(id.Lane), id.Call, result{id.Index, uint32(number), generation}, notes)
}

// add adds a result to a lane, which is nil if the table has no room for it. The first result of a later call replaces
// all that the lane has. The caller must hold mu.
func (t *results) add(l *lane, call uint64, r result, notes []store.Note) []store.Note {
	if l != nil && call < l.call {
		return notes
	}
	if l != nil && call > l.call {
		notes = t.remove(l, nil, notes)
		l.call = call
	}
	if l == nil || t.count >= maxResults {
		return t.forget(notes)
	}
	if i, found := l.find(r.Index); found {
		l.results[i] = r
	} else {
		l.results = slices.Insert(l.results, i, r)
		t.count++
	}
	if t.noted {
		notes = append(notes, l.note(r))
	}
	return notes
}

// forget records that some result is missing. The caller must hold mu.
func (t *results) forget(notes []store.Note) []store.Note {
	if t.noted && t.ticks >= t.forgottenUntil {
		notes = append(notes, store.Note{Name: forgottenNote, Value: []byte{1}})
	}
	t.forgottenUntil = t.ticks + resultTicks
	return notes
}

// remove drops the chosen results of a lane, or all if chosen is nil. The caller must hold mu.
func (t *results) remove(l *lane, chosen func(result) bool, notes []store.Note) []store.Note {
	kept := l.results[:0]
	for _, r := range l.results {
		if chosen != nil && !chosen(r) {
			kept = append(kept, r)
		} else if t.noted {
			notes = append(notes, store.Note{Name: resultNoteName(l.id, r.Index)})
		}
	}
	t.count -= len(l.results) - len(kept)
	// The memory of a large batch is kept only for as long as the lane's calls need it.
	if len(l.results) < cap(l.results)/4 && chosen == nil {
		kept = nil
	}
	l.results = kept
	return notes
}

// undo records that a write has not been applied after all.
func (t *results) undo(id request.WriteID, notes []store.Note) []store.Note {
	t.mu.Lock()
	defer t.mu.Unlock()
	if l := t.lanes[id.Lane]; l != nil && l.call == id.Call {
		return t.remove(l, func(r result) bool { return r.Index == id.Index }, notes)
	}
	return notes
}

// sortedLanes returns the lanes in a fixed order, so that a simulation repeats. The caller must hold mu.
func (t *results) sortedLanes() []*lane {
	return slices.SortedFunc(maps.Values(t.lanes), func(a, b *lane) int { return cmp.Compare(a.id, b.id) })
}

// clear drops the results of some partitions.
func (t *results) clear(partitions map[uint32]bool) (notes []store.Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range t.sortedLanes() {
		notes = t.remove(l, func(r result) bool { return partitions[r.Partition] }, notes)
	}
	return notes
}

// export returns the results of some partitions, for a learner's merge.
func (t *results) export(partitions clustermap.Set) (exported []*peer.WriteResult) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ticks < t.forgottenUntil {
		exported = append(exported, &peer.WriteResult{Forgotten: true})
	}
	for _, l := range t.sortedLanes() {
		for _, r := range l.results {
			if partitions.Has(int(r.Partition)) {
				id := &peer.WriteID{Lane: l.id, Call: l.call, Index: r.Index}
				exported = append(exported, &peer.WriteResult{Write: id, Partition: r.Partition, Generation: r.Generation[:]})
			}
		}
	}
	return exported
}

// merge adds the results that a primary has exported.
func (t *results) merge(exported []*peer.WriteResult) (notes []store.Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range exported {
		if id := e.GetWrite(); e.GetForgotten() {
			notes = t.forget(notes)
		} else {
			r := result{id.GetIndex(), e.GetPartition(), generationOf(e.GetGeneration())}
			notes = t.add(t.lane(id.GetLane()), id.GetCall(), r, notes)
		}
	}
	return notes
}

// tick counts a tick if a second has passed since the last, and drops the lanes that have been idle for too long.
func (t *results) tick(now time.Duration) (notes []store.Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now-t.tickedAt < time.Second {
		return nil
	}
	t.tickedAt = now
	t.ticks++
	if t.ticks == t.forgottenUntil && t.noted {
		notes = append(notes, store.Note{Name: forgottenNote})
	}
	// A pass over all lanes blocks writes, so it is rare.
	if t.ticks%(resultTicks/10) != 0 {
		return notes
	}
	t.recent = nil
	for id, l := range t.lanes {
		if t.ticks-l.usedAt >= resultTicks {
			notes = t.remove(l, nil, notes)
			delete(t.lanes, id)
		}
	}
	return notes
}

func generationOf(bytes []byte) (generation kvstore.Generation) {
	copy(generation[:], bytes)
	return generation
}
