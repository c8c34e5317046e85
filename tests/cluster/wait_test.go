package cluster

import (
	"os/exec"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

func TestAWaitLastsThroughAFailover(t *testing.T) {
	for name, fault := range map[string]func(*testutil.Process){"kill": (*testutil.Process).Kill, "freeze": (*testutil.Process).Freeze} {
		t.Run(name, func(t *testing.T) {
			testutil.Run(t, func(t *testing.T, path testutil.Path) {
				cluster := path.ServeCluster(t, 3, "--partitions=16")
				victim, survivor := cluster.Nodes[1], cluster.Nodes[0].Addr
				key := testutil.KeyOn(t, testutil.MapOf(t, survivor), victim.Addr)
				sessions := testutil.Status(t, victim.Addr).GetSessions()
				waiter := testutil.Spawn(t, exec.Command(testutil.Program(t, "rdram"), "wait", key, "--addr", survivor, "--transport", path.Transport, "--devices", path.Devices))
				testutil.Await(t, "the waiter", func() bool { return testutil.Status(t, victim.Addr).GetSessions() > sessions })
				time.Sleep(100 * time.Millisecond)
				fault(victim.Process)
				testutil.Await(t, "the failover", func() bool {
					m := testutil.MapOf(t, survivor)
					return m.Member(m.Partitions[m.PartitionOf(key)].Primary()).Address != victim.Addr
				})
				if waiter.Answered() {
					t.Fatal("the wait has ended with", waiter.Line())
				}
				generation, err := path.Dial(t, survivor).Put(t.Context(), key, nil)
				testutil.Must(t, err)
				waiter.Expect(generation.String())
			}, testutil.Shm, testutil.TCP, testutil.RDMA)
		})
	}
}

func TestAWaitFollowsAKeyThatMoves(t *testing.T) {
	cluster := testutil.Shm.ServeCluster(t, 3, "--partitions=16")
	drained, other := cluster.Nodes[1].Addr, cluster.Nodes[0].Addr
	key := testutil.KeyOn(t, testutil.MapOf(t, other), drained)
	waiter := testutil.Spawn(t, exec.Command(testutil.Program(t, "rdram"), "wait", key, "--addr", other))
	testutil.SendAdmin(t, other, proto.AdminCommand_ACTION_DRAIN, drained)
	testutil.Await(t, "the move", func() bool {
		m := testutil.MapOf(t, other)
		return m.Member(m.Partitions[m.PartitionOf(key)].Primary()).Address != drained
	})
	generation, err := testutil.Shm.Dial(t, other).Put(t.Context(), key, nil)
	testutil.Must(t, err)
	waiter.Expect(generation.String())
}
