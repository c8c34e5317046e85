package cluster

import (
	"os/exec"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testbed"
	"github.com/remotedram/remotedram/proto"
)

func TestAWaitLastsThroughAFailover(t *testing.T) {
	for name, fault := range map[string]func(*testbed.Process){"kill": (*testbed.Process).Kill, "freeze": (*testbed.Process).Freeze} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, func(t *testing.T, path testbed.Path) {
				cluster := path.ServeCluster(t, 3, "--partitions=16")
				victim, survivor := cluster.Nodes[1], cluster.Nodes[0].Addr
				key := testbed.KeyOn(t, testbed.MapOf(t, survivor), victim.Addr)
				sessions := testbed.Status(t, victim.Addr).GetSessions()
				waiter := testbed.Spawn(t, exec.Command(testbed.Program(t, "rdram"), "wait", key, "--addr", survivor, "--transport", path.Transport, "--devices", path.Devices))
				testbed.Await(t, "the waiter", func() bool { return testbed.Status(t, victim.Addr).GetSessions() > sessions })
				time.Sleep(100 * time.Millisecond)
				fault(victim.Process)
				testbed.Await(t, "the failover", func() bool {
					m := testbed.MapOf(t, survivor)
					return m.Member(m.Partitions[m.Of(key)].Primary()).Address != victim.Addr
				})
				if waiter.Answered() {
					t.Fatal("the wait has ended with", waiter.Line())
				}
				generation, err := path.Dial(t, survivor).Put(t.Context(), key, nil)
				testbed.Must(t, err)
				waiter.Expect(generation.String())
			}, testbed.Shm, testbed.TCP, testbed.Verbs)
		})
	}
}

func TestAWaitFollowsAKeyThatMoves(t *testing.T) {
	cluster := testbed.Shm.ServeCluster(t, 3, "--partitions=16")
	drained, other := cluster.Nodes[1].Addr, cluster.Nodes[0].Addr
	key := testbed.KeyOn(t, testbed.MapOf(t, other), drained)
	waiter := testbed.Spawn(t, exec.Command(testbed.Program(t, "rdram"), "wait", key, "--addr", other))
	testbed.Order(t, other, proto.OrderRequest_ACTION_DRAIN, drained)
	testbed.Await(t, "the move", func() bool {
		m := testbed.MapOf(t, other)
		return m.Member(m.Partitions[m.Of(key)].Primary()).Address != drained
	})
	generation, err := testbed.Shm.Dial(t, other).Put(t.Context(), key, nil)
	testbed.Must(t, err)
	waiter.Expect(generation.String())
}
