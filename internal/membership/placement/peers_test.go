package placement_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// peerCounts returns how many nodes each node shares a partition with.
func peerCounts(m *clustermap.Map) map[clustermap.NodeID]int {
	pairs, counts := map[[2]clustermap.NodeID]bool{}, map[clustermap.NodeID]int{}
	for _, p := range m.Partitions {
		for _, a := range p.Replicas {
			for _, b := range p.Replicas {
				if pair := [2]clustermap.NodeID{a, b}; a != b && !pairs[pair] {
					pairs[pair] = true
					counts[a]++
				}
			}
		}
	}
	return counts
}

// wantFewPeers checks the limit that the manual states: 16 for each backup, and more in proportion for a fuller node.
func wantFewPeers(t failer, m *clustermap.Map) {
	replicas, _ := loads(m)
	mean := len(m.Partitions) * m.Replicas / len(m.Members)
	for id, count := range peerCounts(m) {
		if count > 16*(m.Replicas-1)*max(replicas[id], mean)/mean {
			t.Fatalf("a node with %d replicas, where the mean is %d, has %d peers", replicas[id], mean, count)
		}
	}
}

func equalMembers(count, zones int) (members []clustermap.Member) {
	for id := range count {
		members = append(members, member(id, 100))
		members[id].Zone = fmt.Sprint(id % zones)
	}
	return members
}

// without returns the map after a node has died and been removed.
func without(m *clustermap.Map, id clustermap.NodeID) *clustermap.Map {
	d := m.Draft()
	d.RemoveMember(id)
	return d.Map
}

func TestPeersStayFewAndLoadsEvenThroughJoinsAndDeaths(t *testing.T) {
	for _, c := range []struct{ first, last, replicas, zones int }{{3, 32, 2, 1}, {64, 64, 2, 4}, {21, 36, 3, 3}} {
		random := rand.New(rand.NewPCG(1, 0))
		members := equalMembers(c.last+10, c.zones)
		m, _ := settle(t, bootstrap(members[:c.first], c.replicas, 2048))
		var copied, needed int
		var uneven float64
		for _, joiner := range members[c.first:] {
			if len(m.Members) == c.last {
				// The new node takes the place of one in its zone.
				inZone := m.MembersWhere(func(other *clustermap.Member) bool { return other.Zone == joiner.Zone })
				dead := inZone[random.IntN(len(inZone))].ID
				before, _ := loads(m)
				var count int
				m, count = settle(t, without(m, dead))
				copied, needed = copied+count, needed+before[dead]
				wantFewPeers(t, m)
			}
			var count int
			m, count = settle(t, m, joiner)
			after, _ := loads(m)
			copied, needed = copied+count, needed+after[joiner.ID]
			wantFewPeers(t, m)
			if len(m.Members)%c.zones == 0 {
				uneven = max(uneven, unevenness(m, after))
			}
		}
		peers := slices.Sorted(maps.Values(peerCounts(m)))
		t.Logf("%+v: %d to %d peers, uneven by %.1f%%, and %.2f times the least copying", c, peers[0], peers[len(peers)-1], 100*uneven, float64(copied)/float64(needed))
		if uneven > 0.05 || copied > needed*3/2 {
			t.Error("that is too much")
		}
	}
}

// scattered returns a map as an earlier release made it, which gave each node all others as peers.
func scattered(random *rand.Rand, members []clustermap.Member, replicas, partitions int) *clustermap.Map {
	d := bootstrap(members, replicas, partitions).Draft()
	for number := range d.Partitions {
		for i, index := range random.Perm(len(members))[:replicas] {
			d.Edit(number).Replicas[i] = d.Members[index].ID
		}
	}
	return d.Map
}

func TestANewNodeIsFilledAlthoughAllOthersHaveTheMostPeers(t *testing.T) {
	for _, c := range []struct{ nodes, replicas int }{{30, 3}, {40, 3}, {64, 3}, {50, 4}} {
		members := equalMembers(c.nodes+1, 1)
		m, _ := settle(t, scattered(rand.New(rand.NewPCG(1, 0)), members[1:], c.replicas, 4096))
		m, _ = settle(t, m, members[0])
		wantFewPeers(t, m)
		replicas, _ := loads(m)
		if worst := unevenness(m, replicas); worst > 0.11 {
			t.Errorf("%+v: a node is %.0f%% off the mean, and the new one has %d replicas", c, 100*worst, replicas[members[0].ID])
		}
	}
}

func TestAClusterWithScatteredReplicasShedsPeers(t *testing.T) {
	m, copied := settle(t, scattered(rand.New(rand.NewPCG(1, 0)), equalMembers(40, 1), 2, 2048))
	wantFewPeers(t, m)
	replicas, _ := loads(m)
	t.Logf("%d of 4096 replicas were copied", copied)
	if worst := unevenness(m, replicas); worst > 0.05 {
		t.Errorf("a node is %.0f%% off the mean", 100*worst)
	}
}

// The leader grants no lease while it plans. Without zones no search is in vain, and the other rows should not take much longer.
func BenchmarkPlanOfAThousandNodes(b *testing.B) {
	for name, zoneOf := range map[string]func(int) string{
		"no zones":          func(int) string { return "" },
		"one zone":          func(int) string { return "a" },
		"two unequal zones": func(id int) string { return fmt.Sprint(id%5 < 2) },
	} {
		b.Run(name, func(b *testing.B) {
			members := equalMembers(1000, 1)
			for id := range members {
				members[id].Zone = zoneOf(id)
			}
			m := bootstrap(members, 2, 16384)
			for b.Loop() {
				placement.Plan(m.Draft(), nil)
			}
		})
	}
}

func TestTheOnlyNodeOfAZoneMayHaveAllOthersAsPeers(t *testing.T) {
	members := equalMembers(41, 1)
	members[0].Zone = "alone"
	m, _ := settle(t, bootstrap(members[:30], 2, 1000), members[30:]...)
	replicas, _ := loads(m)
	for _, other := range members[1:] {
		if replicas[other.ID] != 25 {
			t.Fatalf("the nodes have %v", replicas)
		}
	}
}

func TestAnyLargeClusterSettlesWithFewPeers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		members := equalMembers(rapid.IntRange(14, 45).Draw(t, "nodes"), 1)
		zones, largest := rapid.IntRange(1, 4).Draw(t, "zones"), rapid.Uint64Range(1, 8).Draw(t, "largest")
		for i := range members {
			members[i].Zone, members[i].Capacity = fmt.Sprint(random.IntN(zones)), 1+random.Uint64N(largest)
		}
		first := rapid.IntRange(3, len(members)).Draw(t, "bootstrappers")
		m, _ := settle(t, bootstrap(members[:first], rapid.IntRange(2, 3).Draw(t, "replicas"), 256))
		for some := range slices.Chunk(members[first:], 8) {
			m, _ = settle(t, m, some...)
		}
		m, _ = settle(t, without(m, members[0].ID))
		wantFewPeers(t, m)
	})
}
