package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// downAt accepts a cluster with a quorum, in which the node at an address is down and nothing moves.
func downAt(address string) func(*proto.StatusResponse) bool {
	return func(s *proto.StatusResponse) bool {
		c := s.GetCluster()
		down := slices.ContainsFunc(s.GetNodes(), func(n *proto.NodeStatus) bool { return n.GetAddress() == address && n.GetState() == "down" })
		return down && c.GetHealth() == "degraded" && c.GetUnderReplicatedPartitions()+c.GetMovingPartitions() == 0
	}
}

func wantFirstEra(t *testing.T, address string) {
	t.Helper()
	if era := testutil.MapOf(t, address).Era(); era != 0 {
		t.Errorf("the quorum was replaced by that of era %d", era)
	}
}

func wantOneEra(t *testing.T, nodes []testutil.Node) {
	t.Helper()
	want := testutil.MapOf(t, nodes[0].Addr).Era()
	for _, node := range nodes {
		if era := testutil.MapOf(t, node.Addr).Era(); era != want || era == 0 {
			t.Errorf("%s is in era %d, and %s in %d", node.Addr, era, nodes[0].Addr, want)
		}
	}
}

func TestWithOneNodeDownASecondCrashesAndReturns(t *testing.T) {
	cluster := serveDurable(t)
	c := testutil.Shm.Dial(t, cluster.Addr())
	cluster.Nodes[2].Kill()
	cluster.Await(downAt(cluster.Nodes[2].Addr))
	written := fill(t, c, 400)
	cluster.Nodes[1].Kill()
	cluster.Await(health("no quorum"))
	cluster.Restart(1)
	cluster.Await(downAt(cluster.Nodes[2].Addr))
	wantFilled(t, c, written)
	wantFirstEra(t, cluster.Nodes[1].Addr)
}

func TestAnyMajorityOfFoldersRestartsAlone(t *testing.T) {
	cluster := serveDurable(t)
	c := testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 200)
	must(t, c.Flush(t.Context()))
	for missing := range 3 {
		killAll(cluster)
		cluster.Restart((missing + 1) % 3)
		cluster.Restart((missing + 2) % 3)
		cluster.Await(downAt(cluster.Nodes[missing].Addr))
		wantFilled(t, c, written)
		cluster.Restart(missing)
		cluster.AwaitSettled(3)
		must(t, c.Flush(t.Context()))
	}
	wantFirstEra(t, cluster.Nodes[0].Addr)
}

// The last node to stop stays away.
func TestFoldersKeepTheirVotesThroughAStaggeredStop(t *testing.T) {
	cluster := serveDurable(t)
	for _, node := range cluster.Nodes {
		node.Signal(syscall.SIGTERM)
		must(t, node.Wait())
	}
	cluster.Restart(0)
	cluster.Restart(1)
	cluster.Await(func(s *proto.StatusResponse) bool {
		return slices.ContainsFunc(s.GetNodes(), (*proto.NodeStatus).GetLeased)
	})
	cluster.Restart(2)
	cluster.AwaitSettled(3)
	wantFirstEra(t, cluster.Nodes[0].Addr)
}

func TestAVoterOnASnapshotOfItsFolderCatchesUp(t *testing.T) {
	cluster := serveDurable(t)
	c, snapshot := testutil.Shm.Dial(t, cluster.Addr()), t.TempDir()+"/snapshot"
	fill(t, c, 200)
	must(t, c.Flush(t.Context()))
	cluster.Nodes[0].Kill()
	must(t, os.CopyFS(snapshot, os.DirFS(cluster.Folder(0))))
	cluster.Restart(0)
	cluster.AwaitSettled(3)
	written := fill(t, c, 200)
	must(t, c.Flush(t.Context()))

	cluster.Nodes[0].Kill()
	must(t, os.RemoveAll(cluster.Folder(0)))
	must(t, os.Rename(snapshot, cluster.Folder(0)))
	cluster.Restart(0)
	cluster.AwaitSettled(3)
	wantFilled(t, c, written)

	// From now on, no change of the map can be committed without the restored node's vote.
	cluster.Nodes[1].Kill()
	cluster.Await(downAt(cluster.Nodes[1].Addr))
	wantFilled(t, c, written)
	wantFirstEra(t, cluster.Nodes[0].Addr)
}

