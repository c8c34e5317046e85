package placement_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

type failer interface{ Fatalf(string, ...any) }

func member(id int, capacity uint64) clustermap.Member {
	return clustermap.Member{ID: clustermap.NodeID(id + 1), Host: fmt.Sprint(id), Capacity: capacity}
}

func bootstrap(members []clustermap.Member, replicas, partitions int) *clustermap.Map {
	return coordinator.Bootstrap(clustermap.Map{Replicas: replicas, Lease: time.Second}, members, partitions)
}

// settle changes members, carries out every move, and returns how many replicas were copied.
func settle(t failer, m *clustermap.Map, changed ...clustermap.Member) (_ *clustermap.Map, copied int) {
	d := m.Draft()
	for _, member := range changed {
		d.SetMember(member)
	}
	for range 1000 {
		placement.Plan(d, nil)
		if !d.Changed() {
			return d.Map, copied
		}
		d = d.Draft()
		for number, p := range d.Partitions {
			if p.Successor != 0 {
				d.Promote(number, p.Successor)
			} else if p.Learner != 0 {
				p := d.Edit(number)
				p.Replicas = append(p.Replicas, p.Learner)
				p.Learner, p.LearnerSince = 0, 0
				copied++
			}
		}
	}
	t.Fatalf("the map never settled")
	return nil, 0
}

func loads(m *clustermap.Map) (replicas, primaries map[clustermap.NodeID]int) {
	replicas, primaries = map[clustermap.NodeID]int{}, map[clustermap.NodeID]int{}
	for _, p := range m.Partitions {
		primaries[p.Primary()]++
		for _, id := range p.Replicas {
			replicas[id]++
		}
	}
	return replicas, primaries
}

// unevenness returns how far the fullest or emptiest node is from the mean, as a fraction of it.
func unevenness(m *clustermap.Map, counts map[clustermap.NodeID]int) (worst float64) {
	var capacity, total float64
	for _, member := range m.Members {
		capacity, total = capacity+float64(member.Capacity), total+float64(counts[member.ID])
	}
	for _, member := range m.Members {
		worst = max(worst, math.Abs(float64(counts[member.ID])/float64(member.Capacity)/(total/capacity)-1))
	}
	return worst
}

func TestAThousandUnequalNodesFillEvenly(t *testing.T) {
	const seed = 1
	random := rand.New(rand.NewPCG(seed, 0))
	var members []clustermap.Member
	for id := range 1000 {
		members = append(members, member(id, 64<<30+random.Uint64N(448<<30)))
		members[id].Zone = fmt.Sprint(id % 10)
	}
	m, _ := settle(t, bootstrap(members[:900], 2, 32768), members[900:]...)
	// Real keys, so that the hash counts too.
	keys := map[clustermap.NodeID]int{}
	for i := range 4_000_000 {
		for _, id := range m.Partitions[m.PartitionOf(fmt.Sprint("array/c/", i))].Replicas {
			keys[id]++
		}
	}
	replicas, _ := loads(m)
	t.Logf("uneven by %.1f%% in partitions and %.1f%% in keys; the map is %d bytes", 100*unevenness(m, replicas), 100*unevenness(m, keys), len(m.Encode(0)))
	if worst := unevenness(m, keys); worst > 0.15 {
		t.Errorf("a node is %.0f%% off the mean", 100*worst)
	}
}

func TestAJoinMovesOnlyWhatTheNewNodeGets(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var members []clustermap.Member
		replicas := rapid.IntRange(1, 3).Draw(t, "replicas")
		for id := range rapid.IntRange(2*replicas+1, 12).Draw(t, "nodes") {
			members = append(members, member(id, rapid.Uint64Range(100, 200).Draw(t, "capacity")))
		}
		before, _ := settle(t, bootstrap(members[1:], replicas, 512))
		after, copied := settle(t, before, members[0])
		counts, primaries := loads(after)
		if least := counts[members[0].ID]; float64(copied) > 1.05*float64(least) || unevenness(after, counts) > 0.05 || unevenness(after, primaries) > 0.15 {
			t.Fatalf("%d replicas moved where %d had to; the nodes have %v and lead %v", copied, least, counts, primaries)
		}
	})
}

func TestReplicasAreSpreadAndDrainedWhateverTheMembers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var members []clustermap.Member
		for id := range rapid.IntRange(1, 9).Draw(t, "nodes") {
			m := member(id, rapid.Uint64Range(1, 1000).Draw(t, "capacity"))
			host := rapid.IntRange(0, 5).Draw(t, "host")
			m.Host, m.Zone, m.Draining = fmt.Sprint(host), fmt.Sprint(host/2), id > 0 && rapid.IntRange(0, 3).Draw(t, "draining") == 0
			members = append(members, m)
		}
		first := slices.Clone(members[:rapid.IntRange(1, len(members)).Draw(t, "bootstrappers")])
		for i := range first {
			first[i].Draining = false
		}
		m, _ := settle(t, bootstrap(first, rapid.IntRange(1, 3).Draw(t, "replicas"), 32), members...)
		distinct := func(keep func(clustermap.Member) bool) (counts [3]int) {
			zones, hosts := map[string]bool{}, map[string]bool{}
			for _, member := range m.Members {
				if keep(member) {
					zones[member.Zone], hosts[member.Host] = true, true
					counts[2]++
				}
			}
			return [3]int{min(len(zones), m.Replicas), min(len(hosts), m.Replicas), min(counts[2], m.Replicas)}
		}
		possible := distinct(func(member clustermap.Member) bool { return member.Eligible() })
		for _, p := range m.Partitions {
			got := distinct(func(member clustermap.Member) bool { return member.Eligible() && p.Has(member.ID) })
			if got != possible || len(p.Replicas) != possible[2] || p.Moving() {
				t.Fatalf("%+v spans %v zones, hosts and nodes, of a possible %v", p, got, possible)
			}
		}
	})
}

// Partition 0 lacks a replica, and is on node 3 alone. The others are on nodes 1 and 2.
func TestAFullNodeMakesRoomForAMissingReplica(t *testing.T) {
	for name, c := range map[string]struct {
		free  [3]float64
		moves int
	}{
		"only its replica has room":      {[3]float64{0, 10, 90}, 4},
		"another node can take it":       {[3]float64{0, 50, 90}, 0},
		"its replica is as full as they": {[3]float64{0, 10, 20}, 0},
	} {
		d := bootstrap([]clustermap.Member{member(0, 1), member(1, 1), member(2, 1)}, 2, 10).Draft()
		for number := range d.Partitions {
			d.Edit(number).Replicas = []clustermap.NodeID{1, 2}
		}
		d.Edit(0).Replicas = []clustermap.NodeID{3}
		rooms := map[clustermap.NodeID]placement.Space{}
		for i, free := range c.free {
			rooms[clustermap.NodeID(i+1)] = placement.Space{Capacity: 1000, Free: free}
		}
		// The second call finds the first one's moves under way.
		placement.MakeRoom(d, rooms, 10)
		placement.MakeRoom(d, rooms, 10)
		moving := slices.DeleteFunc(slices.Clone(d.Partitions), func(p clustermap.Partition) bool { return !p.Moving() })
		if len(moving) != c.moves || slices.ContainsFunc(moving, func(p clustermap.Partition) bool { return p.Learner != 3 || p.Outgoing != 2 }) {
			t.Errorf("when %s, these move: %+v", name, moving)
		}
	}
}
