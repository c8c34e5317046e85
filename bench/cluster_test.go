package bench

import (
	"context"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

// The time is from the kill to the first write of one of the victim's keys that succeeds.
func BenchmarkFailover(b *testing.B) {
	for _, role := range []string{"leader", "follower"} {
		b.Run(role, func(b *testing.B) {
			cluster := testutil.Shm.ServeCluster(b, 3)
			c := testutil.Shm.Dial(b, cluster.Addr())
			fill(b, c, 0, 10_000, 100)
			var times []time.Duration
			for range 10 {
				nodes := cluster.AwaitSettled(3).GetNodes()
				address := nodes[slices.IndexFunc(nodes, func(n *proto.NodeStatus) bool { return n.GetLeader() == (role == "leader") })].GetAddress()
				victim := slices.IndexFunc(cluster.Nodes, func(n testutil.Node) bool { return n.Addr == address })
				key := testutil.KeyOn(b, testutil.MapOf(b, address), address)
				time.Sleep(rand.N(time.Second)) // so that the kill falls anywhere in a lease
				killed := time.Now()
				cluster.Nodes[victim].Kill()
				testutil.Await(b, "a write", func() bool {
					_, err := c.Put(b.Context(), key, nil)
					return err == nil
				})
				times = append(times, time.Since(killed))
				cluster.Restart(victim)
			}
			slices.Sort(times)
			b.ReportMetric(times[len(times)/2].Seconds(), "median-s")
			b.ReportMetric(times[len(times)-1].Seconds(), "worst-s")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// The least that a fourth node can be sent is its share: a quarter of all replicas.
func BenchmarkJoin(b *testing.B) {
	const keys, size = 50_000, 4096
	cluster := testutil.Shm.ServeCluster(b, 3, "--memory=256MiB")
	fill(b, testutil.Shm.Dial(b, cluster.Addr()), 0, keys, size)
	began := time.Now()
	cluster.Add()
	var copied float64
	for _, node := range cluster.AwaitSettled(4).GetNodes() {
		copied += float64(node.GetCopiedBytes())
	}
	b.ReportMetric(copied/(2*keys*size/4), "times-least")
	b.ReportMetric(time.Since(began).Seconds(), "s")
	b.ReportMetric(0, "ns/op")
}

// Replicas spread the same keys over twice the memory, so the result depends on how many the CPU's caches hold.
func BenchmarkGetBesideOneNode(b *testing.B) {
	for _, count := range []int{100, 10_000, 500_000} {
		b.Run(strconv.Itoa(count), func(b *testing.B) { getInTurns(b, count) })
	}
}

func getInTurns(b *testing.B, count int) {
	const memory = "--memory=256MiB"
	clients := []*client.Client{testutil.Shm.Dial(b, testutil.Shm.Serve(b, memory).Addr), testutil.Shm.Dial(b, testutil.Shm.ServeCluster(b, 3, memory).Addr())}
	keys := make([]string, count)
	for i := range keys {
		keys[i] = key(i)
	}
	for _, c := range clients {
		fill(b, c, 0, len(keys), 100)
	}
	var spent [2]time.Duration
	dst, gets := make([]byte, 100), 0.0
	for ; b.Loop(); gets += float64(len(keys)) {
		for i, c := range clients {
			began := time.Now()
			for _, key := range keys {
				if _, _, err := c.GetInto(b.Context(), key, dst); err != nil {
					b.Fatal(err)
				}
			}
			spent[i] += time.Since(began)
		}
	}
	b.ReportMetric(float64(spent[0])/gets, "ns/get-one-node")
	b.ReportMetric(float64(spent[1])/gets, "ns/get-three-nodes")
	b.ReportMetric(0, "ns/op")
}

// Three nodes and sixteen callers share the machine with a busy loop on every core.
func BenchmarkFalseFailovers(b *testing.B) {
	if os.Getenv("RDRAM_TEST_LONG") == "" {
		b.Skip("this takes ten minutes; set RDRAM_TEST_LONG=1")
	}
	cluster := testutil.Shm.ServeCluster(b, 3, "--memory=512MiB")
	before := cluster.AwaitSettled(3).GetCluster().GetMapVersion()
	ctx, cancel := context.WithTimeout(b.Context(), 10*time.Minute)
	defer cancel()
	var load sync.WaitGroup
	var calls, failures atomic.Int64
	for range runtime.NumCPU() {
		testutil.Spawn(b, exec.Command("sha256sum", "/dev/zero"))
	}
	for worker := range 16 {
		c := []testutil.Path{testutil.Shm, testutil.UCXOverTCP, testutil.GRPC}[worker%3].Dial(b, cluster.Addr())
		value := make([]byte, []int{100, 64 << 10, 1 << 20, 8 << 20}[worker%4])
		load.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				_, err := c.Put(b.Context(), key(worker*4+i%4), value)
				if err == nil {
					_, _, err = c.GetInto(b.Context(), key(worker*4+i%4), value)
				}
				calls.Add(2)
				if err != nil {
					failures.Add(1)
				}
			}
		})
	}
	load.Wait()
	var lapses int
	for _, node := range cluster.Nodes {
		lapses += strings.Count(node.Log(), "the lease has ended")
	}
	b.ReportMetric(float64(cluster.AwaitSettled(3).GetCluster().GetMapVersion()-before), "map-changes")
	b.ReportMetric(float64(lapses), "lease-lapses")
	b.ReportMetric(float64(failures.Load()), "failed-calls")
	b.ReportMetric(float64(calls.Load()), "calls")
	b.ReportMetric(0, "ns/op")
}
