// Package upgrade runs clusters and clients of different releases together. The later releases are this checkout with a
// higher version of the protocol and other frames, which `make planted` builds from tests/planted/releases.go.
package upgrade

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

const today, next = compat.Max, compat.Max + 1

// rolling is a cluster of three nodes, and the programs that they may run.
type rolling struct {
	*testutil.Cluster
	t                  *testing.T
	earlier, successor string
}

func newRolling(t *testing.T, cluster *testutil.Cluster) *rolling {
	return &rolling{cluster, t, testutil.Program(t, "rdram"), testutil.PlantedProgram(t, "rdram", "next-release")}
}

func (r *rolling) stop(i int) {
	r.t.Helper()
	r.Nodes[i].Signal(syscall.SIGTERM)
	testutil.Must(r.t, r.Nodes[i].Wait())
}

// roll restarts some nodes with a program, one at a time, as the manual says.
func (r *rolling) roll(program string, nodes ...int) {
	r.t.Helper()
	r.Program = program
	for _, i := range nodes {
		r.stop(i)
		r.Restart(i)
		r.Await(testutil.Healthy(len(r.Nodes)))
	}
}

func (r *rolling) awaitProtocol(want compat.Version) {
	r.t.Helper()
	for _, node := range r.Nodes {
		testutil.AwaitCluster(r.t, node.Addr, func(s *proto.StatusResponse) bool { return s.GetCluster().GetProtocol() == uint32(want) })
	}
}

// rdram runs this release's command on the cluster, as [testutil.Rdram] does.
func (r *rolling) rdram(code int, line string, words ...string) {
	r.t.Helper()
	testutil.Rdram(r.t, code, line+" --addr "+r.Addr(), words...)
}

// wantRefused starts a node of this release, and checks that it exits with the reason.
func (r *rolling) wantRefused(reason string, flags ...string) {
	r.t.Helper()
	node := testutil.Spawn(r.t, testutil.Shm.ServeCommand(r.t, flags...))
	if err := node.Wait(); err == nil || !strings.Contains(node.Log(), reason) {
		r.t.Fatalf("the node ended with %v, and said: %s", err, node.Log())
	}
}

func TestALoadedClusterRollsForwardBackAndForwardAgain(t *testing.T) {
	r := newRolling(t, testutil.Shm.ServeCluster(t, 3, "--partitions=64"))
	wantKept := fill(t, testutil.Shm.Dial(t, r.Addr()))
	busy := newLoad(t)
	for _, path := range []testutil.Path{testutil.Shm, testutil.TCP, testutil.GRPC} {
		busy.add(path.Transport, library{path.Dial(t, r.Addr())}, 16)
	}
	busy.add("successor", command{r.successor, r.Addr()}, 8)

	// An upgrade that is not finished can be taken back at any node, and the last older node may restart as it is.
	r.roll(r.successor, 0, 1)
	r.rdram(0, "status", fmt.Sprintf("protocol %d until these nodes are upgraded: %s", today, r.Nodes[2].Addr))
	r.rdram(1, fmt.Sprint("protocol ", next), r.Nodes[2].Addr+" speaks")
	r.roll(r.earlier, 2, 1)
	r.awaitProtocol(today)

	r.roll(r.successor, 1, 2)
	r.awaitProtocol(next)
	r.wantRefused(fmt.Sprint("the cluster uses protocol ", next), "--join="+r.Addr())
	wantKept()

	r.rdram(0, fmt.Sprint("protocol ", today))
	r.roll(r.earlier, 0, 1, 2)
	r.awaitProtocol(today)
	wantKept()

	r.rdram(0, "protocol auto")
	r.roll(r.successor, 0, 1, 2)
	r.awaitProtocol(next)
	r.rdram(0, "protocol", fmt.Sprint(next))
	busy.finish()
	wantKept()
}

func TestADataFolderGoesBackOnlyOnceTheProtocolHas(t *testing.T) {
	r := newRolling(t, testutil.Shm.ServeDurableCluster(t, 1, "--partitions=64"))
	wantKept := fill(t, testutil.Shm.Dial(t, r.Addr()))
	r.roll(r.successor, 0)
	r.awaitProtocol(next)
	r.stop(0)
	r.wantRefused(fmt.Sprint("the data folder's cluster uses protocol ", next), "--data-dir", r.Folder(0))

	r.Restart(0)
	r.AwaitSettled(1)
	r.rdram(0, fmt.Sprint("protocol ", today))
	r.roll(r.earlier, 0)
	wantKept()

	// A release that speaks none of the folder's versions still opens it.
	r.roll(testutil.PlantedProgram(t, "rdram", "later-release"), 0)
	r.awaitProtocol(next + 1)
	value, err := command{r.successor, r.Addr()}.get("kept7")
	if len(value) != 1000 {
		t.Fatalf("a key has %d bytes: %v", len(value), err)
	}
}

// Such a node would keep its vote. If it were elected, the others would not confirm its term, and nobody would get a lease.
func TestAVoterThatSkipsAReleaseExitsEvenWithNoAddressToJoin(t *testing.T) {
	r := newRolling(t, testutil.Shm.ServeDurableCluster(t, 3, "--partitions=64"))
	r.Nodes[0].Kill()
	command := testutil.Shm.ServeCommand(t, "--listen", r.Nodes[0].Addr, "--data-dir", r.Folder(0))
	command.Path = testutil.PlantedProgram(t, "rdram", "later-release")
	node := testutil.Spawn(t, command)
	err := node.Wait()
	if command.ProcessState.ExitCode() != 1 || !strings.Contains(node.Log(), "Upgrading") {
		t.Fatalf("the node ended with %v, and said: %s", err, node.Log())
	}
	r.Restart(0)
	r.AwaitSettled(3)
}

func TestTheCommandShowsItsRange(t *testing.T) {
	output, err := exec.Command(testutil.PlantedProgram(t, "rdram", "next-release"), "version", "--json").Output()
	testutil.Must(t, err)
	var shown map[string]any
	testutil.Must(t, json.Unmarshal(output, &shown))
	if shown["protocol_min"] != float64(compat.Min) || shown["protocol_max"] != float64(next) {
		t.Errorf("it shows %s", output)
	}
}
