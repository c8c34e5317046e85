package block

import (
	"encoding/hex"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func drawPriority(t *rapid.T) Priority {
	return Priority{
		UsedAt: rapid.Int64Range(0, 20).Draw(t, "used at"), Depth: rapid.Uint32Range(0, 3).Draw(t, "depth"),
		Class: Class(rapid.IntRange(0, int(Reused)).Draw(t, "class")),
	}
}

// Every use of a child is a use of its parent, which may have others too. The reports arrive in any order.
func TestAChildGoesBeforeItsParentAndIsCoveredByIt(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		parent, child := Priority{Depth: 1}, Priority{Depth: 2}
		for range rapid.IntRange(1, 5).Draw(t, "uses") {
			use := drawPriority(t)
			parent = parent.Raised(Priority{UsedAt: use.UsedAt, Depth: 1, Class: use.Class})
			if rapid.Bool().Draw(t, "of both") {
				child = child.Raised(Priority{UsedAt: use.UsedAt, Depth: 2, Class: min(use.Class, drawPriority(t).Class)})
			}
		}
		now := time.Unix(0, rapid.Int64Range(0, 40).Draw(t, "now"))
		if !child.GoesBefore(parent, now) || parent.GoesBefore(child, now) {
			t.Fatalf("%+v does not go before %+v", child, parent)
		}
		var evicted, merged, ofChild Horizon
		evicted.Add(parent)
		merged.Add(drawPriority(t))
		merged.Merge(evicted)
		ofChild.Add(child)
		if !merged.Covers(child) || ofChild.Covers(parent) {
			t.Fatalf("the horizons are %+v and %+v", merged, ofChild)
		}
	})
}

func TestAReusedBlockStaysLonger(t *testing.T) {
	now := time.Unix(0, 1000)
	reused := Priority{UsedAt: 0, Class: Reused}
	if !(Priority{UsedAt: 80, Class: Stored}).GoesBefore(reused, now) || !reused.GoesBefore(Priority{UsedAt: 100, Class: Stored}, now) {
		t.Error("a reused block does not stay 1.1 times as long")
	}
}

// Data folders have these bytes.
func TestTheMetaOfABlock(t *testing.T) {
	priority := Priority{UsedAt: 0x0102030405060708, Depth: 9, Class: Stored}
	meta := AppendMeta(nil, priority)
	if got := hex.EncodeToString(meta); got != "ff0072646b7631fe08070605040302010900000001" {
		t.Errorf("the meta is %s", got)
	}
	if got, isBlock := ParseMeta(meta); got != priority || !isBlock {
		t.Errorf("it reads as %+v, %v", got, isBlock)
	}
	for _, other := range [][]byte{nil, meta[1:], make([]byte, MetaSize), append(meta, 0)} {
		if _, isBlock := ParseMeta(other); isBlock {
			t.Errorf("%x is taken for a block's", other)
		}
	}
}
