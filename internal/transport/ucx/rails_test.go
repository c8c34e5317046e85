package ucx

import (
	"slices"
	"strings"
	"testing"
)

func TestEveryNICOfBothEndsGetsARail(t *testing.T) {
	for _, c := range []struct {
		client, node string
		want         []pair
	}{
		{"a", "x", []pair{{0, 0}}},
		{"a b", "x y", []pair{{0, 0}, {1, 1}}},
		{"a", "x y z", []pair{{0, 0}, {0, 1}, {0, 2}}},
		{"a b c d", "x y", []pair{{0, 0}, {1, 1}, {2, 0}, {3, 1}}},
		{"b c", "a b c", []pair{{0, 1}, {1, 2}, {0, 0}}},
		{"a c d", "a b c", []pair{{0, 0}, {1, 2}, {2, 1}}},
		{"a a", "a", []pair{{0, 0}, {1, 0}}},
	} {
		if got := pairNICs(strings.Fields(c.client), strings.Fields(c.node)); !slices.Equal(got, c.want) {
			t.Errorf("%q and %q gave %v", c.client, c.node, got)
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
	if got := []int{usable.after(0), usable.after(1), usable.after(4)}; !slices.Equal(got, []int{2, 2, 0}) {
		t.Errorf("the next rails are %v", got)
	}
	if all := firstRails(maxRails); all.count() != maxRails || all.inTurn(maxRails-1) != maxRails-1 {
		t.Errorf("the set of all rails is %b", all)
	}
}
