package cluster

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// A client that slept through a failover still has the old primary's memory, which still answers.
func TestAFrozenReplacedPrimaryGivesNoStaleRead(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		lease := "--lease=1500ms"
		if testutil.InVM() {
			lease = "--lease=15s"
		}
		nodes := path.ServeCluster(t, 3, few, lease).Nodes
		key := testutil.KeyOn(t, testutil.MapOf(t, nodes[0].Addr), nodes[0].Addr)
		writer := path.Dial(t, nodes[1].Addr)
		_, err := writer.Put(t.Context(), key, pattern.New(2, 100))
		must(t, err)

		// The second reader checks no lease, which shows that the stale value is there to be read.
		sound := exec.Command(testutil.Program(t, "actor"), nodes[0].Addr, path.Transport, path.Devices)
		buggy := exec.Command(testutil.PlantedProgram(t, "actor", "no-lease-check"), sound.Args[1:]...)
		commands := []*exec.Cmd{sound, buggy}
		if testutil.OnSim() {
			commands = commands[:1] // The planted programs are built on a UCX without that provider.
		}
		var readers []*testutil.Process
		for _, command := range commands {
			reader := testutil.Spawn(t, command)
			reader.Expect("started")
			reader.Send("get", key)
			reader.Expect("2")
			reader.Freeze()
			readers = append(readers, reader)
		}
		nodes[0].Freeze()
		testutil.Await(t, "the failover", func() bool {
			_, err := writer.Put(t.Context(), key, pattern.New(3, 100))
			return err == nil
		})
		for i, want := range []string{"3", "2"}[:len(readers)] {
			readers[i].Send("get", key)
			readers[i].Resume()
			readers[i].Expect(want)
		}
	}, testutil.Shm, testutil.RDMA)
}

// The lease is so long that no failover can help.
func TestAFrozenNodeHoldsUpOnlyItsOwnKeys(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		nodes := path.ServeCluster(t, 3, few, "--lease=1m").Nodes
		m, c := testutil.MapOf(t, nodes[0].Addr), path.Dial(t, nodes[0].Addr)
		backed, spared := testutil.KeyOn(t, m, nodes[0].Addr, nodes[2].Addr), testutil.KeyOn(t, m, nodes[0].Addr, nodes[1].Addr)
		led := testutil.KeyOn(t, m, nodes[2].Addr)
		batch := []kvstore.Write{{Key: backed}, {Key: spared}, {Key: led}}
		must(t, c.PutBatch(t.Context(), batch))
		nodes[2].Freeze()

		var stuck errgroup.Group
		var ended atomic.Bool
		// There are more of these than a session has slots.
		for range 40 {
			stuck.Go(func() error {
				defer ended.Store(true)
				return c.PutBatch(t.Context(), slices.Clone(batch))
			})
		}
		for i := range 200 {
			_, err := c.Put(t.Context(), spared, pattern.New(2, 100+i*500))
			must(t, err)
			_, _, err = c.Get(t.Context(), spared)
			must(t, err)
			if value, _, err := c.Get(t.Context(), backed); err != nil || len(value) > 0 {
				t.Fatalf("read %q, %v", value, err)
			}
		}
		if ended.Load() {
			t.Fatal("a write ended although its backup is frozen")
		}
		nodes[2].Resume()
		must(t, stuck.Wait())
	}, realPaths...)
}

func TestRestartsInTurnUnderLoadLoseNoKey(t *testing.T) {
	for signal, chosen := range map[syscall.Signal]testutil.Path{syscall.SIGTERM: testutil.Shm, syscall.SIGKILL: testutil.TCP} {
		t.Run(signal.String(), func(t *testing.T) {
			testutil.Run(t, func(t *testing.T, path testutil.Path) { restartInTurn(t, path, signal) }, testutil.SomeOf(realPaths, chosen)...)
		})
	}
}

