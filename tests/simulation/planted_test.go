//go:build planted

package simulation

import (
	"math/rand/v2"
	"testing"

	"github.com/remotedram/remotedram/internal/planted"
)

// With the tag every bug is still off, until this test turns it on.
func TestPlantedBugsAreFound(t *testing.T) {
	for name, bug := range map[string]*bool{
		"no lease check": &planted.NoLeaseCheck, "early ack": &planted.EarlyAck, "old epoch": &planted.OldEpoch,
		"a copy is dropped early": &planted.EarlyDrop, "any copy is trusted": &planted.TrustAnyCopy,
		"a lone replica does not sync": &planted.NoLoneSync, "results are forgotten": &planted.NoResults,
	} {
		*bug = true
		var failure error
		var runs int
		for ; runs < 2000 && failure == nil; runs++ {
			_, failure = simulate(rand.Uint64())
		}
		if failure == nil {
			t.Errorf("%s: the simulation passed", name)
		}
		t.Logf("%s: after %d seeds, %.100v", name, runs, failure)
		*bug = false
	}
}
