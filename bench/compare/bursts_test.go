package compare

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// A burst of puts lasts at least burstTime, and a pause as long follows it. The gets beside them are probeGap apart.
const burstTime, probeGap = 10 * time.Millisecond, time.Millisecond

// serveBursts puts in bursts until it is killed. It takes a node's address, the transport, and the size of the values.
func serveBursts(args []string) error {
	size, err := strconv.Atoi(args[2])
	if err != nil {
		return err
	}
	c, err := client.Dial(context.Background(), args[0], client.WithTransport(args[1]), client.WithDevices("none"))
	if err != nil {
		return err
	}
	value := slices.Repeat([]byte{1}, size)
	fmt.Println("ready")
	for ; ; time.Sleep(burstTime) {
		for start := time.Now(); time.Since(start) < burstTime; {
			if _, err := c.Put(context.Background(), "burst", value); err != nil {
				return err
			}
		}
	}
}

// probes returns a contestant that makes a small get on tcp now and then.
func probes(b *testing.B, node server, set *load.Set) contestant {
	callers := ours(site{}, testutil.TCP).callers(b, node, single(load.Get, smallSize))
	return contestant{servers: node.pids, round: func(d time.Duration) load.Result {
		var times []time.Duration
		for start := time.Now(); time.Since(start) < d; time.Sleep(probeGap) {
			began := time.Now()
			must(b, set.Verify(b.Context(), callers[0]))
			times = append(times, time.Since(began))
		}
		slices.Sort(times)
		count := len(times)
		return load.Result{Operations: int64(count), Rate: float64(count) / d.Seconds(), P50: times[count/2], P99: times[count*99/100]}
	}}
}

// BenchmarkBursts shows how long a client that is mostly idle waits while another keeps the node busy.
func BenchmarkBursts(b *testing.B) {
	node, set := serve(b), load.NewSet(keyPrefix, 1, smallSize)
	fill(b, node, set, smallSize)
	idle := probes(b, node, set)
	idle.name = "idle"
	beside := func(path testutil.Path, size int) contestant {
		var neighbour *testutil.Process
		c := idle
		c.name = path.Transport + " " + sizeLabel(size)
		c.before = func() { neighbour = startHelper(b, "bursts", node.address, path.Transport, strconv.Itoa(size)).Process }
		c.after = func() { neighbour.Kill() }
		return c
	}
	race(b, single(load.Get, smallSize), 4*roundTime,
		idle, beside(testutil.Shm, smallSize), beside(testutil.TCP, smallSize), beside(testutil.TCP, 64<<20))
}
