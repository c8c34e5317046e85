package coordinator

import (
	"testing"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/proto/peer"
)

func TestAHandoverBeginsOnlyIfItFits(t *testing.T) {
	for used, fits := range map[uint64]bool{500: true, 750: false} {
		lead := newTerm(3, 2)
		lead.describe = func(report *peer.Report) { report.UsedBytes, report.FreeBytes = used, 1000-used }
		lead.run(2, 1, 2, 3)
		if err := lead.Drain(lead.m.Draft(), 3, true); (err == nil) != fits {
			t.Errorf("at %d of 1000 bytes, a drain gave %v", used, err)
		}
		lead.describe = func(report *peer.Report) {
			report.UsedBytes, report.FreeBytes, report.Leaving = used, 1000-used, report.GetFrom().GetIncarnation() == 3
		}
		lead.run(2, 1, 2, 3)
		if member := lead.m.Member(3); member.Draining != fits || member.Cramped == fits {
			t.Errorf("at %d of 1000 bytes, the node that stops is %+v", used, member)
		}
	}
}

func TestReplicasFollowTheClusterUnlessSomebodyHasChosen(t *testing.T) {
	for auto, want := range map[bool]int{true: 2, false: 1} {
		lead := newTerm(1, 1)
		lead.m.AutoReplicas = auto
		lead.run(2, 1, 2, 3)
		if lead.run(20, 1); lead.m.Replicas != want {
			t.Errorf("with AutoReplicas %v, there are %d", auto, lead.m.Replicas)
		}
	}
}

func TestAHungDiskFailsOverOnlyIfAnotherReplicaCanServe(t *testing.T) {
	for replicas, staysUp := range map[int]bool{1: true, 2: false} {
		lead := newTerm(3, replicas)
		lead.describe = func(report *peer.Report) { report.DiskHung = report.GetFrom().GetIncarnation() == 3 }
		lead.run(50, 1, 2, 3)
		granted := lead.Grants(lead.m, &peer.Report{From: &peer.Identity{Incarnation: 3}, DiskHung: true})
		if granted != staysUp || lead.m.Holds(partition.NodeID(3)) != staysUp {
			t.Errorf("with %d replicas, the node is %+v, and its lease is renewed: %v", replicas, lead.m.Member(3), granted)
		}
		lead.describe = nil
		if lead.run(1, 1, 2, 3); !lead.m.Up(3) {
			t.Error("the node stays down although its disk works")
		}
	}
}
