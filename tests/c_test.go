package tests

import (
	"os/exec"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

// These programs are built with AddressSanitizer, which fails them on a leak too.

func TestTheCExampleRunsClean(t *testing.T) {
	example := testutil.Spawn(t, exec.Command(testutil.Program(t, "c_example"), testutil.Shm.Serve(t).Addr))
	example.Expect("the same put again: condition failed")
	example.Expect("from byte 7: remote memory")
	must(t, example.Wait())
	if log := example.Log(); log != "" {
		t.Fatal(log)
	}
}

func TestTheCLibraryKeepsItsContract(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		testutil.SkipOnSim(t, "a forked child keeps the provider's sockets")
		node := path.Serve(t)
		program := testutil.Spawn(t, exec.Command(testutil.Program(t, "c_contract"), node.Addr, path.Transport, path.Devices))
		program.Expect("freeze")
		node.Freeze()
		program.Send()
		program.Expect("resume")
		node.Resume()
		program.Send()
		program.Expect("check that nothing is held")
		testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
		program.Send()
		must(t, program.Wait())
	})
}

func TestTheDriversLayerKeepsTensorStoresRules(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t)
		testutil.SetPolicy(t, node.Addr, &proto.PolicyChange{Prefix: []byte("cache/"), Mode: new("cache")})
		must(t, testutil.Spawn(t, exec.Command(testutil.Program(t, "store_check"), node.Addr, path.Transport, path.Devices)).Wait())
	})
}