// Each of three nodes has room for 16 MiB, and holds about 12.
func TestANodeWhoseKeysCannotFitStopsOnlyIfItHasAFolder(t *testing.T) {
	outsideVM(t)
	stopFirst := func(t *testing.T, cluster *testutil.Cluster) {
		c := testutil.Shm.Dial(t, cluster.Addr())
		for i := range 288 {
			_, err := c.Put(t.Context(), key(i), make([]byte, 64<<10))
			must(t, err)
		}
		// A node gets a new map with its lease. So once each has had two, it has reported its room since the last put.
		for _, prefix := range []string{"a/", "b/"} {
			testutil.SetPolicy(t, cluster.Nodes[0].Addr, &proto.PolicyChange{Prefix: []byte(prefix)})
		}
		cluster.Nodes[0].Signal(syscall.SIGTERM)
	}
	t.Run("memory", func(t *testing.T) {
		cluster := testutil.Shm.ServeCluster(t, 3, few, "--memory=16MiB")
		stopFirst(t, cluster)
		node := cluster.Nodes[0]
		testutil.Await(t, "the warning", func() bool { return strings.Contains(node.Log(), "cannot fit") })
		_, err := testutil.Shm.Dial(t, node.Addr).Put(t.Context(), testutil.KeyOn(t, testutil.MapOf(t, node.Addr), node.Addr), nil)
		must(t, err)
		cluster.Add()
		must(t, node.Wait())
		if count := strings.Count(node.Log(), "cannot fit"); count != 1 {
			t.Errorf("it warned %d times", count)
		}
	})
	t.Run("folder", func(t *testing.T) {
		cluster := testutil.Shm.ServeDurableCluster(t, 3, few, "--memory=4MiB", "--disk=16MiB")
		stopFirst(t, cluster)
		must(t, cluster.Nodes[0].Wait())
		if log := cluster.Nodes[0].Log(); !strings.Contains(log, "stay in its data folder") {
			t.Errorf("it wrote:\n%s", log)
		}
	})
}

func TestADrainedFolderOfThreeCanBeRemoved(t *testing.T) {
	cluster := serveDurable(t)
	at := " --addr " + cluster.Addr()
	rdram(t, 0, "drain "+cluster.Nodes[0].Addr+at)
	rdram(t, 0, "remove "+cluster.Nodes[0].Addr+at)
	must(t, cluster.Nodes[0].Wait())
	cluster.AwaitSettled(2)
}

// A node that still has a lease after twice the length of a lease must have renewed it meanwhile.
func TestRenewalsWriteNothingToDisk(t *testing.T) {
	cluster := serveDurable(t)
	lease := testutil.MapOf(t, cluster.Nodes[0].Addr).Lease
	describe := func() string {
		return describeFolder(t, cluster.Folder(0)) + describeFolder(t, cluster.Folder(1)) + describeFolder(t, cluster.Folder(2))
	}
	testutil.Await(t, "renewals during which no folder changes", func() bool {
		before := describe()
		time.Sleep(2 * lease)
		cluster.AwaitSettled(3)
		return describe() == before
	})
}

// Contacting the removed addresses is how the two sides of a cut find each other again. After the survivor restarts,
// only its data folder has those addresses.
func TestAForcedQuorumGreetsTheAddressesThatItRemoved(t *testing.T) {
	cluster := serveDurable(t, "--replicas=1")
	killAll(cluster)
	serveSurvivor := func() testutil.Node { return testutil.Shm.Serve(t, "--memory=2MiB", "--data-dir", cluster.Folder(0)) }
	survivor := serveSurvivor()
	rdram(t, 0, "accept-loss --without-quorum --addr "+survivor.Addr)
	alone := func(s *proto.StatusResponse) bool { return testutil.Settled(1)(s) && len(s.GetNodes()) == 1 }
	testutil.AwaitCluster(t, survivor.Addr, alone)
	survivor.Signal(syscall.SIGTERM)
	must(t, survivor.Wait())
	survivor = serveSurvivor()
	testutil.AwaitCluster(t, survivor.Addr, alone)

	testutil.Shm.Serve(t, "--listen", cluster.Nodes[1].Addr, "--bootstrap-expect=2")
	testutil.AwaitCluster(t, survivor.Addr, testutil.Settled(2))
}

