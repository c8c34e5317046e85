package cluster

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

// freeAddress returns an address that refuses connections, and at which a node can listen.
// A socket stays bound to it until the test ends, so that nobody who asks for any port gets this one.
func freeAddress(t *testing.T) string {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Close(socket)) })
	must(t, unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	must(t, unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	bound, err := unix.Getsockname(socket)
	must(t, err)
	return fmt.Sprint("127.0.0.1:", bound.(*unix.SockaddrInet4).Port)
}

// More nodes than expected start at once, with one command line, and make one cluster.
func TestNodesStartInAnyOrder(t *testing.T) {
	outsideVM(t)
	var addresses []string
	for range 6 {
		addresses = append(addresses, freeAddress(t))
	}
	var nodes []*testutil.Process
	for i := range addresses {
		nodes = append(nodes, testutil.Spawn(t, testutil.Shm.ServeCommand(t, few, "--bootstrap-expect=2", "--listen", addresses[5-i], "--join", strings.Join(addresses[:2], ", "))))
	}
	for _, node := range nodes {
		testutil.Ready(node)
	}
	testutil.AwaitCluster(t, addresses[0], func(s *proto.StatusResponse) bool {
		voters := 0
		for _, node := range s.GetNodes() {
			if node.GetVoter() {
				voters++
			}
		}
		return testutil.Settled(6)(s) && voters == 5
	})
	// All nodes stop together, so none waits to hand its keys over.
	for _, node := range nodes {
		node.Signal(syscall.SIGTERM)
	}
	for _, node := range nodes {
		must(t, node.Wait())
	}
}

func TestANodeOfAnotherClusterIsRefusedByName(t *testing.T) {
	outsideVM(t)
	node := testutil.Shm.Serve(t, "--cluster=blue")
	rdram(t, 1, "serve --listen 127.0.0.1:0 --memory 2M --devices none --cluster green --join "+node.Addr, `cluster "blue"`, `"green"`)
	rdram(t, 0, "status --addr "+node.Addr, `healthy: cluster "blue", 1 of 1 nodes up`)
	for flags, words := range map[string]string{
		"--replicas 0": "above 0", "--replicas 9": "between 1 and 8", "--partitions 70000": "65536", "--join no!": "not an address",
		"--advertise 0.0.0.0": "nobody could reach", "--zone \x1b": "plain text", "--transport pigeon": "pigeon", "--copy-rate 0": "more than 0",
	} {
		rdram(t, 2, "serve --listen 127.0.0.1:0 "+flags, words)
	}
}

func TestAClusterGrowsFromOneNodeAndShrinksBack(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		first := path.Serve(t, few, "--replicas=2", "--zone=a", "--transport", path.Transport)
		c, at := path.Dial(t, first.Addr), " --addr "+first.Addr
		written := fill(t, c, 1000)
		rdram(t, 1, "status"+at, "degraded", "64 partitions have fewer than 2 replicas")
		rdram(t, 1, "drain "+first.Addr+at, "no other node")

		join := func(flags ...string) testutil.Node {
			return path.Serve(t, append(flags, "--zone=b", "--join", first.Addr, "--transport", path.Transport)...)
		}
		small, large := join("--memory=16MiB"), join("--memory=48MiB")
		status := testutil.AwaitCluster(t, first.Addr, func(s *proto.StatusResponse) bool { return testutil.Settled(3)(s) && s.GetCluster().GetKeys() == 1000 })
		for _, node := range status.GetNodes() {
			// Zone a has one node, which therefore has every partition. The others share zone b by their sizes.
			if want := map[string]uint32{first.Addr: 64, small.Addr: 16, large.Addr: 48}[node.GetAddress()]; node.GetPartitions() != want {
				t.Errorf("%s has %d partitions, want %d", node.GetAddress(), node.GetPartitions(), want)
			}
		}
		if paths := status.GetNodes()[0].GetPeerPaths(); strings.Join(paths, ",") != path.Transport {
			t.Errorf("the paths to other nodes are %v", paths)
		}
		wantFilled(t, c, written)

		rdram(t, 1, "remove "+first.Addr+at, "rdram drain")
		rdram(t, 1, "drain 127.0.0.1:1"+at, "no node of the cluster")
		rdram(t, 0, "drain "+strings.Replace(first.Addr, "127.0.0.1", "localhost", 1)+at, "is drained")
		testutil.AwaitStatus(t, first.Addr, func(s *proto.NodeStatus) bool { return s.GetKeys() == 0 })
		rdram(t, 0, "remove "+first.Addr+at)
		must(t, first.Wait())
		small.Signal(syscall.SIGTERM)
		must(t, small.Wait())
		wantFilled(t, c, written)
	}, testutil.SomeOf(realPaths, testutil.GRPC)...)
}

