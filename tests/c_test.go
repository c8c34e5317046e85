package tests

import (
	"os/exec"
	"testing"

	"github.com/remotedram/remotedram/internal/testbed"
	"github.com/remotedram/remotedram/proto"
)

// These programs are built with AddressSanitizer, which fails them on a leak too.

func TestTheCExampleRunsClean(t *testing.T) {
	example := testbed.Spawn(t, exec.Command(testbed.Program(t, "c_example"), testbed.Shm.Serve(t).Addr))
	example.Expect("the same put again: condition failed")
	example.Expect("from byte 7: remote memory")
	must(t, example.Wait())
	if log := example.Log(); log != "" {
		t.Fatal(log)
	}
}

func TestTheCLibraryKeepsItsContract(t *testing.T) {
	testbed.Run(t, func(t *testing.T, path testbed.Path) {
		node := path.Serve(t)
		program := testbed.Spawn(t, exec.Command(testbed.Program(t, "c_contract"), node.Addr, path.Transport, path.Devices))
		program.Expect("freeze")
		node.Freeze()
		program.Send()
		program.Expect("resume")
		node.Resume()
		program.Send()
		program.Expect("check that nothing is held")
		testbed.AwaitStatus(t, node.Addr, testbed.NothingHeld)
		program.Send()
		must(t, program.Wait())
	})
}

func TestTheDriversLayerKeepsTensorStoresRules(t *testing.T) {
	testbed.Run(t, func(t *testing.T, path testbed.Path) {
		node := path.Serve(t)
		testbed.SetPolicy(t, node.Addr, &proto.PolicyChange{Prefix: []byte("cache/"), Mode: new("cache")})
		must(t, testbed.Spawn(t, exec.Command(testbed.Program(t, "store_check"), node.Addr, path.Transport, path.Devices)).Wait())
	})
}
