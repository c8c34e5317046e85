package coordinator

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/proto/peer"
)

// term is one term of a leader, with its committed map and its clock. The nodes are 1 to n, and a lease is one second.
type term struct {
	*Coordinator
	m   *clustermap.Map
	now time.Duration
	// describe, if set, fills in further fields of each report.
	describe func(*peer.Report)
}

func newTerm(nodes, replicas int) *term {
	var members []clustermap.Member
	for id := 1; id <= nodes; id++ {
		members = append(members, clustermap.Member{ID: clustermap.NodeID(id), Address: fmt.Sprint(id), Capacity: 1, Protocols: compat.Own()})
	}
	return &term{Coordinator: New(0, nil), m: Bootstrap(clustermap.Map{Replicas: replicas, Lease: time.Second}, members, 12)}
}

// identity describes a node of this release.
func identity(id uint64, address string) *peer.Identity {
	return &peer.Identity{Incarnation: id, Address: address, Capacity: 1, ProtocolMin: uint32(compat.Min), ProtocolMax: uint32(compat.Max)}
}

// run takes steps 100 ms apart, each with a report from every node in ids.
func (t *term) run(steps int, ids ...uint64) {
	for range steps {
		var reports []*peer.Report
		for _, id := range ids {
			reports = append(reports, &peer.Report{Version: t.m.Version, From: identity(id, fmt.Sprint(id))})
			if t.describe != nil {
				t.describe(reports[len(reports)-1])
			}
		}
		t.now += 100 * time.Millisecond
		d := t.m.Draft()
		t.Step(d, t.now, reports)
		t.m = d.Map
	}
}

// drain gives the command twice, as its sender would, with fresh reports from the nodes in ids in between.
func (t *term) drain(id clustermap.NodeID, ids ...uint64) (*clustermap.Draft, error) {
	_ = t.Drain(t.m.Draft(), id, true)
	t.run(1, ids...)
	d := t.m.Draft()
	return d, t.Drain(d, id, true)
}

func TestALeaseIsWaitedOutAndAStalledLeaderBlamesNobody(t *testing.T) {
	lead := newTerm(3, 2)
	lead.run(11, 1, 2)
	lead.now += time.Minute
	lead.run(12, 1, 2)
	if !lead.m.Up(3) {
		t.Fatal("a node is down before its lease was waited out")
	}
	lead.run(1, 1, 2)
	if lead.m.Up(3) || lead.m.HasPartitionsOn(3) {
		t.Fatal("a silent node is still in use")
	}
}

func TestALeaderForgetsANodeThatAnOperatorRemoves(t *testing.T) {
	lead := newTerm(3, 2)
	lead.run(2, 1, 2, 3)
	lead.run(30, 1, 2)
	d := lead.m.Draft()
	if err := lead.Remove(d, 3); err != nil {
		t.Fatal(err)
	}
	_, hasReport := lead.latest[3]
	_, hasTime := lead.heardAt[3]
	if d.Member(3) != nil || hasReport || hasTime {
		t.Errorf("the member is %v; its report is kept: %t; its time is kept: %t", d.Member(3), hasReport, hasTime)
	}
}

func TestReplicasThatFallSilentTogetherAreAllKept(t *testing.T) {
	lead := newTerm(3, 2)
	shared := slices.IndexFunc(lead.m.Partitions, func(p clustermap.Partition) bool { return !p.Has(1) })
	lead.run(2, 1, 2)
	lead.run(30, 1)
	if len(lead.m.Partitions[shared].Replicas) != 2 {
		t.Fatalf("the partition is %+v", lead.m.Partitions[shared])
	}
	if err := lead.Remove(lead.m.Draft(), 3); err == nil {
		t.Fatal("a node with the last copy of some keys could be removed")
	}
	lead.run(1, 1, 3)
	if !slices.Equal(lead.m.Partitions[shared].Replicas, []clustermap.NodeID{3}) {
		t.Fatalf("the partition is %+v", lead.m.Partitions[shared])
	}
}

// Node 4 takes the address of node 3, whose lease still runs. Moves finish at once, except where node 3 is the primary.
func TestNoLiveReplicaIsDroppedForThoseOfANodeThatHasBeenReplaced(t *testing.T) {
	lead := newTerm(3, 2)
	lead.run(2, 1, 2, 3)
	lead.describe = func(report *peer.Report) {
		if sender(report) == 4 {
			report.From.Address = "3"
		}
		for number, p := range lead.m.Partitions {
			step := &peer.PartitionEpoch{Partition: uint32(number), Epoch: p.Epoch, LearnerSince: p.LearnerSince}
			if p.Learner != 0 {
				report.Backfilled = append(report.Backfilled, step)
			} else if p.Successor != 0 {
				report.Released = append(report.Released, step)
			}
		}
	}
	for range 40 {
		lead.run(1, 1, 2, 4)
		for _, p := range lead.m.Partitions {
			if p.Has(3) && !p.Has(1) && !p.Has(2) {
				t.Fatalf("a partition has only the dead node and its replacement: %+v", p)
			}
		}
	}
	if lead.m.Member(3) != nil || !lead.m.HasPartitionsOn(4) {
		t.Error("the replacement has not taken the dead node's place")
	}
}

