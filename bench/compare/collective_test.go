package compare

import (
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// job is a set of ranks. On each command they time a number of calls, and check the result of one more.
type job struct {
	name string
	// ranks are the processes that receive each command and answer it.
	ranks []*testutil.Process
}

func (j job) contest(b *testing.B, op string, size int) contestant {
	timed := func(calls int) (took time.Duration) {
		for _, rank := range j.ranks {
			rank.Send(op, size, calls)
		}
		for _, rank := range j.ranks {
			nanoseconds, err := strconv.Atoi(rank.Line())
			must(b, err)
			took = max(took, time.Duration(nanoseconds))
		}
		return took
	}
	each := timed(3) / 3
	return contestant{name: j.name, round: func(d time.Duration) load.Result {
		calls := max(int(d/each), 3)
		took := timed(calls)
		each = max(took/time.Duration(calls), 1)
		return load.Result{Operations: int64(calls), Rate: float64(calls) / took.Seconds()}
	}}
}

func startMPI(b *testing.B) job {
	// It listens on every interface, so it gets a network of its own.
	mpirun := testutil.Spawn(b, exec.Command("unshare", "--net", "--map-root-user", "sh", "-c", `ip link set lo up && exec "$@"`, "-",
		testutil.Program(b, "mpirun"), "--allow-run-as-root", "-n", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,sm", testutil.Program(b, "mpi_rank")))
	// Killed, it would leave its ranks behind.
	b.Cleanup(func() {
		mpirun.Signal(syscall.SIGTERM)
		_ = mpirun.Wait()
	})
	mpirun.Expect("joined")
	return job{"Open MPI", []*testutil.Process{mpirun}}
}

func startRanks(b *testing.B, path testutil.Path, node server, algorithm string) job {
	j := job{name: path.Transport + " " + algorithm}
	for rank := range 2 {
		j.ranks = append(j.ranks, testutil.Spawn(b, exec.Command(testutil.Program(b, "rank"), "rank",
			node.address, path.Transport, path.Devices, j.name, "2", fmt.Sprint(rank), algorithm)))
	}
	for _, rank := range j.ranks {
		rank.Expect("joined")
	}
	return j
}

func BenchmarkCollectives(b *testing.B) {
	node, mpi := serve(b), startMPI(b)
	for _, call := range []struct{ op, large string }{{"broadcast", "pipelined"}, {"all-reduce", "scattered"}} {
		b.Run(call.op, func(b *testing.B) {
			jobs := []job{mpi, startRanks(b, testutil.Shm, node, "selected")}
			for _, path := range []testutil.Path{testutil.Shm, testutil.TCP} {
				jobs = append(jobs, startRanks(b, path, node, "direct"), startRanks(b, path, node, call.large))
			}
			for _, size := range []int{8, 1 << 10, 8 << 10, 32 << 10, 128 << 10, 1 << 20, 2 << 20, 8 << 20, 64 << 20} {
				b.Run(sizeLabel(size), func(b *testing.B) {
					var contestants []contestant
					for _, j := range jobs {
						// Over keys, the largest calls take long and show nothing new.
						if size <= 8<<20 || !strings.HasPrefix(j.name, testutil.TCP.Transport) {
							contestants = append(contestants, j.contest(b, call.op, size))
						}
					}
					race(b, single(call.op, size), time.Second/20, contestants...)
				})
			}
		})
	}
}
