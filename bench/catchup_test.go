package bench

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// A durable node is away while 1% of its values are overwritten. They take 1 GiB, or RDRAM_BENCH_CATCH_UP.
// Each of the three nodes is a replica of everything, so the others have nowhere to make new
// copies meanwhile, and all that is moved is for the one that returns.
func BenchmarkCatchUp(b *testing.B) {
	total, err := parse.Size(cmp.Or(os.Getenv("RDRAM_BENCH_CATCH_UP"), "1GiB"))
	must(b, err)
	for _, size := range []int{64 << 10, 1 << 10} {
		for _, fault := range []string{"paused", "killed"} {
			b.Run(fmt.Sprintf("%dKiB/%s", size>>10, fault), func(b *testing.B) { catchUp(b, int(total)/size, size, fault) })
		}
	}
}

func catchUp(b *testing.B, count, size int, fault string) {
	cluster := testutil.Shm.ServeDurableCluster(b, 3, "--replicas=3", "--memory=256MiB")
	away, c := cluster.Nodes[2], testutil.Shm.Dial(b, cluster.Nodes[0].Addr)
	// The disks set the pace, so that no write waits for room for too long.
	for from, step := 0, 32<<20/size; from < count; from += step {
		fill(b, c, from, min(from+step, count), size)
		must(b, c.Flush(b.Context()))
	}
	before := copiedBytes(cluster.AwaitSettled(3), away.Addr)

	if fault == "paused" {
		away.Freeze()
	} else {
		away.Kill()
	}
	cluster.Await(func(s *proto.StatusResponse) bool {
		return slices.ContainsFunc(s.GetNodes(), func(node *proto.NodeStatus) bool { return node.GetState() == "down" })
	})
	batch, value := make([]kvstore.Write, count/100), make([]byte, size)
	for i, number := range rand.Perm(count)[:len(batch)] {
		batch[i] = kvstore.Write{Key: key(number), Value: value}
	}
	must(b, c.PutBatch(b.Context(), batch))

	began := time.Now()
	if fault == "paused" {
		away.Resume()
	} else {
		cluster.Restart(2)
	}
	moved := copiedBytes(cluster.AwaitSettled(3), "") - before
	b.ReportMetric(100*float64(moved)/float64(count*size), "%-moved")
	b.ReportMetric(time.Since(began).Seconds(), "s")
	b.ReportMetric(0, "ns/op")
}

// copiedBytes sums what the nodes have moved since they started, but for the node at one address.
func copiedBytes(status *proto.StatusResponse, except string) (bytes uint64) {
	for _, node := range status.GetNodes() {
		if node.GetAddress() != except {
			bytes += node.GetCopiedBytes()
		}
	}
	return bytes
}
