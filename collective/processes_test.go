package collective

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
)

const processRanks = 3

// startRanks starts a process for each rank. The ranks take the given transports, and then the path's own, in turn.
func startRanks(t *testing.T, path testutil.Path, address, algorithm string, transports ...string) (ranks []*testutil.Process) {
	program, err := os.Executable()
	must(t, err)
	transports = append(transports, path.Transport)
	for rank := range processRanks {
		ranks = append(ranks, testutil.Spawn(t, exec.Command(program, "rank", address, transports[rank%len(transports)], path.Devices,
			"job", fmt.Sprint(processRanks), fmt.Sprint(rank), algorithm, "30000")))
	}
	expectAll(ranks, "joined")
	return ranks
}

func expectAll(ranks []*testutil.Process, want string) {
	for _, rank := range ranks {
		rank.Expect(want)
	}
}

func beginTrials(ranks []*testutil.Process, seed uint64, count int) {
	for _, rank := range ranks {
		rank.Send("trials", seed>>2, count)
	}
	expectAll(ranks, "begun")
}

func trialCount() int {
	if testutil.InVM() {
		return 6
	}
	return 30
}

func anyAlgorithm(seed uint64) string {
	return algorithms[seed>>8%uint64(len(algorithms))].name
}

func killAll(ranks []*testutil.Process) {
	for _, rank := range ranks {
		rank.Kill()
	}
}

// Each job is killed at its end, and the next job reuses its name.
func TestEveryAlgorithmOnEveryPath(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node, seed := path.Serve(t), testutil.Seed(t)
		for _, a := range algorithms {
			ranks := startRanks(t, path, node.Addr, a.name)
			beginTrials(ranks, seed, trialCount())
			expectAll(ranks, "ok")
			if path == testutil.Emulated {
				continue // the emulated node would abort if a client vanished during a transfer
			}
			killAll(ranks)
		}
	})
}

func TestRanksOfWhichOnlySomeShareMemory(t *testing.T) {
	node, seed := testutil.Shm.Serve(t), testutil.Seed(t)
	ranks := startRanks(t, testutil.Shm, node.Addr, "selected", "shm", "grpc")
	beginTrials(ranks, seed, trialCount())
	expectAll(ranks, "ok")
	testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
}

func TestARankKilledMidwayIsNamed(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		t.Parallel()
		node, seed := path.Serve(t), testutil.Seed(t)
		victim := int(seed % processRanks)
		ranks := startRanks(t, path, node.Addr, anyAlgorithm(seed))
		beginTrials(ranks, seed, 1<<30)
		time.Sleep(20 * time.Millisecond)
		ranks[victim].Kill()
		for i, rank := range ranks {
			if i != victim {
				rank.Expect(fmt.Sprint([]int{victim}))
			}
		}
		killAll(ranks)
		testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
	}, testutil.Abrupt...)
}

func TestCallsGoOnAfterANodeIsKilledMidway(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		cluster, seed := path.ServeCluster(t, 3, "--partitions=16"), testutil.Seed(t)
		ranks := startRanks(t, path, cluster.Addr(), anyAlgorithm(seed))
		// A slow machine may drop a backup while the nodes first connect, and the victim must not be any key's only replica.
		beginTrials(ranks, seed, 2)
		expectAll(ranks, "ok")
		cluster.AwaitSettled(3)
		// In a window, the victim is the node that has it.
		victim, trials := cluster.Nodes[seed%3], trialCount()
		for _, node := range cluster.Nodes {
			if path == testutil.Shm && !testutil.NothingHeld(testutil.Status(t, node.Addr)) {
				victim, trials = node, 20*trials
			}
		}
		beginTrials(ranks, seed, trials)
		victim.Kill()
		killed := time.Now()
		expectAll(ranks, "ok")
		// By now, a key that the failover had kept from being renewed would have expired.
		time.Sleep(liveness() - time.Since(killed))
		beginTrials(ranks, seed, 2)
		expectAll(ranks, "ok")
	}, testutil.Abrupt...)
}
