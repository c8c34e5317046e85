package replication

import (
	"errors"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// notedResults is a table, and the notes that a disk would have of it.
type notedResults struct {
	results
	disk map[string][]byte
}

func newNotedResults() *notedResults {
	n := &notedResults{disk: map[string][]byte{}}
	n.load(nil, true)
	return n
}

func (n *notedResults) save(notes []store.Note) {
	for _, note := range notes {
		n.disk[note.Name] = note.Value
	}
	maps.DeleteFunc(n.disk, func(_ string, note []byte) bool { return note == nil })
}

func (n *notedResults) apply(id request.WriteID) {
	n.save(n.record(id, 0, kvstore.Generation{1, byte(id.Index)}, nil))
}

func (n *notedResults) age(ticks int) {
	for range ticks {
		n.tick(n.tickedAt+time.Second, n.save)
	}
}

// wantOutcome checks what examine says of an attempt. A nil error means that the write was applied.
func wantOutcome(t *testing.T, table *results, attempt request.Attempt, want error) {
	t.Helper()
	if _, got := table.examine(&attempt); !errors.Is(got, want) {
		t.Errorf("the outcome of %+v is %v, want %v", attempt, got, want)
	}
}

func TestAnAttemptThatWasAskedAboutIsNeverApplied(t *testing.T) {
	table, id := newNotedResults(), request.WriteID{Lane: 1, Call: 1}
	wantOutcome(t, &table.results, request.Attempt{WriteID: id, Number: 1}, kvstore.ErrNotFound)
	if err := table.recordIfLatest(&request.Attempt{WriteID: id}, 0, kvstore.Generation{1}); err == nil {
		t.Error("a late attempt was applied")
	}
	if err := table.recordIfLatest(&request.Attempt{WriteID: id, Number: 1}, 0, kvstore.Generation{1}); err != nil {
		t.Error("the latest attempt was refused")
	}
	wantOutcome(t, &table.results, request.Attempt{WriteID: id, Number: 2}, nil)
}

func TestResultsLastUntilTheNextCallOrTheirTime(t *testing.T) {
	table := newNotedResults()
	for index := range uint32(100) {
		table.apply(request.WriteID{Lane: 1, Call: 1, Index: 99 - index})
	}
	latest := request.WriteID{Lane: 1, Call: 2, Index: 7}
	table.apply(latest)
	table.age(resultTicks - 1)
	if table.count.Load() != 1 || !table.has(latest) {
		t.Fatalf("after the next call there are %d results", table.count.Load())
	}

	var restarted results
	if stale := restarted.load(table.disk, true); len(stale) != 99 || restarted.count.Load() != 1 {
		t.Errorf("a restart keeps %d results, and deletes %d of the earlier call's 99 notes", restarted.count.Load(), len(stale))
	}
	if generation, err := restarted.examine(&request.Attempt{WriteID: latest}); err != nil || generation != (kvstore.Generation{1, 7}) {
		t.Errorf("after a restart the outcome is %v, with generation %v", err, generation)
	}

	table.age(resultTicks / 10)
	if table.count.Load()+table.laneCount.Load()+int64(len(table.disk)) != 0 {
		t.Errorf("after their time there are %d results, %d lanes and %d notes", table.count.Load(), table.laneCount.Load(), len(table.disk))
	}
}

func TestTheWritesOfACallMayReachTheDiskInAnyOrder(t *testing.T) {
	table := newNotedResults()
	for index := range uint32(2) {
		table.apply(request.WriteID{Lane: 1, Call: 1, Index: index})
	}
	first, second := request.WriteID{Lane: 1, Call: 2}, request.WriteID{Lane: 1, Call: 2, Index: 1}
	overtaken := table.record(first, 0, kvstore.Generation{1}, nil)
	table.apply(second)
	table.save(overtaken)

	var restarted results
	restarted.load(table.disk, true)
	wantOutcome(t, &restarted, request.Attempt{WriteID: first}, nil)
	wantOutcome(t, &restarted, request.Attempt{WriteID: second}, nil)
}

func TestAFullTableNeverSaysThatAWriteWasNotApplied(t *testing.T) {
	table := newNotedResults()
	for lane := range uint64(maxLanes) {
		table.record(request.WriteID{Lane: lane + 1, Call: 1}, 0, kvstore.Generation{}, nil)
	}
	table.age(resultTicks / 2)
	dropped := request.WriteID{Lane: maxLanes + 1, Call: 1}
	table.apply(dropped)
	table.age(resultTicks / 2)
	if table.laneCount.Load() != 0 {
		t.Fatalf("%d lanes are left", table.laneCount.Load())
	}
	wantOutcome(t, &table.results, request.Attempt{WriteID: dropped}, errForgotten)

	learner := newNotedResults()
	learner.merge(table.export(clustermap.NewSet(1)), learner.save)
	wantOutcome(t, &learner.results, request.Attempt{WriteID: dropped}, errForgotten)

	table.age(resultTicks / 2)
	wantOutcome(t, &table.results, request.Attempt{WriteID: dropped}, kvstore.ErrNotFound)
	if len(table.disk) != 0 {
		t.Errorf("%d notes are left", len(table.disk))
	}
}

// allPartitions is the set of the one partition that these tests use.
func allPartitions() clustermap.Set {
	set := clustermap.NewSet(1)
	set.Add(0)
	return set
}

// Each way of passing results on is taken every minute, by a node that goes on getting other writes.
func TestAResultLastsItsTimeAndNoLongerThroughBackfillsAndRestarts(t *testing.T) {
	for name, passOn := range map[string]func(from *notedResults) *notedResults{
		"backfills": func(from *notedResults) *notedResults {
			to := newNotedResults()
			to.merge(from.export(allPartitions()), to.save)
			return to
		},
		"restarts": func(from *notedResults) *notedResults {
			to := &notedResults{disk: from.disk}
			to.save(to.load(from.disk, true))
			return to
		},
	} {
		table, id := newNotedResults(), request.WriteID{Lane: 1, Call: 1}
		table.apply(id)
		for minute := 1; minute <= 6; minute++ {
			table.age(60)
			table.apply(request.WriteID{Lane: 3, Call: uint64(minute)})
			table = passOn(table)
			if known := table.has(id); minute < 5 && !known || minute == 6 && known {
				t.Errorf("after %d minutes of %s, the result is known: %t", minute, name, known)
			}
		}
	}
}

func TestBackfillsDoNotProlongTheDoubtOfAFullTable(t *testing.T) {
	table := newNotedResults()
	table.forget(table.ticks.Load(), nil)
	for minute := 1; minute <= 6; minute++ {
		table.age(60)
		exported := table.export(allPartitions())
		table = newNotedResults()
		table.merge(exported, table.save)
		if doubts := table.mayLackResults(); minute < 5 && !doubts || minute == 6 && doubts {
			t.Errorf("after %d minutes, results may be missing: %t", minute, doubts)
		}
	}
}

func TestAWriteKeepsItsNoteIfItComesWhileItsLaneIsTidied(t *testing.T) {
	old, fresh := request.WriteID{Lane: 1, Call: 1}, request.WriteID{Lane: 1, Call: 2}
	for name, tidy := range map[string]func(*notedResults, func([]store.Note)){
		"a sweep": func(n *notedResults, save func([]store.Note)) {
			for range 2 * resultTicks {
				n.tick(n.tickedAt+time.Second, save)
				if !n.has(old) {
					return
				}
			}
		},
		"a new backfill":        func(n *notedResults, save func([]store.Note)) { n.clear(map[uint32]bool{0: true}, save) },
		"the end of a backfill": func(n *notedResults, save func([]store.Note)) { n.merge(n.export(allPartitions()), save) },
	} {
		table := newNotedResults()
		table.apply(old)
		var writer sync.WaitGroup
		tidy(table, func(notes []store.Note) {
			writer.Go(func() { table.apply(fresh) })
			time.Sleep(10 * time.Millisecond) // for the write to overtake these notes, if it can
			table.save(notes)
		})
		writer.Wait()
		var restarted results
		restarted.load(table.disk, true)
		if !restarted.has(fresh) {
			t.Errorf("%s has replaced the note of a later write", name)
		}
	}
}
