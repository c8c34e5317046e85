package server_test

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// gatedNode has a disk that does nothing while the gate is locked.
type gatedNode struct {
	*server.Node
	gate *sync.RWMutex
}

// steadyLease is for tests in which no election can succeed. A leader steps down if it stalls for a fifth of it.
const steadyLease = 3 * time.Second

// startGated returns the nodes of a settled cluster, with the leader first.
func startGated(t *testing.T, count int, lease time.Duration) (nodes []gatedNode) {
	config := server.Config{Memory: 4 << 20, DataDir: "/data", BootstrapExpect: count, Partitions: 16, Lease: lease}
	for range count {
		gate := new(sync.RWMutex)
		files := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(errorfs.Op) error {
			gate.RLock()
			defer gate.RUnlock()
			return nil
		}))
		nodes = append(nodes, gatedNode{testutil.Shm.Start(t, config.OnFiles(files)), gate})
		config.Join = []string{nodes[0].Addr()}
	}
	leader := leaderOf(testutil.AwaitCluster(t, nodes[0].Addr(), func(s *proto.StatusResponse) bool { return testutil.Settled(count)(s) && leaderOf(s) != "" }))
	i := slices.IndexFunc(nodes, func(node gatedNode) bool { return node.Addr() == leader })
	nodes[0], nodes[i] = nodes[i], nodes[0]
	return nodes
}

func leaderOf(s *proto.StatusResponse) string {
	for _, node := range s.GetNodes() {
		if node.GetLeader() {
			return node.GetAddress()
		}
	}
	return ""
}

// changeMap sends an admin command, whose result comes on the channel.
func changeMap(t *testing.T, address string) <-chan error {
	result := make(chan error, 1)
	go func() {
		change := &proto.PolicyChange{Prefix: []byte("p/"), Mode: new("cache")}
		_, err := control.Call(t.Context(), address, proto.NodeClient.Admin, &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: change})
		result <- err
	}()
	return result
}

// Of two voters, each must sync a change of the map.
func TestLeasesAreRenewedWhileAChangeOfTheMapWaitsForADisk(t *testing.T) {
	nodes := startGated(t, 2, steadyLease)
	leader := nodes[0].Addr()
	before := testutil.MapOf(t, leader)
	nodes[1].gate.Lock()
	result := changeMap(t, leader)
	time.Sleep(before.Lease * 3 / 2)
	answer, err := control.Call(t.Context(), leader, proto.NodeClient.Map, control.NewMapRequest(0, 0))
	during := testutil.MapOf(t, leader)
	nodes[1].gate.Unlock()

	testutil.Must(t, err)
	if !answer.GetLeased() || during.Version != before.Version {
		t.Errorf("with the disk stopped, the lease held: %v, and the map went from version %d to %d", answer.GetLeased(), before.Version, during.Version)
	}
	testutil.Must(t, <-result)
	testutil.AwaitCluster(t, leader, testutil.Settled(2))
}

func TestALeaderWhoseDiskHangsIsReplaced(t *testing.T) {
	nodes := startGated(t, 3, 0)
	hung, other := nodes[0], nodes[1].Addr()
	hung.gate.Lock()
	release := sync.OnceFunc(hung.gate.Unlock)
	defer release()
	changeMap(t, hung.Addr())
	testutil.AwaitCluster(t, other, func(s *proto.StatusResponse) bool { return leaderOf(s) != "" && leaderOf(s) != hung.Addr() })
	testutil.Must(t, <-changeMap(t, other))
	release()
	testutil.AwaitCluster(t, other, testutil.Settled(3))
}

func TestALeaderWhoseDiskHangsStaysIfNobodyCanReplaceIt(t *testing.T) {
	nodes := startGated(t, 3, steadyLease)
	leader, other := nodes[0], nodes[1].Addr()
	leader.gate.Lock()
	defer leader.gate.Unlock()
	// The change that marks this node down waits for the leader's disk.
	testutil.Must(t, nodes[2].Close())
	time.Sleep(5 * steadyLease)
	answer, err := control.Call(t.Context(), other, proto.NodeClient.Map, control.NewMapRequest(0, 0))
	testutil.Must(t, err)
	if !answer.GetLeased() {
		t.Error("the leases have ended")
	}
}
