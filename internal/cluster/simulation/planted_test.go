//go:build planted

package simulation

import (
	"slices"
	"testing"

	"github.com/remotedram/remotedram/internal/planted"
)

func TestPlantedBugsAreFound(t *testing.T) {
	for name, bug := range map[string]*bool{"no lease check": &planted.NoLeaseCheck, "early ack": &planted.EarlyAck, "old epoch": &planted.OldEpoch} {
		*bug = true
		if !slices.ContainsFunc(seeds(300), func(seed uint64) bool {
			_, err := simulate(seed)
			return err != nil
		}) {
			t.Errorf("%s passed the simulation", name)
		}
		*bug = false
	}
}
