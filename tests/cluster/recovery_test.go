package cluster

import (
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/disks"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// slowBackfill is so slow that no test lasts long enough to backfill all that fill stores.
const slowBackfill = "--copy-rate=16KiB"

func addressesOf(nodes ...testutil.Node) (addresses []string) {
	for _, node := range nodes {
		addresses = append(addresses, node.Addr)
	}
	return addresses
}

// awaitOnly waits until these nodes have leases, and the cluster has given all others up as down or stopped.
func awaitOnly(t *testing.T, nodes ...testutil.Node) *proto.StatusResponse {
	t.Helper()
	want := slices.Sorted(slices.Values(addressesOf(nodes...)))
	return testutil.AwaitCluster(t, nodes[0].Addr, func(s *proto.StatusResponse) bool {
		var leased []string
		for _, node := range s.GetNodes() {
			if node.GetState() == "up" && node.GetLeased() {
				leased = append(leased, node.GetAddress())
			} else if node.GetState() != "down" && node.GetState() != "stopped" {
				return false
			}
		}
		slices.Sort(leased)
		return slices.Equal(leased, want)
	})
}

// acceptAnyLoss does what the status asks of an operator, once only these nodes are left.
func acceptAnyLoss(t *testing.T, nodes ...testutil.Node) {
	t.Helper()
	if health("data lost")(awaitOnly(t, nodes...)) {
		rdram(t, 0, "accept-loss --addr "+nodes[0].Addr)
	}
	testutil.AwaitCluster(t, nodes[0].Addr, func(s *proto.StatusResponse) bool { return health("healthy")(s) || health("degraded")(s) })
}

func stopCleanly(t *testing.T, nodes ...testutil.Node) {
	t.Helper()
	for _, node := range nodes {
		node.Signal(syscall.SIGTERM)
	}
	for _, node := range nodes {
		must(t, node.Wait())
	}
}

func TestAPausedNodeKeepsItsCopiesForTheLossOfAnotherDisk(t *testing.T) {
	cluster := serveDurable(t, slowBackfill)
	nodes, c := cluster.Nodes, testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 3000)
	must(t, c.Flush(t.Context()))
	cluster.AwaitSettled(3)
	nodes[0].Freeze()
	awaitOnly(t, nodes[1], nodes[2])
	nodes[0].Resume()
	awaitOnly(t, nodes...)

	nodes[1].Kill()
	must(t, os.RemoveAll(cluster.Folder(1)))
	acceptAnyLoss(t, nodes[0], nodes[2])
	wantFilled(t, testutil.Shm.Dial(t, nodes[0].Addr), written)
}

func TestANodeThatReturnsIsSentOnlyWhatItMissed(t *testing.T) {
	cluster := serveDurable(t, "--replicas=3")
	c := testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 3000)
	must(t, c.Flush(t.Context()))
	cluster.AwaitSettled(3)
	cluster.Nodes[0].Kill()
	awaitOnly(t, cluster.Nodes[1:]...)
	copy(written, fill(t, c, 30))
	must(t, c.Delete(t.Context(), key(2999)))

	cluster.Restart(0)
	status := cluster.Await(func(s *proto.StatusResponse) bool {
		return testutil.Settled(3)(s) && !slices.ContainsFunc(s.GetNodes(), func(node *proto.NodeStatus) bool { return node.GetKeys() != 2999 })
	})
	// The values take 6 MB, of which it has missed 0.1.
	if bytes := copied(status); bytes < 100_000 || bytes > 600_000 {
		t.Errorf("%d bytes were copied", bytes)
	}
	wantFilled(t, c, written[:2999])
	_, err := c.Stat(t.Context(), key(2999))
	wantError(t, err, kvstore.ErrNotFound)
}

