package coordinator

import (
	"errors"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

func TestADrainBeginsOnlyIfItFits(t *testing.T) {
	for name, c := range map[string]struct {
		used, freeOfFirst uint64
		fits              bool
	}{
		"half full":           {500_000, 500_000, true},
		"three quarters full": {750_000, 250_000, false},
		// Half of the partitions can only go to the second.
		"only the first has room": {750_000, 9_000_000, false},
	} {
		lead, leaving := newTerm(3, 2), false
		lead.run(2, 1, 2, 3)
		// The leader's earlier reports say that the nodes are empty.
		lead.describe = func(report *peer.Report) {
			id := report.GetFrom().GetIncarnation()
			report.UsedBytes, report.FreeBytes, report.Leaving = c.used, 1_000_000-c.used, leaving && id == 3
			if id == 1 {
				report.FreeBytes = c.freeOfFirst
			}
		}
		if _, err := lead.drain(3, 1, 2, 3); (err == nil) != c.fits {
			t.Errorf("%s: a drain gave %v", name, err)
		}
		leaving = true
		lead.run(2, 1, 2, 3)
		if member := lead.m.Member(3); member.Draining != c.fits || member.DrainBlocked == c.fits {
			t.Errorf("%s: the node that stops is %+v", name, member)
		}
	}
}

func TestReplicasAreAddedOnlyIfTheyFit(t *testing.T) {
	for name, c := range map[string]struct {
		replicas          int
		used, freeOfFirst uint64
		fits              bool
	}{
		"two of 400 kB":              {2, 400_000, 600_000, true},
		"two of 500 kB":              {2, 500_000, 500_000, false},
		"three of 300 kB":            {3, 300_000, 700_000, true},
		"three of 400 kB":            {3, 400_000, 600_000, false},
		"more replicas than nodes":   {8, 300_000, 700_000, true},
		"three, and one large node":  {3, 400_000, 9_000_000, false},
		"two, and one large node":    {2, 500_000, 9_000_000, true},
		"no more than there are now": {1, 1_000_000, 0, true},
	} {
		lead := newTerm(3, 1)
		lead.run(2, 1, 2, 3)
		// The leader's earlier reports say that the nodes are empty.
		lead.describe = func(report *peer.Report) {
			report.UsedBytes, report.FreeBytes = c.used, 1_000_000-c.used
			if report.GetFrom().GetIncarnation() == 1 {
				report.FreeBytes = c.freeOfFirst
			}
		}
		_ = lead.SetReplicas(lead.m.Draft(), c.replicas)
		lead.run(1, 1, 2, 3)
		d := lead.m.Draft()
		err := lead.SetReplicas(d, c.replicas)
		if (err == nil) != c.fits || (d.Replicas == c.replicas) != c.fits || errors.Is(err, ErrTooSoon) {
			t.Errorf("%s: the command gave %v, and there are %d replicas", name, err, d.Replicas)
		}
	}
}

func TestNodesGiveUpTheirReservesOnlyForARepairThatCanFinish(t *testing.T) {
	for name, c := range map[string]struct {
		// used is how much of its 1 MB each node fills with its 8 of the 12 partitions. replacement is the capacity of
		// a fourth node.
		used, replacement uint64
		fits              bool
	}{
		"half full":                           {500_000, 0, true},
		"three quarters full":                 {750_000, 0, false},
		"full, with an equal replacement":     {1_000_000, 1_000_000, true},
		"full, with a smaller replacement":    {1_000_000, 700_000, false},
		"full, with a far larger replacement": {1_000_000, 9_000_000, true},
	} {
		lead := newTerm(3, 2)
		lead.describe = func(report *peer.Report) {
			if report.GetFrom().GetIncarnation() == 4 {
				report.FreeBytes = c.replacement
				return
			}
			report.UsedBytes, report.FreeBytes = c.used, 1_000_000-c.used
			report.PrimaryPartitions, report.PrimaryBytes = 4, c.used/2
		}
		lead.run(2, 1, 2, 3)
		lead.run(15, 1, 2)
		if c.replacement > 0 {
			lead.run(1, 1, 2, 4)
		}
		if lead.m.Up(3) || lead.ReplicasFit() != c.fits {
			t.Errorf("%s: the replicas fit: %v, and the dead node is %+v", name, lead.ReplicasFit(), lead.m.Member(3))
		}
	}
}

func TestReplicasFollowTheClusterUnlessSomebodyHasChosen(t *testing.T) {
	for auto, want := range map[bool]int{true: 2, false: 1} {
		lead := newTerm(1, 1)
		lead.m.AutoReplicas = auto
		lead.run(2, 1, 2, 3)
		lead.run(20, 1)
		if lead.m.Replicas != want {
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
		if granted != staysUp || lead.m.HasPartitionsOn(clustermap.NodeID(3)) != staysUp {
			t.Errorf("with %d replicas, the node is %+v, and its lease is renewed: %v", replicas, lead.m.Member(3), granted)
		}
		lead.describe = nil
		lead.run(1, 1, 2, 3)
		if !lead.m.Up(3) {
			t.Error("the node stays down although its disk works")
		}
	}
}
