//go:build planted

package simulation

import (
	"slices"
	"testing"

	"github.com/remotedram/remotedram/internal/planted"
)

func TestPlantedBugsAreFound(t *testing.T) {
	for name, bug := range map[string]*bool{
		"no lease check": &planted.NoLeaseCheck, "early ack": &planted.EarlyAck, "old epoch": &planted.OldEpoch,
		"a copy is dropped early": &planted.EarlyDrop, "any copy is trusted": &planted.TrustAnyCopy,
		"a lone replica does not sync": &planted.NoLoneSync, "results are forgotten": &planted.NoResults,
	} {
		*bug = true
		var failure error
		passed := slices.IndexFunc(seeds(2000), func(seed uint64) bool {
			_, failure = simulate(seed)
			return failure != nil
		})
		if failure == nil {
			t.Errorf("%s: the simulation passed", name)
		}
		t.Logf("%s: after %d seeds, %.100v", name, passed, failure)
		*bug = false
	}
}
