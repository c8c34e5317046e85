package client

import (
	"maps"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

func TestTheAliasOfASeedThatHasCrashedGoesWithItsMember(t *testing.T) {
	f := mapFollower{aliases: map[clustermap.NodeID]string{1: "stays", 2: "has crashed", 3: "is joining"}}
	before := &clustermap.Map{Members: []clustermap.Member{{ID: 1}, {ID: 2, Down: true}}}
	f.forgetAliases(before, &clustermap.Map{Members: before.Members[:1]})
	if !maps.Equal(f.aliases, map[clustermap.NodeID]string{1: "stays", 3: "is joining"}) {
		t.Errorf("the aliases are %v", f.aliases)
	}
}
