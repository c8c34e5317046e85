package compare

import (
	"fmt"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// A round is one start of a node. Its warm-up is another, which matters in a virtual machine whose host takes idle memory back.
func BenchmarkStart(b *testing.B) {
	for _, gibibytes := range []int{1, 4, 8} {
		b.Run(fmt.Sprint(gibibytes, "GiB"), func(b *testing.B) {
			size := gibibytes << 30
			race(b, single("start", size), 0,
				starter(b, "all cores", scaled(size)),
				starter(b, "one core", scaled(size), "taskset", "--cpu-list", strconv.Itoa(firstCPU(b))))
		})
	}
}

// starter times a node with this much memory from its exec until it is ready. wrapper is a command that runs the node.
func starter(b *testing.B, name string, memory int, wrapper ...string) contestant {
	return contestant{name: name, round: func(time.Duration) load.Result {
		command := testutil.Shm.ServeCommand(b, fmt.Sprint("--memory=", memory))
		if len(wrapper) > 0 {
			wrapped := exec.Command(wrapper[0], append(wrapper[1:], command.Args...)...)
			wrapped.Env = command.Env
			command = wrapped
		}
		began := time.Now()
		node := testutil.Ready(testutil.Spawn(b, command))
		took := time.Since(began)
		defer node.Kill()
		c := testutil.Shm.Dial(b, node.Addr)
		_, err := c.Put(b.Context(), "started", nil)
		must(b, err)
		must(b, c.Close())
		return load.Result{Operations: 1, Rate: 1 / took.Seconds(), P50: took, P99: took}
	}}
}

// firstCPU returns the lowest CPU on which this process may run.
func firstCPU(b *testing.B) (cpu int) {
	var mask unix.CPUSet
	must(b, unix.SchedGetaffinity(0, &mask))
	for !mask.IsSet(cpu) {
		cpu++
	}
	return cpu
}
