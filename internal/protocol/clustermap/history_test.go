package clustermap

import "testing"

// madeBy returns the next version, as a leader makes it.
func madeBy(m *Map, leader NodeID) *Map {
	d := m.Draft()
	d.RecordLoss()
	d.RecordLeader(leader)
	return d.Map
}

func TestAMapKnowsItsOwnHistoryFromALostOne(t *testing.T) {
	first := &Map{Version: 1}
	shared := madeBy(first, 1)
	lostOfSameLeader, lostOfAnother := madeBy(shared, 1), madeBy(shared, 3)
	second := madeBy(shared, 2)
	latest := madeBy(madeBy(second, 2), 1)
	later := latest.NewEra(1).Map
	forgetful := latest
	for i := range maxLeaders {
		forgetful = madeBy(forgetful, NodeID(10+i))
	}
	for name, c := range map[string]struct {
		current, other *Map
		diverges       bool
	}{
		"no map":                            {latest, new(Map), false},
		"the first, with no leader":         {latest, first, false},
		"an early one":                      {latest, shared, false},
		"one of a later leader":             {latest, second, false},
		"itself":                            {latest, latest, false},
		"a newer one":                       {shared, second, true},
		"a lost one of the former leader":   {latest, lostOfSameLeader, true},
		"a lost one of an unknown leader":   {latest, lostOfAnother, true},
		"a lost one of an earlier era":      {later, lostOfAnother, false},
		"one whose leader it has forgotten": {forgetful, second, false},
	} {
		if got := c.current.DivergesFrom(c.other.Version, c.other.Leader()); got != c.diverges {
			t.Errorf("for %s, DivergesFrom is %v", name, got)
		}
	}
	if len(forgetful.Leaders) != maxLeaders || len(latest.Leaders) != 3 {
		t.Errorf("the maps have %d and %d leaders", len(forgetful.Leaders), len(latest.Leaders))
	}
}
