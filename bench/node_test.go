// Package bench measures a node in a process of its own. docs/performance.md has the results.
package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
)

var must = testutil.Must

func key(i int) string { return fmt.Sprintf("key%013d", i) }

func fill(b *testing.B, c *client.Client, from, to, size int) {
	b.Helper()
	value := make([]byte, size)
	for from < to {
		batch := make([]kvstore.Write, min(to-from, 10_000))
		for i := range batch {
			batch[i] = kvstore.Write{Key: key(from), Value: value}
			from++
		}
		must(b, c.PutBatch(b.Context(), batch))
	}
}

func BenchmarkSmallGet(b *testing.B) {
	c := testutil.Shm.Dial(b, testutil.Shm.Serve(b).Addr)
	keys := make([]string, 10_000)
	for i := range keys {
		keys[i] = key(i)
	}
	fill(b, c, 0, len(keys), 100)
	ctx, dst := b.Context(), make([]byte, 100)
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if _, _, err := c.GetInto(ctx, keys[i%len(keys)], dst); err != nil {
			b.Fatal(err)
		}
	}
}

// The count is of the whole client process, so it includes Go's timers and the lease's renewals.
func BenchmarkSystemCallsOfGets(b *testing.B) {
	const gets = 5_000_000
	node := testutil.Shm.Serve(b)
	fill(b, testutil.Shm.Dial(b, node.Addr), 0, 1, 100)
	calls := func(gets int) (total float64) {
		report := filepath.Join(b.TempDir(), "report")
		command := exec.Command("strace", "-f", "-c", "-U", "calls,name", "-o", report, testutil.Program(b, "actor"), node.Addr, "shm", "none")
		command.Stdin = strings.NewReader(fmt.Sprintln("get-many", key(0), gets))
		if output, err := command.CombinedOutput(); string(output) != "started\nok\n" {
			b.Fatalf("%v: %s", err, output)
		}
		text, err := os.ReadFile(report)
		must(b, err)
		words := strings.Fields(string(text))
		_, err = fmt.Sscan(words[len(words)-2], &total)
		must(b, err)
		return total
	}
	for b.Loop() {
		b.ReportMetric((calls(gets)-calls(0))/gets, "syscalls/get")
	}
	b.ReportMetric(0, "ns/op")
}

func BenchmarkIdleNode(b *testing.B) {
	node := testutil.Shm.Serve(b)
	for _, path := range []testutil.Path{testutil.Shm, testutil.UCXOverTCP, testutil.GRPC} {
		for range 4 {
			fill(b, path.Dial(b, node.Addr), 0, 1, 100)
		}
	}
	before := testutil.CPUTime(b, node.PID())
	for b.Loop() {
		time.Sleep(10 * time.Second)
	}
	b.ReportMetric(100*(testutil.CPUTime(b, node.PID())-before).Seconds()/b.Elapsed().Seconds(), "%-of-a-core")
	b.ReportMetric(0, "ns/op")
}

// Each session is a client of its own, with its own UCX workers, as on a thousand hosts. With RDRAM_TEST_RDMA it uses those devices.
func BenchmarkIdleUCXSessions(b *testing.B) {
	const first, more = 8, 1000
	path := testutil.UCXOverTCP
	if testutil.RDMA.Devices != "" {
		path = testutil.RDMA
	}
	for b.Loop() {
		node := path.Serve(b, "--max-sessions=2000")
		connect := func(count int) (mebibytes, descriptors float64) {
			for range count {
				c := path.Dial(b, node.Addr)
				fill(b, c, 0, 1, 100)
				_, _, err := c.Get(b.Context(), key(0))
				must(b, err)
			}
			// A node returns freed memory to the system every 5 s.
			time.Sleep(6 * time.Second)
			return footprint(b, node.PID())
		}
		// The first sessions pay for the workers that all share.
		memoryBefore, descriptorsBefore := connect(first)
		memory, descriptors := connect(more)
		b.ReportMetric((memory-memoryBefore)/more, "MiB/session")
		b.ReportMetric((descriptors-descriptorsBefore)/more, "descriptors/session")
	}
	b.ReportMetric(0, "ns/op")
}

// footprint returns a process's resident memory and the number of its open files.
func footprint(b *testing.B, pid int) (mebibytes, descriptors float64) {
	b.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
	must(b, err)
	var total, resident int
	_, err = fmt.Sscan(string(text), &total, &resident)
	must(b, err)
	files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	must(b, err)
	return float64(resident*os.Getpagesize()) / (1 << 20), float64(len(files))
}

func BenchmarkTenMillionKeys(b *testing.B) {
	const keys, first = 10_000_000, 1_000_000
	for b.Loop() {
		node := testutil.Shm.Serve(b, "--memory=2560MiB")
		c := testutil.Shm.Dial(b, node.Addr)
		fill(b, c, 0, first, 100)
		b.ReportMetric(float64(testutil.Status(b, node.Addr).GetMemory().GetHeapBytes())/(1<<20), "heap-MiB-at-1M")
		fill(b, c, first, keys, 100)
		s := testutil.Status(b, node.Addr)
		b.ReportMetric(float64(s.GetMemory().GetHeapBytes())/(1<<20), "heap-MiB-at-10M")
		overhead := s.GetPool().GetUsedBytes() + s.GetMemory().GetIndexBytes() - s.GetPool().GetPayloadBytes()
		b.ReportMetric(float64(overhead)/float64(s.GetKeys()), "overhead-B/key")
	}
	b.ReportMetric(0, "ns/op")
}
