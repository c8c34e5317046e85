package replication

import (
	"maps"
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
	return &notedResults{results: results{lanes: map[uint64]*lane{}}, disk: map[string][]byte{}}
}

func (n *notedResults) change(do func(notes *[]store.Note)) {
	var notes []store.Note
	do(&notes)
	for _, note := range notes {
		n.disk[note.Name] = note.Value
	}
	maps.DeleteFunc(n.disk, func(_ string, note []byte) bool { return note == nil })
}

func (n *notedResults) apply(id request.WriteID) {
	n.change(func(notes *[]store.Note) { n.record(id, 0, kvstore.Generation{1, byte(id.Index)}, notes) })
}

func (n *notedResults) age(ticks int) {
	for range ticks {
		n.change(func(notes *[]store.Note) { n.tick(n.tickedAt+time.Second, notes) })
	}
}

func wantVerdict(t *testing.T, table *results, stamp request.Attempt, want verdict) {
	t.Helper()
	if got, _ := table.examine(&stamp); got != want {
		t.Errorf("the verdict on %+v is %d, want %d", stamp, got, want)
	}
}

func TestAnAttemptThatWasAskedAboutIsNeverApplied(t *testing.T) {
	table, id := newNotedResults(), request.WriteID{Lane: 1, Call: 1}
	wantVerdict(t, &table.results, request.Attempt{WriteID: id, Number: 1}, notApplied)
	if table.recordLatest(&request.Attempt{WriteID: id}, 0, kvstore.Generation{1}) {
		t.Error("a late attempt was applied")
	}
	if !table.recordLatest(&request.Attempt{WriteID: id, Number: 1}, 0, kvstore.Generation{1}) {
		t.Error("the latest attempt was refused")
	}
	wantVerdict(t, &table.results, request.Attempt{WriteID: id, Number: 2}, applied)
}

func TestResultsLastUntilTheNextCallOrTheirTime(t *testing.T) {
	table := newNotedResults()
	for index := range uint32(100) {
		table.apply(request.WriteID{Lane: 1, Call: 1, Index: 99 - index})
	}
	latest := request.WriteID{Lane: 1, Call: 2, Index: 7}
	table.apply(latest)
	table.age(resultTicks - 1)
	if table.count != 1 || len(table.disk) != 1 || !table.has(latest) {
		t.Fatalf("after the next call there are %d results and %d notes", table.count, len(table.disk))
	}

	restarted := &Replicator{past: store.Recovered{Notes: table.disk}, durability: store.Replicated}
	restarted.recallResults()
	if verdict, generation := restarted.results.examine(&request.Attempt{WriteID: latest}); verdict != applied || generation != (kvstore.Generation{1, 7}) {
		t.Errorf("after a restart the verdict is %d, with generation %v", verdict, generation)
	}

	table.age(resultTicks / 10)
	if table.count+len(table.lanes)+len(table.disk) != 0 {
		t.Errorf("after their time there are %d results, %d lanes and %d notes", table.count, len(table.lanes), len(table.disk))
	}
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
	if len(table.lanes) != 0 {
		t.Fatalf("%d lanes are left", len(table.lanes))
	}
	wantVerdict(t, &table.results, request.Attempt{WriteID: dropped}, forgotten)

	learner := newNotedResults()
	learner.merge(table.export(clustermap.NewSet(1)), nil)
	wantVerdict(t, &learner.results, request.Attempt{WriteID: dropped}, forgotten)

	table.age(resultTicks / 2)
	wantVerdict(t, &table.results, request.Attempt{WriteID: dropped}, notApplied)
	if len(table.disk) != 0 {
		t.Errorf("%d notes are left", len(table.disk))
	}
}
