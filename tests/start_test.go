package tests

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
)

// sharedKiB returns how much shared memory a process has touched.
func sharedKiB(pid int) (kib int) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "RssShmem:")
	_, _ = fmt.Sscan(rest, &kib)
	return kib
}

func TestASignalStopsANodeThatIsTakingItsMemory(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const memoryKiB = 2 << 20
		// A busy machine may keep the test from looking until the node has most of its memory.
		for range 5 {
			command := path.ServeCommand(t, fmt.Sprintf("--memory=%dKiB", memoryKiB))
			node := testutil.Spawn(t, command)
			testutil.Await(t, "the first pages", func() bool { return sharedKiB(node.PID()) > 0 || node.Answered() })
			node.Freeze()
			if sharedKiB(node.PID()) > memoryKiB/4 {
				node.Kill()
				continue
			}
			node.Signal(syscall.SIGTERM)
			node.Resume()
			must(t, node.Wait())
			if command.ProcessState.SysUsage().(*syscall.Rusage).Maxrss < memoryKiB {
				return
			}
		}
		t.Error("the node always took all of its memory before it stopped")
	}, testutil.Shm)
}
