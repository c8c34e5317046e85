package coordinator

import (
	"slices"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/proto/peer"
)

const nextProtocol = compat.Max + 1

// newUpgrade returns the term of three nodes, of which only node 3 has not been upgraded. Later nodes have been, unless their
// IDs are in older.
func newUpgrade(older ...uint64) *term {
	lead := newTerm(3, 2)
	lead.describe = func(r *peer.Report) {
		if id := r.GetFrom().GetIncarnation(); id != 3 && !slices.Contains(older, id) {
			r.From.ProtocolMin, r.From.ProtocolMax = uint32(compat.Max), uint32(nextProtocol)
		}
	}
	lead.run(3, 1, 2, 3)
	return lead
}

// retire takes a node out of the map, as the end of its handover does.
func (t *term) retire(id clustermap.NodeID) {
	d := t.m.Draft()
	t.remove(d, id)
	t.m = d.Map
}

func (t *term) setProtocol(v compat.Version) error {
	d := t.m.Draft()
	err := SetProtocol(d, v)
	t.m = d.Map
	return err
}

func (t *term) wantProtocol(test *testing.T, want compat.Version, when string) {
	test.Helper()
	if t.m.Protocol != want {
		test.Fatalf("%s, the protocol is %d, want %d", when, t.m.Protocol, want)
	}
}

func TestTheProtocolRisesOnceTheLastOlderNodeIsReplacedByANewerOne(t *testing.T) {
	lead := newUpgrade(4, 6)
	lead.retire(3)
	lead.run(50, 1, 2)
	lead.wantProtocol(t, compat.Max, "while the last older node restarts")
	lead.run(3, 1, 2, 4)
	if !lead.m.Up(4) {
		t.Fatal("the older release could not come back")
	}
	lead.retire(4)
	lead.run(1, 1, 2, 5)
	lead.wantProtocol(t, nextProtocol, "after the upgrade")
	lead.run(3, 1, 2, 5, 6)
	if lead.m.Member(6) != nil {
		t.Fatal("a node that does not speak the active protocol has joined")
	}
}

func TestTheProtocolRisesLongAfterTheLastOlderNodeWasRetired(t *testing.T) {
	lead := newUpgrade()
	lead.retire(3)
	lead.now += retiredAfter
	lead.run(1, 1, 2)
	lead.wantProtocol(t, nextProtocol, "long after the last older node")
}

func TestAnOlderNodeThatIsDownHoldsTheProtocolBack(t *testing.T) {
	lead := newUpgrade()
	lead.now += retiredAfter
	lead.run(30, 1, 2, 4)
	lead.wantProtocol(t, compat.Max, "with an older node down")
	if err := lead.setProtocol(nextProtocol); err == nil || !strings.Contains(err.Error(), "3 is down") {
		t.Fatalf("raising the protocol gave %v", err)
	}
	lead.retire(3)
	lead.run(1, 1, 2, 4)
	lead.wantProtocol(t, nextProtocol, "after its removal")
}

func TestAChosenProtocolStaysUntilItIsLetGo(t *testing.T) {
	lead := newUpgrade(5)
	lead.retire(3)
	lead.run(1, 1, 2, 4)
	if err := lead.setProtocol(compat.Max - 1); err == nil {
		t.Fatal("a version that no node speaks was accepted")
	}
	if err := lead.setProtocol(compat.Max); err != nil {
		t.Fatal(err)
	}
	lead.run(3, 1, 2, 4, 5)
	if !lead.m.Up(5) {
		t.Fatal("the older release could not come back")
	}
	lead.retire(5)
	lead.run(3, 1, 2, 4, 6)
	lead.wantProtocol(t, compat.Max, "while it is fixed")
	if err := lead.setProtocol(0); err != nil {
		t.Fatal(err)
	}
	lead.wantProtocol(t, nextProtocol, "once it is let go")
}

func TestAStoredMapOfAMuchEarlierReleaseTakesInThisOne(t *testing.T) {
	for _, stored := range []compat.Version{0, compat.Min - 1} {
		lead := newTerm(3, 2)
		lead.m.Protocol, lead.m.FixedProtocol = stored, stored != 0
		lead.run(1, 4)
		if !lead.m.Up(4) || !compat.Own().Has(lead.m.Protocol) {
			t.Errorf("from protocol %d, the map has protocol %d and the members %v", stored, lead.m.Protocol, lead.m.Members)
		}
	}
}
