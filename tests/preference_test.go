package tests

import (
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/proto"
)

func TestWhatTheUserNamedIsNeverReplacedByTCP(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		testutil.SkipOnSim(t, "it is not among the host's devices")
		node, devices, transports := path.Serve(t), "found: ", "found: "
		if path == testutil.RDMA {
			first, _, _ := strings.Cut(path.Devices, ",")
			devices, transports = devices+first, transports+"rc_verbs, ud_verbs"
		}
		for flag, want := range map[string]string{"--devices=mlx9_9": "is missing or down; " + devices, "--ucx-transports=srd": "srd; " + transports} {
			for _, command := range []*exec.Cmd{
				exec.Command(testutil.Program(t, "rdram"), "ls", "--addr", node.Addr, flag),
				exec.Command(testutil.Program(t, "rdram"), "serve", "--listen=127.0.0.1:0", "--memory=2MiB", "--until-input-ends", flag),
			} {
				if output, err := command.CombinedOutput(); err == nil || !strings.Contains(string(output), want) {
					t.Errorf("%v gave %v: %s", command.Args, err, output)
				}
			}
		}
	}, testutil.UCXOverTCP, testutil.RDMA)
}

func TestTransportsAreTriedInOrder(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		testutil.SkipOnSim(t, "it has only one transport")
		both, rdma, tcp := path.Serve(t), path.Serve(t, "--ucx-transports=rc"), testutil.Ready(testutil.Spawn(t, exec.Command(
			testutil.Program(t, "rdram"), "serve", "--listen=127.0.0.1:0", "--memory=2MiB", "--partitions=16", "--ucx-transports=tcp")))
		for _, c := range []struct{ address, transports, want string }{
			{both.Addr, "dc rc_verbs tcp", "rc_verbs/"}, {both.Addr, "tcp rc", "tcp/lo"}, {rdma.Addr, "tcp rc", "rc_verbs/"},
			{tcp.Addr, "rc tcp", "tcp/lo"}, {tcp.Addr, "rc", "has no RDMA device"}, {rdma.Addr, "tcp", "offers none"},
		} {
			var got string
			if store, err := client.Dial(t.Context(), c.address, client.WithTransport("ucx"), client.WithUCXTransports(strings.Fields(c.transports)...)); err != nil {
				got = err.Error()
			} else {
				put(t, store, "k", 1, 100_000)
				got = store.Path().String()
				must(t, store.Close())
			}
			if !strings.Contains(got, c.want) {
				t.Errorf("%+v gave %s", c, got)
			}
		}
	}, testutil.RDMA)
}

func TestWorkersShareTheCalls(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		cluster := path.ServeCluster(t, 2, "--ucx-workers=2")
		address := cluster.Nodes[0].Addr
		c, err := client.Dial(t.Context(), address, client.WithTransport("ucx"), client.WithDevices(path.Devices), client.WithUCXWorkers(3))
		must(t, err)
		defer c.Close()
		var id uint64
		testutil.AwaitStatus(t, address, func(status *proto.NodeStatus) bool {
			id++
			var writers sync.WaitGroup
			for i := range 12 {
				writers.Go(func() {
					if _, err := c.Put(t.Context(), key(i), pattern.New(id, 100<<i)); err != nil {
						t.Error(err)
					}
				})
			}
			writers.Wait()
			for i := range 12 {
				wantValue(t, c, key(i), id)
			}
			return status.GetSessions() >= 3
		})
		must(t, c.Close())
		testutil.AwaitStatus(t, address, testutil.NothingHeld)
	}, testutil.UCXOverTCP, testutil.RDMA)
}
