package membership

import (
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

func TestAFolderMovesOnlyOnceItsMemberIsDown(t *testing.T) {
	newcomer := &peer.Identity{Incarnation: 2, Folder: 7, Address: "new"}
	for down, want := range map[bool]string{false: "old", true: "new"} {
		current := &clustermap.Map{Members: []clustermap.Member{{ID: 1, Folder: 7, Address: "old", Down: down}}}
		if got := folderAddress(current, newcomer); got != want {
			t.Errorf("with the member down: %v, the folder is at %q", down, got)
		}
	}
}
