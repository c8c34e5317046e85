package compare

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// python runs one of the contestants of rounds.py, and returns it for an operation.
func python(b *testing.B, name string, server int, args ...any) func(op string) contestant {
	command := exec.Command("python", "rounds.py")
	for _, arg := range args {
		command.Args = append(command.Args, fmt.Sprint(arg))
	}
	p := testutil.Spawn(b, command)
	p.Expect("ready")
	b.Cleanup(func() {
		p.Send("verify")
		p.Expect("ok")
	})
	return func(op string) contestant {
		c := contestant{name: name, client: p.PID(), round: func(d time.Duration) (r load.Result) {
			p.Send(op, d.Seconds())
			_, err := fmt.Sscan(p.Line(), &r.Operations, &r.Rate, &r.P50, &r.P99)
			must(b, err)
			return r
		}}
		if server != 0 {
			c.servers = []int{server}
		}
		return c
	}
}

func eachSize(b *testing.B, table string, sizes []int, contestants func(b *testing.B, size int) []func(op string) contestant) {
	for _, size := range sizes {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			both := contestants(b, size)
			for _, op := range []string{load.Get, load.Put} {
				race(b, row{Table: table, Op: op, Size: size, Clients: 1, Batch: 1}, time.Second/2, both[0](op), both[1](op))
			}
		})
	}
}

func BenchmarkPython(b *testing.B) {
	eachSize(b, "python", []int{100, 1 << 20, 8 << 20, 64 << 20}, func(b *testing.B, size int) []func(string) contestant {
		node, set := serve(b), load.NewSet(keyPrefix, keysOf(size), size)
		e := ours(b, "Go", testutil.Shm, node)
		e.fill(b, set, size)
		inGo := func(op string) contestant { return e.contest(b, set, row{Op: op, Size: size, Clients: 1, Batch: 1}) }
		return []func(string) contestant{inGo, python(b, "Python", node.PID(), "client", node.Addr, size, keyPrefix, keysOf(size))}
	})
}

func BenchmarkPythonWorkers(b *testing.B) {
	const size = 128 << 10
	node := serve(b)
	ours, files := python(b, "remotedram", node.PID(), "samples", node.Addr, size), python(b, "files", 0, "samples", folderInMemory(b), size)
	memcpy := python(b, "memcpy", 0, "samples", "memory", size)
	race(b, row{Table: "workers", Op: load.Get, Size: size, Clients: 4, Batch: 1}, time.Second, ours(load.Get), files(load.Get), memcpy(load.Get))
}

var chunkSizes = []int{1 << 20, 8 << 20}

func BenchmarkTensorStore(b *testing.B) {
	eachSize(b, "tensorstore", chunkSizes, func(b *testing.B, size int) []func(string) contestant {
		node, plain := serve(b), startHelper(b, "plain-server")
		return []func(string) contestant{
			python(b, "remotedram", node.PID(), "tensorstore", node.Addr, size), python(b, "plain server", plain.PID(), "tensorstore", plain.Addr, size),
		}
	})
}

func BenchmarkZarr(b *testing.B) {
	eachSize(b, "zarr", chunkSizes, func(b *testing.B, size int) []func(string) contestant {
		node, folder := serve(b), folderInMemory(b)
		return []func(string) contestant{python(b, "remotedram", node.PID(), "zarr", node.Addr, size), python(b, "LocalStore", 0, "zarr", folder, size)}
	})
}

func folderInMemory(b *testing.B) string {
	folder, err := os.MkdirTemp("/dev/shm", "rdram-bench-") //nolint:usetesting // it must be in memory
	must(b, err)
	b.Cleanup(func() { must(b, os.RemoveAll(folder)) })
	return folder
}

func BenchmarkCheckpoints(b *testing.B) {
	const size = 2 << 30
	node := testutil.Shm.Serve(b, "--memory=4200MiB") // a save lies beside the one that it replaces
	ours := python(b, "remotedram", node.PID(), "checkpoint", "rdram://"+node.Addr+"/run", size)
	one, two := python(b, "1 thread", 0, "checkpoint", folderInMemory(b), size, 1), python(b, "2 threads", 0, "checkpoint", folderInMemory(b), size, 2)
	race(b, row{Table: "checkpoints", Op: "save", Size: size, Clients: 1, Batch: 1}, time.Second, ours(load.Put), one(load.Put), two(load.Put))
	race(b, row{Table: "checkpoints", Op: "load", Size: size, Clients: 1, Batch: 1}, time.Second, ours(load.Get), one(load.Get))
}