func restartInTurn(t *testing.T, path testutil.Path, signal syscall.Signal) {
	cluster := path.ServeCluster(t, 3, few, "--replicas=2")
	c := path.Dial(t, cluster.Addr())
	written := fill(t, c, 500)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var load errgroup.Group
	acknowledged := map[string]uint64{}
	load.Go(func() error {
		for id := uint64(2); ctx.Err() == nil; id++ {
			key := fmt.Sprint("load", id%1000)
			if _, err := c.Put(t.Context(), key, pattern.New(id, 100)); err != nil {
				return err
			}
			acknowledged[key] = id
		}
		return nil
	})
	for i, node := range cluster.Nodes {
		node.Signal(signal)
		if err := node.Wait(); signal == syscall.SIGTERM {
			must(t, err)
		}
		cluster.Restart(i)
		cluster.Await(testutil.Healthy(3))
	}
	stop()
	must(t, load.Wait())
	wantFilled(t, c, written)
	for key, id := range acknowledged {
		if value, _, err := c.Get(t.Context(), key); pattern.Identify(value) != id {
			t.Fatalf("%s lost write %d: %v", key, id, err)
		}
	}
}

func health(want string) func(*proto.StatusResponse) bool {
	return func(s *proto.StatusResponse) bool { return s.GetCluster().GetHealth() == want }
}

func TestLostKeysAreNeverNotFoundUntilTheLossIsAccepted(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3, few, "--replicas=1")
	nodes, c, at := cluster.Nodes, testutil.Shm.Dial(t, cluster.Addr()), " --addr "+cluster.Addr()
	m := testutil.MapOf(t, nodes[0].Addr)
	kept, lost := testutil.KeyOn(t, m, nodes[0].Addr), testutil.KeyOn(t, m, nodes[2].Addr)
	must(t, c.PutBatch(t.Context(), []kvstore.Write{{Key: kept}, {Key: lost}}))

	// A node that was only frozen comes back with its keys.
	nodes[2].Freeze()
	cluster.Await(health("data lost"))
	rdram(t, 1, "remove "+nodes[2].Addr+at, "last copy")
	nodes[2].Resume()
	cluster.AwaitSettled(3)
	_, err := c.Stat(t.Context(), lost)
	must(t, err)

	nodes[2].Kill()
	cluster.Restart(2)
	cluster.Await(func(s *proto.StatusResponse) bool { return health("data lost")(s) && len(s.GetNodes()) == 3 })
	batch := []kvstore.Read{{Key: lost}, {Key: kept}}
	wantError(t, c.GetBatch(t.Context(), batch), kvstore.ErrDataLost)
	must(t, batch[1].Err)
	_, err = c.Put(t.Context(), lost, nil, kvstore.IfAbsent())
	wantError(t, err, kvstore.ErrDataLost)
	_, err = c.List(t.Context(), kvstore.Query{})
	wantError(t, err, kvstore.ErrDataLost)
	rdram(t, 1, "get "+lost+at, "data lost")
	rdram(t, 1, "status"+at, "data lost: cluster", "accept-loss")

	rdram(t, 0, "accept-loss"+at, "partitions were lost")
	cluster.AwaitSettled(3)
	_, err = c.Put(t.Context(), lost, nil, kvstore.IfAbsent())
	must(t, err)
	_, err = c.Stat(t.Context(), kept)
	must(t, err)
}

// Two of three voters restart at once. They have forgotten their votes, so they must not make a quorum.
func TestWithoutAQuorumStatusAnswersAndOneCommandRecovers(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3, few, "--replicas=3")
	c, at := testutil.Shm.Dial(t, cluster.Addr()), " --addr "+cluster.Nodes[1].Addr+","+cluster.Nodes[0].Addr
	written := fill(t, c, 100)
	cluster.Nodes[1].Kill()
	cluster.Nodes[2].Kill()
	cluster.Restart(1)
	cluster.Restart(2)
	cluster.Await(health("no quorum"))
	rdram(t, 1, "status"+at, "no quorum: cluster", "1 of 3 nodes up")
	rdram(t, 1, "status --json"+at, `"health":"no quorum"`)
	rdram(t, 1, "status --addr "+cluster.Nodes[1].Addr, "forming")
	rdram(t, 1, "get --timeout 1s "+key(0)+at, "unavailable")
	rdram(t, 1, "accept-loss"+at, "--without-quorum")

	rdram(t, 0, "accept-loss --without-quorum"+at, "0 partitions were lost")
	cluster.AwaitSettled(3)
	cluster.Nodes[0].Kill()
	wantFilled(t, c, written)
}

func TestAClientDoesNotTakeANewClusterForItsOwn(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 2, few)
	c := testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 10)
	for _, node := range cluster.Nodes {
		node.Kill()
	}
	cluster.Restart(0)
	cluster.Restart(1)
	cluster.AwaitSettled(2)
	_, _, err := c.Get(t.Context(), written[0].Key)
	wantError(t, err, kvstore.ErrDataLost)
}
