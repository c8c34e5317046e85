package membership

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

func TestAWitnessNotesTheHighestCountsSeldom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var notes [][]byte
		w := newWitness(nil, func(_ string, note []byte) { notes = append(notes, note) })
		current := &clustermap.Map{Removed: []clustermap.NodeID{3}}
		for _, saved := range []uint64{5, 9, 7} {
			w.learn([]*peer.FolderProgress{{Incarnation: 1, SavedChanges: saved}, {Incarnation: 3, SavedChanges: saved}}, current)
		}
		for range 3 {
			time.Sleep(progressInterval)
			w.learn(nil, current)
		}
		if len(notes) != 2 {
			t.Fatalf("%d notes were written, want one at once and one after the interval", len(notes))
		}
		recalled := newWitness(notes[1], nil).all()
		if want := []*peer.FolderProgress{{Incarnation: 1, SavedChanges: 9}}; fmt.Sprint(recalled) != fmt.Sprint(want) {
			t.Errorf("the next run recalls %v, want %v", recalled, want)
		}
	})
}

func TestAWitnessIsBounded(t *testing.T) {
	w := newWitness(nil, func(string, []byte) {})
	for id := range uint64(maxWitnessed + 10) {
		w.learn([]*peer.FolderProgress{{Incarnation: id + 1, SavedChanges: 1}}, nil)
	}
	if count := len(w.all()); count != maxWitnessed {
		t.Fatalf("it has %d counts", count)
	}
	const member = 1 << 40
	w.learn([]*peer.FolderProgress{{Incarnation: member, SavedChanges: 1}}, &clustermap.Map{Members: []clustermap.Member{{ID: member}}})
	if all := w.all(); len(all) != 1 || all[0].GetIncarnation() != member {
		t.Errorf("strangers have left a member no room among %d counts", len(all))
	}
}
