package monitor

import (
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// Each case changes a healthy cluster of four voters, of which the first two are the replicas of the only partition.
func TestOnlyWhatNeedsAnOperatorIsAProblem(t *testing.T) {
	type nodes = []*proto.NodeStatus
	for name, test := range map[string]struct {
		change func(*clustermap.Map, nodes)
		// state is that of the last node, and problem is a part of one.
		health, state, problem string
	}{
		"a stopped node": {func(m *clustermap.Map, _ nodes) {
			m.Members[3].Down, m.Members[3].Leaving = true, true
		}, "healthy", "stopped", ""},
		"a node that died while it handed over": {func(m *clustermap.Map, _ nodes) {
			m.Members[3].Down, m.Members[3].Leaving = true, true
			m.Partitions[0].Replicas[1] = 4
		}, "degraded", "down", "d is down"},
		"a node whose keys fit nowhere": {func(m *clustermap.Map, _ nodes) {
			m.Members[3].Leaving, m.Members[3].DrainBlocked = true, true
		}, "degraded", "leaving", "no room for its keys"},
		"a full node that nothing waits for": {func(m *clustermap.Map, _ nodes) {
			m.Members[3].Excluded = true
		}, "healthy", "up", ""},
		"a full node and a missing replica": {func(m *clustermap.Map, _ nodes) {
			m.Members[3].Excluded, m.Replicas = true, 3
		}, "degraded", "up", "d cannot take partitions"},
		"a full node and a drain": {func(m *clustermap.Map, _ nodes) {
			m.Members[3].Excluded, m.Members[0].Draining = true, true
		}, "degraded", "up", "d cannot take partitions"},
		"damage that was repaired": {func(_ *clustermap.Map, n nodes) {
			n[0].Disk = &proto.DiskStatus{DamagedReads: 1}
		}, "healthy", "up", ""},
		"damage that cost a key": {func(_ *clustermap.Map, n nodes) {
			n[0].Disk, n[0].LostKeys = &proto.DiskStatus{DamagedReads: 1}, 1
		}, "data lost", "up", "a has found damage"},
		"lost keys on two nodes": {func(_ *clustermap.Map, n nodes) {
			n[0].LostKeys, n[1].LostKeys = 2, 3
		}, "data lost", "up", "5 keys have lost their latest values; write them again"},
	} {
		m := &clustermap.Map{Replicas: 2, Partitions: []clustermap.Partition{{Replicas: []clustermap.NodeID{1, 2}}}}
		var statuses nodes
		for i, address := range []string{"a", "b", "c", "d"} {
			id := clustermap.NodeID(i + 1)
			m.Members = append(m.Members, clustermap.Member{ID: id, Address: address, Voter: true})
			statuses = append(statuses, &proto.NodeStatus{Incarnation: id.String(), Version: "1", Leased: true})
		}
		test.change(m, statuses)
		got := Assess(m, statuses, nil)
		if got.GetHealth() != test.health || statuses[3].GetState() != test.state || !strings.Contains(strings.Join(got.GetProblems(), "\n"), test.problem) {
			t.Errorf("with %s, the last node is %s and the cluster is %v", name, statuses[3].GetState(), got)
		}
	}
}
