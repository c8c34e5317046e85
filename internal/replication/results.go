package replication

import (
	"cmp"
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

// A client that gets no answer to a write asks the key's primary, which may be another node by
// then, whether it was applied. So every replica records each write's result together with the
// write, as RAMCloud's RIFL does. A client makes one call at a time on a lane, so a result is
// needed only until its lane's next call, or until the client would have given up.

const (
	// maxLanes and maxResults bound the table.
	maxLanes, maxResults = 1 << 18, 1 << 20
	// resultTicks is for how many ticks an idle lane is kept. Ticks are at least a second apart, and
	// there are none while the node is stopped, so this outlasts a client's patience.
	resultTicks = 300
)

// results is the table. Its methods append what the disk must note, if they are given a list for that.
type results struct {
	mu    sync.Mutex
	lanes map[uint64]*lane
	// recent saves a lookup for each write of a batch.
	recent *lane
	count  int
	// ticks counts the ticks, of which the last was at tickedAt.
	ticks    uint64
	tickedAt time.Duration
	// Before the tick forgottenUntil, a result may be missing because the table was full.
	forgottenUntil uint64
}

// lane is what the node knows of one of a client's.
type lane struct {
	id uint64
	// results are those of call, in the order of their indexes.
	call    uint64
	results []result
	// fenceCall and fenceAttempt name the latest attempt that the node has seen as a primary.
	fenceCall    uint64
	fenceAttempt uint32
	usedAt       uint64
}

// result says that a write was applied. The data folder has its fields in this order.
type result struct {
	Index, Partition uint32
	Generation       kvstore.Generation
}

func (l *lane) find(index uint32) (place int, found bool) {
	if n := len(l.results); n == 0 || l.results[n-1].Index < index {
		return n, false
	}
	return slices.BinarySearchFunc(l.results, index, func(r result, index uint32) int { return cmp.Compare(r.Index, index) })
}

// lane returns nil if the table has no room for another. It needs mu.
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

// fence reports whether an attempt is its lane's latest, and if so refuses earlier ones from now on.
func (l *lane) fence(stamp *request.Attempt) bool {
	if stamp.Call < l.fenceCall || stamp.Call == l.fenceCall && stamp.Number < l.fenceAttempt {
		return false
	}
	l.fenceCall, l.fenceAttempt = stamp.Call, stamp.Number
	return true
}

// verdict is what the table says of an attempt.
type verdict uint8

const (
	notApplied verdict = iota
	applied
	// superseded means that the client has made a later attempt, and waits for no answer to this one.
	superseded
	// forgotten means that the table may have been too full for the write's result.
	forgotten
)

// examine looks a write up, and fences its earlier attempts.
func (t *results) examine(stamp *request.Attempt) (verdict, kvstore.Generation) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.lane(stamp.Lane)
	if l == nil {
		return forgotten, kvstore.Generation{}
	}
	if !l.fence(stamp) {
		return superseded, kvstore.Generation{}
	}
	if i, found := l.find(stamp.Index); found && l.call == stamp.Call {
		return applied, l.results[i].Generation
	}
	if t.ticks < t.forgottenUntil {
		return forgotten, kvstore.Generation{}
	}
	return notApplied, kvstore.Generation{}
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

// recordLatest records a write unless its attempt is superseded, and reports whether it did. It
// saves [Replicator.TryWriteLocally] a call of examine, and notes nothing.
func (t *results) recordLatest(stamp *request.Attempt, number int, generation kvstore.Generation) bool {
	t.mu.Lock()
	l := t.lane(stamp.Lane)
	latest := l == nil || l.fence(stamp)
	if latest {
		t.add(l, stamp.Call, result{stamp.Index, uint32(number), generation}, nil)
	}
	t.mu.Unlock()
	return latest
}

// record says that a write has been applied.
func (t *results) record(id request.WriteID, number int, generation kvstore.Generation, notes *[]store.Note) {
	if id.Lane == 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.add(t.lane(id.Lane), id.Call, result{id.Index, uint32(number), generation}, notes)
}

// add needs mu.
func (t *results) add(l *lane, call uint64, r result, notes *[]store.Note) {
	if l != nil && call < l.call {
		return
	}
	if l != nil && call > l.call {
		t.remove(l, nil, notes)
		l.call = call
	}
	if l == nil || t.count >= maxResults {
		t.forget(notes)
		return
	}
	if i, found := l.find(r.Index); found {
		l.results[i] = r
	} else {
		l.results = slices.Insert(l.results, i, r)
		t.count++
	}
	if notes != nil {
		*notes = append(*notes, l.note(r))
	}
}

// forget notes that a result is missing. It needs mu.
func (t *results) forget(notes *[]store.Note) {
	if notes != nil && t.ticks >= t.forgottenUntil {
		*notes = append(*notes, store.Note{Name: forgottenNote, Value: []byte{1}})
	}
	t.forgottenUntil = t.ticks + resultTicks
}

// remove drops the results of a lane that chosen accepts, or with nil all. It needs mu.
func (t *results) remove(l *lane, chosen func(result) bool, notes *[]store.Note) {
	kept := l.results[:0]
	for _, r := range l.results {
		if chosen != nil && !chosen(r) {
			kept = append(kept, r)
		} else if notes != nil {
			*notes = append(*notes, store.Note{Name: resultNoteName(l.id, r.Index)})
		}
	}
	t.count -= len(l.results) - len(kept)
	// The room of a large batch is kept only for as long as the lane's calls need it.
	if len(l.results) < cap(l.results)/4 && chosen == nil {
		kept = nil
	}
	l.results = kept
}

// undo says that a write has not been applied after all.
func (t *results) undo(id request.WriteID, notes *[]store.Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if l := t.lanes[id.Lane]; l != nil && l.call == id.Call {
		t.remove(l, func(r result) bool { return r.Index == id.Index }, notes)
	}
}

// inOrder returns the lanes. Their order is fixed, so that a simulation repeats. It needs mu.
func (t *results) inOrder() []*lane {
	return slices.SortedFunc(maps.Values(t.lanes), func(a, b *lane) int { return cmp.Compare(a.id, b.id) })
}

// clear drops the results of some partitions.
func (t *results) clear(partitions clustermap.Set, notes *[]store.Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range t.inOrder() {
		t.remove(l, func(r result) bool { return partitions.Has(int(r.Partition)) }, notes)
	}
}

// export returns the results of some partitions, for another node's merge.
func (t *results) export(partitions clustermap.Set) (exported []*peer.WriteResult) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ticks < t.forgottenUntil {
		exported = append(exported, &peer.WriteResult{Forgotten: true})
	}
	for _, l := range t.inOrder() {
		for _, r := range l.results {
			if partitions.Has(int(r.Partition)) {
				exported = append(exported, &peer.WriteResult{Write: &peer.WriteID{Lane: l.id, Call: l.call, Index: r.Index}, Partition: r.Partition, Generation: r.Generation[:]})
			}
		}
	}
	return exported
}