// The last to stop has been handed everything, so its disk is the worst to lose.
func TestNodesThatStopInTurnLeaveTwoCopies(t *testing.T) {
	cluster := serveDurable(t)
	c := testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 500)
	must(t, c.Flush(t.Context()))
	stopCleanly(t, cluster.Nodes[0])
	cluster.AwaitSettled(2)
	stopCleanly(t, cluster.Nodes[1])
	stopCleanly(t, cluster.Nodes[2])

	must(t, os.RemoveAll(cluster.Folder(2)))
	cluster.Restart(0)
	cluster.Restart(1)
	acceptAnyLoss(t, cluster.Nodes[:2]...)
	wantFilled(t, testutil.Shm.Dial(t, cluster.Nodes[0].Addr), written)
}

func TestWritesToALastReplicaOutlastItsCrash(t *testing.T) {
	cluster := serveDurable(t, slowBackfill)
	c := testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 3000)
	must(t, c.Flush(t.Context()))
	cluster.AwaitSettled(3)
	cluster.Nodes[0].Kill()
	if status := awaitOnly(t, cluster.Nodes[1:]...); status.GetCluster().GetUnderReplicatedPartitions() == 0 {
		t.Fatalf("no partition has only one replica: %v", status.GetCluster())
	}
	copy(written, fill(t, c, 400))
	cluster.Nodes[1].Kill()

	cluster.Restart(1)
	awaitOnly(t, cluster.Nodes[1:]...)
	cluster.Await(health("degraded"))
	wantFilled(t, c, written)
	must(t, c.Flush(t.Context()))
	rdram(t, 0, "flush --addr "+cluster.Addr())
}

func TestANodeOnASnapshotOfItsFolderCatchesUp(t *testing.T) {
	// The snapshot of a running node names the incarnation that the map has, so it looks current.
	whileRunning := func(t *testing.T, cluster *testutil.Cluster) func() {
		cluster.Nodes[0].Freeze()
		defer cluster.Nodes[0].Resume()
		return disks.Snapshot(t, cluster.Folder(0))
	}
	whileStopped := func(t *testing.T, cluster *testutil.Cluster) func() {
		stopCleanly(t, cluster.Nodes...)
		defer restartAll(cluster)
		return disks.Snapshot(t, cluster.Folder(0))
	}
	for name, test := range map[string]struct {
		take      func(*testing.T, *testutil.Cluster) (rollBack func())
		restarted []int
	}{
		"it restarts alone":                    {whileRunning, []int{0}},
		"all restart":                          {whileRunning, []int{0, 1, 2}},
		"all restart, and it had been stopped": {whileStopped, []int{0, 1, 2}},
	} {
		t.Run(name, func(t *testing.T) {
			cluster := serveDurable(t)
			c := testutil.Shm.Dial(t, cluster.Addr())
			fill(t, c, 300)
			must(t, c.Flush(t.Context()))
			rollBack := test.take(t, cluster)
			written := fill(t, c, 200)
			must(t, c.DeleteRange(t.Context(), key(200), key(300)))
			must(t, c.Flush(t.Context()))

			for _, i := range test.restarted {
				cluster.Nodes[i].Kill()
			}
			rollBack()
			cluster.Restart(test.restarted...)
			awaitOnly(t, cluster.Nodes...)
			cluster.AwaitSettled(3)
			wantFilled(t, testutil.Shm.Dial(t, cluster.Addr()), written)
			cluster.Await(func(s *proto.StatusResponse) bool { return s.GetCluster().GetKeys() == 200 && replicasAgree(s) })
		})
	}
}

// Node 1 is away while the others write, and node 0 is then rolled back. Those two are a majority that knows nothing of the writes.
func TestANodeWithAHistoryThatTheMajorityLacksIsNotOverwritten(t *testing.T) {
	cluster := serveDurable(t)
	c := testutil.Shm.Dial(t, cluster.Addr())
	cluster.Nodes[0].Freeze()
	cluster.Nodes[1].Kill()
	rollBack := disks.Snapshot(t, cluster.Folder(0))
	cluster.Nodes[0].Resume()
	cluster.Await(downAt(cluster.Nodes[1].Addr))
	written := fill(t, c, 200)
	must(t, c.Flush(t.Context()))
	killAll(cluster)
	rollBack()
	cluster.Restart(0, 1)
	cluster.Await(downAt(cluster.Nodes[2].Addr))

	cluster.Restart(2)
	cluster.Await(func(s *proto.StatusResponse) bool {
		problems := strings.Join(s.GetCluster().GetProblems(), "")
		return health("no quorum")(s) && strings.Contains(problems, "different histories") && strings.Contains(problems, `"`+cluster.Nodes[2].Addr+`"`)
	})
	cluster.Nodes[0].Kill()
	cluster.Nodes[1].Kill()
	rdram(t, 0, "accept-loss --without-quorum --addr "+cluster.Nodes[2].Addr)
	wantFilled(t, testutil.Shm.Dial(t, cluster.Nodes[2].Addr), written)
}