func TestADeadNodeIsRemovedAndWatchOutlastsIt(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3, few)
	dead, at := cluster.Nodes[0], " --addr "+cluster.Addr()
	watch := testutil.Spawn(t, exec.Command(testutil.Program(t, "rdram"), "status", "--watch", "--json", "--addr", dead.Addr))
	if line := watch.Line(); !strings.Contains(line, `"health":"healthy"`) {
		t.Fatal(line)
	}
	dead.Kill()
	testutil.Await(t, "the node to be down", func() bool { return strings.Contains(watch.Line(), `"state":"down"`) })
	watch.Signal(syscall.SIGINT)
	rdram(t, 1, "status"+at, "degraded", dead.Addr+" is down")
	rdram(t, 0, "remove "+dead.Addr+at)
	cluster.AwaitSettled(2)
	rdram(t, 0, "status -v"+at, "healthy", "2 of 2 nodes up", "compaction")
}

// The first node was started with no --join. Restarted with the same flags, it must not pass for an empty store.
func TestARestartedSeedIsInvitedBack(t *testing.T) {
	outsideVM(t)
	seed := testutil.Shm.Serve(t, few, "--replicas=2")
	other := testutil.Shm.Serve(t, "--join", seed.Addr)
	testutil.Shm.Serve(t, "--join", seed.Addr)
	testutil.AwaitCluster(t, seed.Addr, testutil.Settled(3))
	written := fill(t, testutil.Shm.Dial(t, seed.Addr), 100)
	seed.Kill()
	testutil.Shm.Serve(t, few, "--replicas=2", "--listen", seed.Addr)
	wantFilled(t, testutil.Shm.Dial(t, seed.Addr), written)
	testutil.AwaitCluster(t, other.Addr, testutil.Settled(3))
}

func TestANodeThatNobodyCanReachIsKeptOutAndToldWhy(t *testing.T) {
	outsideVM(t)
	first := testutil.Shm.Serve(t, few)
	lost := testutil.Shm.Serve(t, "--join", first.Addr, "--advertise", freeAddress(t))
	testutil.Await(t, "the reason", func() bool { return strings.Contains(lost.Log(), "see --advertise") })
	rdram(t, 0, "status --addr "+first.Addr, "1 of 1 nodes up")

	other := testutil.Shm.Serve(t, "--join", first.Addr, "--replicas=3")
	testutil.Await(t, "the warning", func() bool { return strings.Contains(other.Log(), "using the cluster's settings") })
}

func TestTwoClustersOfOneNameAreShown(t *testing.T) {
	outsideVM(t)
	address := freeAddress(t)
	first := testutil.Shm.Serve(t, few, "--bootstrap-expect=1", "--join", address)
	first.Freeze()
	testutil.Shm.Serve(t, few, "--listen", address)
	first.Resume()
	for _, side := range []string{first.Addr, address} {
		testutil.AwaitCluster(t, side, health("degraded"))
		rdram(t, 1, "status --addr "+side, `another cluster named "default"`)
	}
}

func TestADrainOrAReplicaWithNoRoomSaysSo(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 2, few, "--replicas=1")
	c := testutil.Shm.Dial(t, cluster.Addr())
	for i := range 400 {
		_, err := c.Put(t.Context(), key(i), make([]byte, 100_000))
		must(t, err)
	}
	rdram(t, 1, "drain --no-wait "+cluster.Nodes[0].Addr+" --addr "+cluster.Addr(), "cannot fit")
	rdram(t, 1, "replicas 2 --addr "+cluster.Addr(), "cannot fit")
	rdram(t, 0, "replicas --addr "+cluster.Addr(), "1\n")
}

func TestANodeTooSmallForItsReplicasIsNamed(t *testing.T) {
	outsideVM(t)
	first := testutil.Shm.Serve(t, few, "--replicas=2")
	c := testutil.Shm.Dial(t, first.Addr)
	for i := range 100 {
		_, err := c.Put(t.Context(), key(i), make([]byte, 100_000))
		must(t, err)
	}
	small := testutil.Shm.Serve(t, "--join", first.Addr, "--memory=4MiB")
	testutil.AwaitCluster(t, first.Addr, func(s *proto.StatusResponse) bool {
		problems := strings.Join(s.GetCluster().GetProblems(), "")
		return strings.Contains(problems, small.Addr+" cannot take partitions") && s.GetCluster().GetKeys() == 100
	})
}

// Nothing here needs a lease to end, so nothing may wait for a part of one.
func TestALongLeaseDelaysNoStartJoinOrPolicy(t *testing.T) {
	outsideVM(t)
	const lease = "--lease=24h"
	first := testutil.Shm.Serve(t, few, lease, "--session-timeout=24h", "--replicas=2")
	fill(t, testutil.Shm.Dial(t, first.Addr), 100)
	second := testutil.Shm.Serve(t, lease, "--session-timeout=24h", "--join", first.Addr)
	testutil.AwaitCluster(t, first.Addr, func(s *proto.StatusResponse) bool {
		behind := func(n *proto.NodeStatus) bool { return !n.GetVoter() || n.GetKeys() != 100 }
		return len(s.GetNodes()) == 2 && !slices.ContainsFunc(s.GetNodes(), behind)
	})
	rdram(t, 0, "policy set kv/ --mode cache --timeout 1m --addr "+second.Addr)
}
