package tests

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/proto"
)

// footprint is what a node keeps for sessions, outside its pool.
type footprint struct{ descriptors, rings int }

func footprintOf(t *testing.T, node testutil.Node) footprint {
	t.Helper()
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", node.PID()))
	must(t, err)
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", node.PID()))
	must(t, err)
	return footprint{len(descriptors), strings.Count(string(maps), "remotedram-ring")}
}

// warmFootprint returns the footprint of a node with one client. On RDMA it first has the node make all the UCX workers that
// sessions share, which it then keeps.
func warmFootprint(t *testing.T, path testutil.Path, node testutil.Node) footprint {
	t.Helper()
	if path != testutil.RDMA {
		return footprintOf(t, node)
	}
	var others []*client.Client
	for range ucx.NodeWorkers() {
		others = append(others, path.Dial(t, node.Addr))
	}
	for _, c := range others {
		must(t, c.Close())
	}
	testutil.AwaitStatus(t, node.Addr, sessions(1))
	return footprintOf(t, node)
}

// wantNoLeak empties the node, whose only client is c, and waits until its footprint is back to what it was before.
func wantNoLeak(t *testing.T, node testutil.Node, c *client.Client, before footprint) {
	t.Helper()
	testutil.AwaitStatus(t, node.Addr, func(s *proto.NodeStatus) bool { return sessions(1)(s) && testutil.NothingHeld(s) })
	must(t, c.DeleteRange(t.Context(), "", ""))
	if used := testutil.Status(t, node.Addr).GetPool().GetUsedBytes(); used != 0 {
		t.Errorf("%d bytes are used with no keys", used)
	}
	testutil.Await(t, fmt.Sprintf("the node's footprint to return to %+v", before), func() bool {
		now := footprintOf(t, node)
		return now.descriptors <= before.descriptors && now.rings == before.rings
	})
}

func TestWritersKilledBeforeCommitLeakNothing(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t)
		c := path.Dial(t, node.Addr)
		put(t, c, "k", 1, 100)
		before := warmFootprint(t, path, node)
		// Each writer starts while the one before it works.
		next := startActor(t, path, node)
		writers := fewerInVM(1000, 20)
		if os.Getenv("RDRAM_TEST_RUNS") == "" {
			// A process takes long to start, and longer still on the paths other than shm.
			limit := testutil.Repeats(25, 200)
			if path == testutil.Shm {
				limit = testutil.Repeats(100, 1000)
			}
			writers = min(writers, limit)
		}
		for i := range uint64(writers) {
			writer := next
			writer.Send("reserve", "k", 256<<10, 1_000_000)
			next = startActor(t, path, node)
			writer.Expect("ok")
			writer.Kill()
			wantValue(t, c, "k", i+1)
			put(t, c, "k", i+2, 100)
		}
		next.Kill()
		wantNoLeak(t, node, c, before)
	})
}

func TestAClientKilledAtAnyPointLeaksNothingAndBlocksNobody(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		random := rand.New(rand.NewPCG(testutil.Seed(t), 0))
		// Sessions never time out here, so nothing below can be waiting for that.
		node := path.Serve(t, "--session-timeout=1h")
		c := path.Dial(t, node.Addr)
		put(t, c, "k", 7, 600_000)
		before := warmFootprint(t, path, node)
		for i := range fewerInVM(testutil.Repeats(16, 60), 8) {
			victim := startActor(t, path, node)
			if connected := i%2 == 0; connected {
				ask(t, victim, 7, "get", "k")
			}
			victim.Send("churn", "k")
			time.Sleep(time.Duration(random.IntN(fewerInVM(30_000, 500_000))) * time.Microsecond)
			// The victim is stopped first, so that it keeps its pins and reservations while the other client works.
			victim.Freeze()
			wantValue(t, c, "k", 7)
			put(t, c, "k", 7, 600_000)
			victim.Kill()
			wantValue(t, c, "k", 7)
		}
		wantNoLeak(t, node, c, before)
	}, testutil.AbruptWithUCX...)
}