func TestAnOpenClientRefusesANodeThatReturnsWithoutItsKeys(t *testing.T) {
	outsideVM(t)
	for _, name := range []string{"an empty folder", "an older copy"} {
		t.Run(name, func(t *testing.T) {
			folder, other := t.TempDir(), t.TempDir()
			node := testutil.Shm.Serve(t, few, "--data-dir", folder)
			c := testutil.Shm.Dial(t, node.Addr)
			must(t, c.Flush(t.Context()))
			if name == "an older copy" {
				node.Freeze()
				must(t, os.CopyFS(other, os.DirFS(folder)))
				node.Resume()
			}
			written := fill(t, c, 10)
			must(t, c.Flush(t.Context()))
			node.Kill()

			testutil.Shm.Serve(t, few, "--data-dir", other, "--listen", node.Addr)
			// An error that is given only once would let a retry take the key for missing.
			for range 2 {
				_, _, err := c.Get(t.Context(), written[0].Key)
				wantError(t, err, kvstore.ErrDataLost)
				wantError(t, c.Flush(t.Context()), kvstore.ErrDataLost)
			}
		})
	}
}

// The three replicas of the only partition die in turn, with a write before each death. The two
// other nodes keep the quorum meanwhile, and get new writes, but never a complete copy.
func TestAcceptingALossTakesTheNewestOlderCopy(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeDurableCluster(t, 5, "--partitions=1", "--replicas=3", slowBackfill)
	cluster.Await(func(s *proto.StatusResponse) bool {
		return !slices.ContainsFunc(s.GetNodes(), func(node *proto.NodeStatus) bool { return !node.GetVoter() })
	})
	c, m := testutil.Shm.Dial(t, cluster.Addr()), testutil.MapOf(t, cluster.Nodes[0].Addr)
	written := fill(t, c, 1000)
	var replicas []int
	alive := slices.Clone(cluster.Nodes)
	for i, id := range m.Partitions[0].Replicas {
		awaitOnly(t, alive...)
		_, err := c.Put(t.Context(), "changing", pattern.New(uint64(i+1), 100))
		must(t, err)
		must(t, c.Flush(t.Context()))
		isReplica := func(node testutil.Node) bool { return node.Addr == m.Member(id).Address }
		replicas = append(replicas, slices.IndexFunc(cluster.Nodes, isReplica))
		cluster.Nodes[replicas[i]].Kill()
		alive = slices.DeleteFunc(alive, isReplica)
	}
	for _, i := range replicas[:2] {
		cluster.Restart(i)
		alive = append(alive, cluster.Nodes[i])
	}
	awaitOnly(t, alive...)
	addresses := strings.Join(addressesOf(alive...), ",")
	c = testutil.Shm.Dial(t, addresses)
	_, _, err := c.Get(t.Context(), "changing")
	wantError(t, err, kvstore.ErrDataLost)
	rdram(t, 1, "flush --addr "+addresses, "data lost")

	rdram(t, 0, "accept-loss --addr "+addresses, "0 partitions were lost", "1 partitions now have the older copy of "+cluster.Nodes[replicas[1]].Addr)
	testutil.AwaitCluster(t, addresses, health("degraded"))
	if value, _, err := c.Get(t.Context(), "changing"); pattern.Identify(value) != 2 {
		t.Errorf("the key has write %d, not the second: %v", pattern.Identify(value), err)
	}
	wantFilled(t, c, written)
}
