package ucx

import (
	"slices"
	"testing"
)

func TestEveryNICOfBothEndsGetsARail(t *testing.T) {
	for _, c := range []struct {
		client, node int
		want         []pair
	}{
		{1, 1, []pair{{0, 0}}},
		{2, 2, []pair{{0, 0}, {1, 1}}},
		{1, 3, []pair{{0, 0}, {0, 1}, {0, 2}}},
		{4, 2, []pair{{0, 0}, {1, 1}, {2, 0}, {3, 1}}},
	} {
		if got := pairNICs(c.client, c.node); !slices.Equal(got, c.want) {
			t.Errorf("%d and %d NICs gave %v", c.client, c.node, got)
		}
	}
}

func TestTurnsGoRoundTheCheapestRails(t *testing.T) {
	usable := firstRails(5) &^ only(1)
	cheapest := usable.least([]int{7, 1, 3, 9, 3})
	var got []int
	for turn := range 4 {
		got = append(got, cheapest.inTurn(turn))
	}
	if !slices.Equal(got, []int{2, 4, 2, 4}) {
		t.Errorf("the turns went to %v", got)
	}
	if all := firstRails(maxRails); all.count() != maxRails || all.inTurn(maxRails-1) != maxRails-1 {
		t.Errorf("the set of all rails is %b", all)
	}
}
