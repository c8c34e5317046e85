package cluster

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// blockSize is the size of value of which about 500 fit into a test node.
const blockSize = 64 << 10

// putBlocks stores keys from one number up to another, or until the first error. It returns the first number that it has not stored.
func putBlocks(t *testing.T, c *client.Client, from, to int) (int, error) {
	for i := from; i < to; i++ {
		if _, err := c.Put(t.Context(), key(i), pattern.New(uint64(i+1), blockSize)); err != nil {
			return i, err
		}
	}
	return to, nil
}

func wantBlocks(t *testing.T, c *client.Client, count int) {
	t.Helper()
	for i := range count {
		if value, _, err := c.Get(t.Context(), key(i)); pattern.Identify(value) != uint64(i+1) {
			t.Fatalf("%s has write %d: %v", key(i), pattern.Identify(value), err)
		}
	}
}

func TestAFullClusterRepairsOntoAnEqualReplacement(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3)
	c := testutil.Shm.Dial(t, cluster.Addr())
	stored, err := putBlocks(t, c, 0, 1000)
	if !errors.Is(err, kvstore.ErrFull) {
		t.Fatalf("after %d values: %v", stored, err)
	}
	cluster.Nodes[0].Kill()
	// The others meanwhile use what little room they have for new copies.
	awaitOnly(t, cluster.Nodes[1:]...)
	cluster.Restart(0)
	cluster.Await(testutil.Healthy(3))
	wantBlocks(t, c, stored)

	// This replacement has another address, and joins while the dead node still counts as up. So it first
	// relieves a survivor, whose room is then of no use to the partitions that only that survivor has.
	const spare = 10
	stored -= spare
	must(t, c.DeleteRange(t.Context(), key(stored), key(stored+spare)))
	cluster.Nodes[1].Kill()
	added := cluster.Add()
	awaitOnly(t, cluster.Nodes[0], cluster.Nodes[2], added)
	cluster.Await(testutil.Healthy(3))
	wantBlocks(t, c, stored)
}

// The nodes are 75% full, so the two that are left cannot hold two copies of everything.
func TestARepairThatCannotFinishLeavesRoomForWrites(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3)
	c, dead := testutil.Shm.Dial(t, cluster.Addr()), cluster.Nodes[2]
	stored, err := putBlocks(t, c, 0, 576)
	must(t, err)
	dead.Kill()
	awaitOnly(t, cluster.Nodes[:2]...)
	rdram(t, 0, "remove "+dead.Addr+" --addr "+cluster.Nodes[0].Addr)
	cluster.Await(func(s *proto.StatusResponse) bool {
		return len(s.GetNodes()) == 2 && strings.Contains(strings.Join(s.GetCluster().GetProblems(), ""), "cannot take partitions")
	})
	stored, err = putBlocks(t, c, stored, stored+8)
	must(t, err)
	wantBlocks(t, c, stored)
}

// The nodes are 75% full, so two of them cannot hold two copies of everything.
func TestAHandoverThatCannotFitSaysSoAndFillsNobody(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3)
	c, stopping := testutil.Shm.Dial(t, cluster.Addr()), cluster.Nodes[0]
	stored, err := putBlocks(t, c, 0, 576)
	must(t, err)
	stopping.Signal(syscall.SIGTERM)
	cluster.Await(func(s *proto.StatusResponse) bool {
		return strings.Contains(strings.Join(s.GetCluster().GetProblems(), ""), stopping.Addr+" cannot hand over") && s.GetCluster().GetMovingPartitions() == 0
	})
	stored, err = putBlocks(t, c, stored, stored+50)
	must(t, err)

	cluster.Add()
	must(t, stopping.Wait())
	cluster.Await(testutil.Healthy(3))
	wantBlocks(t, c, stored)
}
