package membership

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

func TestFolderProgressSavesTheHighestCountsSeldom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var notes [][]byte
		f := newFolderProgress(nil, func(_ string, note []byte) { notes = append(notes, note) })
		current := &clustermap.Map{Removed: []clustermap.NodeID{3}}
		for _, saved := range []uint64{5, 9, 7} {
			f.merge([]*peer.FolderProgress{{Incarnation: 1, SavedChanges: saved}, {Incarnation: 3, SavedChanges: saved}}, current)
		}
		for range 3 {
			time.Sleep(progressInterval)
			f.merge(nil, current)
		}
		if len(notes) != 2 {
			t.Fatalf("%d notes were written, want one at once and one after the interval", len(notes))
		}
		restored := newFolderProgress(notes[1], nil).all()
		if want := []*peer.FolderProgress{{Incarnation: 1, SavedChanges: 9}}; fmt.Sprint(restored) != fmt.Sprint(want) {
			t.Errorf("after a restart it has %v, want %v", restored, want)
		}
	})
}

func TestFolderProgressIsBounded(t *testing.T) {
	f := newFolderProgress(nil, func(string, []byte) {})
	for id := range uint64(maxTracked + 10) {
		f.merge([]*peer.FolderProgress{{Incarnation: id + 1, SavedChanges: 1}}, nil)
	}
	if count := len(f.all()); count != maxTracked {
		t.Fatalf("it has %d counts", count)
	}
	const member = 1 << 40
	f.merge([]*peer.FolderProgress{{Incarnation: member, SavedChanges: 1}}, &clustermap.Map{Members: []clustermap.Member{{ID: member}}})
	if all := f.all(); len(all) != 1 || all[0].GetIncarnation() != member {
		t.Errorf("strangers have left a member no room among %d counts", len(all))
	}
}
