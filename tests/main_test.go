// Package tests runs nodes and clients as real processes, and stops and kills them.
package tests

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

var must, wantError = testutil.Must, testutil.WantError

// startActor starts tests/actor, which then connects to the node.
func startActor(t *testing.T, path testutil.Path, node testutil.Node) *testutil.Process {
	t.Helper()
	return startActorBuild(t, testutil.Program(t, "actor"), path, node)
}

// startActorBuild is startActor for a given build of the program, such as a build with a planted bug.
func startActorBuild(t *testing.T, program string, path testutil.Path, node testutil.Node) *testutil.Process {
	t.Helper()
	p := testutil.Spawn(t, exec.Command(program, node.Addr, path.Transport, path.Devices))
	p.Expect("started")
	return p
}

// ask sends an actor a command, and checks its answer.
func ask(t *testing.T, actor *testutil.Process, want any, words ...any) {
	t.Helper()
	actor.Send(words...)
	if got := actor.Line(); got != fmt.Sprint(want) {
		t.Fatalf("%v: got %q, want %v", words, got, want)
	}
}

// fewerInVM picks one of two numbers: the second is for the slow, emulated processor of `make test-rdma`.
func fewerInVM(host, vm int) int {
	if testutil.InVM() {
		return vm
	}
	return host
}

func put(t *testing.T, c *client.Client, key string, id uint64, size int) kvstore.Generation {
	t.Helper()
	generation, err := c.Put(t.Context(), key, pattern.New(id, size))
	must(t, err)
	return generation
}

func wantValue(t *testing.T, c *client.Client, key string, id uint64) {
	t.Helper()
	value, _, err := c.Get(t.Context(), key)
	must(t, err)
	if got := pattern.Identify(value); got != id {
		t.Fatalf("%s holds write %d, want %d", key, got, id)
	}
}

func key(i int) string { return fmt.Sprintf("key%07d", i) }