func TestAFirstNodeCannotBootstrapAnotherCluster(t *testing.T) {
	outsideVM(t)
	address, state := freeAddress(t), t.TempDir()
	serveFirst := func() testutil.Node {
		command := testutil.Shm.ServeCommand(t, few, "--replicas=2", "--listen", address)
		command.Env = append(command.Env, "XDG_STATE_HOME="+state)
		return testutil.Ready(testutil.Spawn(t, command))
	}
	hints := func() []string {
		files, err := filepath.Glob(state + "/remotedram/peers-*")
		must(t, err)
		return files
	}
	first := serveFirst()
	if files := hints(); len(files) > 0 {
		t.Fatalf("a node that is alone has written %v", files)
	}
	others := []testutil.Node{testutil.Shm.Serve(t, "--join", address), testutil.Shm.Serve(t, "--join", address)}
	testutil.AwaitCluster(t, address, testutil.Settled(3))
	cluster, written := testutil.MapOf(t, address).Cluster, fill(t, testutil.Shm.Dial(t, address), 100)
	hint := hints()[0]
	info, err := os.Stat(hint)
	must(t, err)
	if info.Mode() != 0o600 {
		t.Errorf("the file has mode %v", info.Mode())
	}

	// The others cannot invite it back.
	first.Kill()
	for _, node := range others {
		node.Freeze()
	}
	first = serveFirst()
	rdram(t, 1, "status --addr "+address, "forming", hint)
	for _, node := range others {
		node.Resume()
	}
	testutil.AwaitCluster(t, address, testutil.Settled(3))
	wantFilled(t, testutil.Shm.Dial(t, address), written)

	// Once they are gone, the same command starts afresh.
	for _, node := range append(others, first) {
		node.Kill()
	}
	serveFirst()
	if testutil.MapOf(t, address).Cluster == cluster {
		t.Error("an empty node passes for the cluster that it was in")
	}
	testutil.Await(t, "the file to be removed", func() bool { return len(hints()) == 0 })
}

// grown is a cluster of three with data folders, whose first node began alone. Each node keeps its command.
type grown struct {
	t         *testing.T
	dir       string
	addresses []string
	nodes     [3]testutil.Node
}

// serveGrown leaves a copy of the first folder, from before the others joined, in "early".
func serveGrown(t *testing.T) *grown {
	outsideVM(t)
	g := &grown{t: t, dir: t.TempDir(), addresses: []string{freeAddress(t), freeAddress(t), freeAddress(t)}}
	g.start(0)
	g.kill(0)
	must(t, os.CopyFS(g.dir+"/early", os.DirFS(g.folder(0))))
	g.start(0, 1, 2)
	g.awaitSettled(3)
	testutil.Await(t, "all to vote", func() bool {
		return !slices.ContainsFunc(testutil.MapOf(t, g.addresses[0]).Members, func(m clustermap.Member) bool { return !m.Voter })
	})
	testutil.Await(t, "the first node to record its peers", func() bool {
		noted, _ := os.ReadFile(g.hint())
		return strings.Contains(string(noted), g.addresses[1]) && strings.Contains(string(noted), g.addresses[2]) && strings.Contains(string(noted), "shared")
	})
	return g
}

func (g *grown) folder(i int) string { return fmt.Sprint(g.dir, "/", i) }

// hint returns the file in which the first node records its peers, or "".
func (g *grown) hint() string {
	files, err := filepath.Glob(g.dir + "/state/remotedram/peers-*")
	must(g.t, err)
	return strings.Join(files, " ")
}

func (g *grown) start(nodes ...int) {
	for _, i := range nodes {
		flags := []string{few, "--memory=2MiB", "--listen", g.addresses[i], "--data-dir", g.folder(i)}
		if i > 0 {
			flags = append(flags, "--join", g.addresses[0])
		}
		command := testutil.Shm.ServeCommand(g.t, flags...)
		command.Env = append(command.Env, "XDG_STATE_HOME="+g.dir+"/state")
		g.nodes[i] = testutil.Ready(testutil.Spawn(g.t, command))
	}
}

