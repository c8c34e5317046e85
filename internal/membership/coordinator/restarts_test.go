package coordinator

import (
	"errors"
	"slices"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// folderState is what a node's data folder has of each partition, after a restart.
type folderState struct {
	kept     peer.PreviousIncarnation_Kept
	sequence uint64
	lostKeys uint32
	synced   bool
	changes  uint64
}

// restarted returns a term of nodes 1 to 3, and a partition whose replicas are nodes 2 and 3. folders is keyed by the
// new incarnations, each of which has ten times the ID of its previous one.
func restarted(folders map[uint64]folderState) (lead *term, shared int) {
	lead = newTerm(3, 2)
	first := lead.m
	lead.describe = func(report *peer.Report) {
		id := report.GetFrom().GetIncarnation()
		l, isRestarted := folders[id]
		if !isRestarted {
			return
		}
		report.PreviousIncarnations, report.ResumedChanges = []*peer.PreviousIncarnation{{Incarnation: id / 10, Kept: l.kept}}, l.changes
		for number, p := range first.Partitions {
			if at := (&peer.Position{Epoch: p.Epoch, Sequence: l.sequence}); p.Has(clustermap.NodeID(id / 10)) {
				report.Copies = append(report.Copies, &peer.Copy{Partition: uint32(number), CreatedVersion: p.CreatedVersion, Applied: at, CompleteThrough: at, LostKeys: l.lostKeys, Synced: l.synced})
			}
		}
	}
	return lead, slices.IndexFunc(first.Partitions, func(p clustermap.Partition) bool { return !p.Has(1) })
}

func TestCopiesAreComparedBeforeAnyServes(t *testing.T) {
	const all, prefix = peer.PreviousIncarnation_KEPT_ALL, peer.PreviousIncarnation_KEPT_PREFIX
	for name, c := range map[string]struct {
		second, third folderState
		want          []clustermap.NodeID
		loss          clustermap.Loss
	}{
		"equal copies both serve":                {folderState{kept: all, sequence: 5}, folderState{kept: all, sequence: 5}, []clustermap.NodeID{20, 30}, clustermap.NoLoss},
		"a copy that is behind does not":         {folderState{kept: all, sequence: 4}, folderState{kept: all, sequence: 5}, []clustermap.NodeID{30}, clustermap.NoLoss},
		"a proven copy is preferred":             {folderState{kept: all, sequence: 5}, folderState{kept: prefix, sequence: 5}, []clustermap.NodeID{20}, clustermap.NoLoss},
		"a copy that synced is proven":           {folderState{kept: prefix, sequence: 4}, folderState{kept: prefix, sequence: 5, synced: true}, []clustermap.NodeID{30}, clustermap.NoLoss},
		"a proven copy yields to a later one":    {folderState{kept: all, sequence: 4}, folderState{kept: prefix, sequence: 5}, []clustermap.NodeID{30}, clustermap.NoLoss},
		"a copy that knows its gaps serves":      {folderState{kept: all, sequence: 4, lostKeys: 2}, folderState{kept: prefix, sequence: 5}, []clustermap.NodeID{20}, clustermap.LossFound},
		"copies that prove nothing wait":         {folderState{kept: prefix, sequence: 4}, folderState{kept: prefix, sequence: 5}, []clustermap.NodeID{2, 3}, clustermap.NoLoss},
		"the copy with fewer lost keys is taken": {folderState{kept: all, sequence: 5, lostKeys: 1}, folderState{kept: all, sequence: 5}, []clustermap.NodeID{30}, clustermap.NoLoss},
	} {
		lead, shared := restarted(map[uint64]folderState{20: c.second, 30: c.third})
		lead.run(11, 1, 20, 30)
		if lead.m.HasPartitionsOn(20) || lead.m.HasPartitionsOn(30) {
			t.Fatalf("%s: a restarted node has partitions while clients may read its previous incarnation", name)
		}
		lead.run(1, 1, 20, 30)
		if p := lead.m.Partitions[shared]; !slices.Equal(slices.Sorted(slices.Values(p.Replicas)), c.want) || p.Loss != c.loss {
			t.Errorf("%s: the partition is %+v", name, p)
		}
	}
}

func TestAFolderWithFewerChangesThanItHadIsNotCurrent(t *testing.T) {
	for changes, want := range map[uint64]bool{99: false, 100: true} {
		lead, shared := restarted(map[uint64]folderState{20: {kept: peer.PreviousIncarnation_KEPT_ALL, changes: changes}})
		lead.Coordinator = New(0, map[clustermap.NodeID]uint64{2: 100})
		lead.run(20, 1, 20)
		if lead.m.Partitions[shared].Has(20) != want {
			t.Errorf("with %d changes, the partition is %+v", changes, lead.m.Partitions[shared])
		}
	}
}

func TestACopyOfAFolderWaitsUntilItsOriginalIsDown(t *testing.T) {
	lead := newTerm(3, 2)
	lead.describe = func(report *peer.Report) { report.From.Folder = 100 + report.GetFrom().GetIncarnation()%10 }
	lead.run(20, 1, 2, 3, 13)
	if lead.m.Member(13) != nil {
		t.Fatal("two nodes run on one folder")
	}
	lead.run(20, 1, 2, 13)
	if !lead.m.Up(13) || lead.m.Member(3) != nil {
		t.Fatalf("the members are %+v", lead.m.Members)
	}
}

func TestAcceptingALossTakesTheNewestCopy(t *testing.T) {
	lead, shared := restarted(map[uint64]folderState{20: {kept: peer.PreviousIncarnation_KEPT_PREFIX, sequence: 4}, 30: {kept: peer.PreviousIncarnation_KEPT_PREFIX, sequence: 5}})
	lead.run(30, 1, 20, 30)
	lead.Coordinator = New(lead.now, nil)
	if _, err := lead.AcceptLoss(lead.m.Draft()); !errors.Is(err, ErrTooSoon) {
		t.Fatalf("a leader that has heard of no copy gave %v", err)
	}
	lead.run(2, 1, 20, 30)
	d := lead.m.Draft()
	accepted, err := lead.AcceptLoss(d)
	if err != nil || accepted.Emptied != 0 || !slices.Contains(accepted.Fallbacks[30], uint32(shared)) || d.LastLossVersion != d.Version {
		t.Fatalf("%+v: %v", accepted, err)
	}
	if p := d.Partitions[shared]; !slices.Equal(p.Replicas, []clustermap.NodeID{30}) {
		t.Fatalf("the partition is %+v", p)
	}
}

func TestANodeThatReturnsGetsThePartitionsThatItHasCopiesOf(t *testing.T) {
	lead, _ := restarted(map[uint64]folderState{30: {kept: peer.PreviousIncarnation_KEPT_ALL}})
	first := lead.m
	lead.run(20, 1, 2)
	lead.run(1, 1, 2, 30)
	for number, p := range lead.m.Partitions {
		if first.Partitions[number].Has(3) != (p.Learner == 30) {
			t.Errorf("partition %+v has become %+v", first.Partitions[number], p)
		}
	}
}

// A client's flush then says that its writes may be gone, even if the survivors have a copy of every partition.
func TestAForcedQuorumCountsAsALossOfWrites(t *testing.T) {
	before := newTerm(3, 3).m
	for _, forced := range []*clustermap.Map{ForceQuorum(before, 1), ForceQuorumAfterRestart(before, &peer.Identity{Incarnation: 9})} {
		if forced.LastLossVersion != forced.Version {
			t.Errorf("version %d says that writes were last lost in %d", forced.Version, forced.LastLossVersion)
		}
	}
}

func TestANewLeaderGivesUpKeysOnlyOnceItHasHeardOfAll(t *testing.T) {
	lead := newTerm(3, 2)
	lossy := slices.IndexFunc(lead.m.Partitions, func(p clustermap.Partition) bool { return p.Primary() == 3 })
	lead.describe = func(report *peer.Report) {
		if sender(report) == 3 {
			report.Lossy = []uint32{uint32(lossy)}
		}
	}
	lead.run(1, 1, 2)
	if err := lead.GiveUpKeys(lead.m.Draft()); !errors.Is(err, ErrTooSoon) {
		t.Fatalf("before one node's report, the command gave %v", err)
	}
	lead.run(1, 1, 2, 3)
	d := lead.m.Draft()
	if err := lead.GiveUpKeys(d); err != nil || d.Partitions[lossy].Loss != clustermap.LossAccepted {
		t.Fatalf("the partition is %+v: %v", d.Partitions[lossy], err)
	}
}
