package clustermap

import "testing"

// madeBy returns the next version, as a leader makes it.
func madeBy(m *Map, leader NodeID) *Map {
	d := m.Draft()
	d.Rewind()
	d.Sign(leader)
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
	for i := range maxAuthors {
		forgetful = madeBy(forgetful, NodeID(10+i))
	}
	for name, c := range map[string]struct {
		current, other *Map
		lacks          bool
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
		if got := c.current.Lacks(c.other.Version, c.other.Author()); got != c.lacks {
			t.Errorf("for %s, Lacks is %v", name, got)
		}
	}
	if len(forgetful.Authors) != maxAuthors || len(latest.Authors) != 3 {
		t.Errorf("the maps have %d and %d authors", len(forgetful.Authors), len(latest.Authors))
	}
}