// fill flushes what it writes, so that it survives a crash of all nodes.
func (g *grown) fill() []kvstore.Write {
	c := testutil.Shm.Dial(g.t, g.addresses[0])
	written := fill(g.t, c, 100)
	must(g.t, c.Flush(g.t.Context()))
	return written
}

func (g *grown) kill(nodes ...int) {
	for _, i := range nodes {
		g.nodes[i].Kill()
	}
}

func (g *grown) awaitSettled(nodes int) {
	testutil.AwaitCluster(g.t, g.addresses[0], testutil.Settled(nodes))
}

// restartEarly stops all nodes, and starts the first on its early copy. It returns once that node says what it waits for.
func (g *grown) restartEarly() {
	g.kill(0, 1, 2)
	must(g.t, os.RemoveAll(g.folder(0)))
	must(g.t, os.Rename(g.dir+"/early", g.folder(0)))
	g.start(0)
	testutil.Await(g.t, "the warning", func() bool { return strings.Contains(g.nodes[0].Log(), "before its cluster grew") })
}

func TestAFirstNodeOnAnEmptyFolderWaitsForStoppedPeers(t *testing.T) {
	g := serveGrown(t)
	first := g.addresses[0]
	cluster, written := testutil.MapOf(t, first).Cluster, g.fill()
	g.kill(0, 1, 2)
	must(t, os.RemoveAll(g.folder(0)))
	g.start(0)
	rdram(t, 1, "status --addr "+first, "forming", g.hint())
	g.start(1, 2)
	g.awaitSettled(3)
	wantFilled(t, testutil.Shm.Dial(t, first), written)

	// With all folders deleted, the same commands start afresh.
	g.kill(0, 1, 2)
	for i := range g.nodes {
		must(t, os.RemoveAll(g.folder(i)))
	}
	g.start(0, 1, 2)
	g.awaitSettled(3)
	if testutil.MapOf(t, first).Cluster == cluster {
		t.Error("empty nodes pass for the cluster that they were in")
	}
}

func TestAFolderFromBeforeTheClusterGrewDoesNotElectItself(t *testing.T) {
	g := serveGrown(t)
	first := g.addresses[0]
	written := g.fill()
	lease := testutil.MapOf(t, first).Lease
	g.restartEarly()
	time.Sleep(2 * lease) // an election takes less than one
	rdram(t, 1, "status --addr "+first, "forming", g.hint())
	g.start(1, 2)
	g.awaitSettled(3)
	wantFilled(t, testutil.Shm.Dial(t, first), written)
	wantFirstEra(t, first)
}

func TestAQuorumCanBeForcedOnAFolderFromBeforeTheClusterGrew(t *testing.T) {
	g := serveGrown(t)
	g.restartEarly()
	rdram(t, 0, "accept-loss --without-quorum --addr "+g.addresses[0])
	g.awaitSettled(1)
	testutil.Await(t, "the file to be removed", func() bool { return g.hint() == "" })
	g.kill(0)
	g.start(0)
	g.awaitSettled(1)
}

func TestAGrownClusterGainsAReplicaUnlessTheNumberWasGiven(t *testing.T) {
	outsideVM(t)
	for want, flags := range map[uint32][]string{2: {few}, 1: {few, "--replicas=1"}} {
		first := testutil.Shm.Serve(t, flags...)
		testutil.Shm.Serve(t, "--join", first.Addr)
		status := testutil.AwaitCluster(t, first.Addr, testutil.Settled(2))
		if got := status.GetCluster().GetReplicas(); got != want {
			t.Errorf("with %v there are %d replicas", flags, got)
		}
	}
}

func TestAnyNodeTakesACommandToChangeTheReplicas(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3, few)
	setReplicas := func(node testutil.Node, replicas int) error {
		_, err := control.Call(t.Context(), node.Addr, proto.NodeClient.Admin, &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_REPLICAS, Replicas: uint32(replicas)})
		return err
	}
	for i, node := range cluster.Nodes {
		must(t, setReplicas(node, i+1))
		cluster.Await(func(s *proto.StatusResponse) bool {
			return testutil.Settled(3)(s) && s.GetCluster().GetReplicas() == uint32(i+1)
		})
		if err := setReplicas(node, clustermap.MaxReplicas+1); err == nil || !strings.Contains(err.Error(), "1 to 8") {
			t.Errorf("too many replicas: %v", err)
		}
	}
}