func TestANodeWhoseKeysWereGivenUpStaysOut(t *testing.T) {
	lead := newTerm(3, 1)
	lead.run(20, 1, 2)
	d := lead.m.Draft()
	if accepted, err := lead.AcceptLoss(d); accepted.Emptied != 4 || err != nil {
		t.Fatalf("%+v: %v", accepted, err)
	}
	lead.m = d.Map
	lead.run(1, 1, 2, 3)
	if lead.m.Member(3) != nil {
		t.Fatal("the node came back")
	}
}

func TestVotersAreChosenAndReplaced(t *testing.T) {
	for _, c := range []struct {
		nodes        int
		silent       uint64
		voters, want []clustermap.NodeID
		drain        clustermap.NodeID
	}{
		{nodes: 7, voters: []clustermap.NodeID{7}, want: []clustermap.NodeID{7, 1, 2, 3, 4}},
		{nodes: 3, silent: 3, voters: []clustermap.NodeID{1, 2, 3}, want: []clustermap.NodeID{1, 2, 3}},
		{nodes: 4, silent: 3, voters: []clustermap.NodeID{1, 2, 3}, want: []clustermap.NodeID{1, 2, 4}},
		{nodes: 3, voters: []clustermap.NodeID{1, 2, 9}, want: []clustermap.NodeID{1, 2, 3}},
		{nodes: 3, drain: 1, voters: []clustermap.NodeID{1, 2, 3}, want: []clustermap.NodeID{1, 2, 3}},
		{nodes: 6, drain: 1, voters: []clustermap.NodeID{1, 2, 3, 4, 5}, want: []clustermap.NodeID{2, 3, 4, 5, 6}},
	} {
		lead, voters := newTerm(c.nodes, 2), c.voters
		heard := slices.DeleteFunc([]uint64{1, 2, 3, 4, 5, 6, 7}[:c.nodes], func(id uint64) bool { return id == c.silent })
		lead.run(20, heard...)
		d := lead.m.Draft()
		if c.drain != 0 {
			var err error
			d, err = lead.drain(c.drain, heard...)
			if err != nil {
				t.Fatal(err)
			}
		}
		for range 10 {
			add, remove := lead.NextVoters(d.Map, voters)
			voters = slices.DeleteFunc(append(voters, add), func(id clustermap.NodeID) bool { return id == remove || id == 0 })
		}
		if !slices.Equal(voters, c.want) {
			t.Errorf("%+v came to %v", c, voters)
		}
	}
}

func TestNoVoterIsAddedThatCouldCostTheQuorum(t *testing.T) {
	voters := []clustermap.NodeID{1, 2, 3}
	for why, c := range map[string]struct {
		others  []uint64
		address string
		version uint64
	}{
		"a voter is silent":          {[]uint64{1, 2}, "4", 1},
		"it has a voter's address":   {[]uint64{1, 2, 3}, "3", 1},
		"it has no map, and no Raft": {[]uint64{1, 2, 3}, "4", 0},
	} {
		lead := newTerm(3, 2)
		lead.run(5, c.others...)
		d := lead.m.Draft()
		lead.Step(d, lead.now, []*peer.Report{{Version: c.version, From: identity(4, c.address)}})
		if add, _ := lead.NextVoters(d.Map, voters); add != 0 {
			t.Errorf("a node was given a vote although %s", why)
		}
	}
}

func TestAStalledLearnerIsExcludedForAWhile(t *testing.T) {
	lead := newTerm(4, 2)
	lead.run(20, 1, 2, 3)
	learns := func(primary, learner clustermap.NodeID) bool {
		return slices.ContainsFunc(lead.m.Partitions, func(p clustermap.Partition) bool { return p.Primary() == primary && p.Learner == learner })
	}
	number := slices.IndexFunc(lead.m.Partitions, func(p clustermap.Partition) bool { return p.Learner != 0 && len(p.Replicas) == 1 })
	primary, learner := lead.m.Partitions[number].Primary(), lead.m.Partitions[number].Learner
	d := lead.m.Draft()
	lead.Step(d, lead.now, []*peer.Report{{StalledLearners: []uint64{uint64(learner)}, From: &peer.Identity{Incarnation: uint64(primary)}}})
	lead.m = d.Map
	if learns(primary, learner) || lead.m.Partitions[number].Learner == 0 {
		t.Fatalf("the partition is %+v", lead.m.Partitions[number])
	}
	lead.run(10*excludeLeases, 1, 2, 3)
	if lead.m.Member(learner).Excluded {
		t.Fatal("the node is excluded for good")
	}
}

func TestALateFailureReportDropsNoBackup(t *testing.T) {
	lead := newTerm(2, 2)
	number := slices.IndexFunc(lead.m.Partitions, func(p clustermap.Partition) bool { return p.Primary() == 1 })
	changed := lead.m.Partitions[number].ChangedVersion
	for version, stays := range map[uint64]bool{changed - 1: true, changed: false} {
		d := lead.m.Draft()
		lead.Step(d, lead.now, []*peer.Report{{Version: version, FailingBackups: []uint64{2}, From: &peer.Identity{Incarnation: 1}}})
		if d.Partitions[number].Has(2) != stays {
			t.Errorf("after a report of version %d, the partition is %+v", version, d.Partitions[number])
		}
	}
}