func (t *results) merge(exported []*peer.WriteResult, notes *[]store.Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range exported {
		if e.GetForgotten() {
			t.forget(notes)
			continue
		}
		id := writeIDOf(e.GetWrite())
		t.add(t.lane(id.Lane), id.Call, result{id.Index, e.GetPartition(), generationOf(e.GetGeneration())}, notes)
	}
}

// tick drops the lanes that have been idle for too long.
func (t *results) tick(now time.Duration, notes *[]store.Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now-t.tickedAt < time.Second {
		return
	}
	t.tickedAt = now
	t.ticks++
	if t.ticks == t.forgottenUntil && notes != nil {
		*notes = append(*notes, store.Note{Name: forgottenNote})
	}
	// A pass over all lanes holds up writes, so it is rare.
	if t.ticks%(resultTicks/10) != 0 {
		return
	}
	t.recent = nil
	for id, l := range t.lanes {
		if t.ticks-l.usedAt >= resultTicks {
			t.remove(l, nil, notes)
			delete(t.lanes, id)
		}
	}
}

func writeIDOf(id *peer.WriteID) request.WriteID {
	return request.WriteID{Lane: id.GetLane(), Call: id.GetCall(), Index: id.GetIndex()}
}

func generationOf(bytes []byte) (generation kvstore.Generation) {
	copy(generation[:], bytes)
	return generation
}
