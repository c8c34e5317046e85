package compare

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/network"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/versions"
)

// repeat makes a call for a time, and at least once.
func repeat(d time.Duration, call func() error) (r load.Result, _ error) {
	var latencies []time.Duration
	start := time.Now()
	for before := start; before.Sub(start) < d; before = time.Now() {
		if err := call(); err != nil {
			return r, err
		}
		latencies = append(latencies, time.Since(before))
	}
	r.Operations, r.Rate = int64(len(latencies)), float64(len(latencies))/time.Since(start).Seconds()
	slices.Sort(latencies)
	r.P50, r.P99 = latencies[len(latencies)/2], latencies[len(latencies)*99/100]
	return r, nil
}

const (
	stripedNodes, stripedSize = 4, 256 << 20
	linkRate                  = "1gbit"
)

// serveLargeGets stores one value whole and one striped, and then times the gets that each line of its input asks for. Its
// argument is the cluster's address.
func serveLargeGets(args []string) error {
	ctx, buffer := context.Background(), pattern.New(1, stripedSize)
	c, err := client.Dial(ctx, args[0], client.WithTransport("tcp"))
	if err != nil {
		return err
	}
	_, wholeErr := c.Put(ctx, "whole", buffer, kvstore.Whole())
	_, stripedErr := c.Put(ctx, "striped", buffer)
	if err := errors.Join(wholeErr, stripedErr); err != nil {
		return err
	}
	get := func(key string) error {
		_, _, err := c.GetInto(ctx, key, buffer)
		return err
	}
	// This reads as `rdram get` does.
	stream := func(key string) error {
		r, _, err := c.NewReader(ctx, key)
		for part := range slices.Chunk(buffer, 4<<20) {
			if err == nil {
				_, err = io.ReadFull(r, part)
			}
		}
		if r != nil {
			err = errors.Join(err, r.Close())
		}
		return err
	}
	calls := map[string]func() error{
		"whole": func() error { return get("whole") }, "striped": func() error { return get("striped") }, "stream": func() error { return stream("striped") },
	}
	fmt.Println("ready")
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		clear(buffer)
		r, err := repeat(time.Millisecond, calls[lines.Text()])
		if err != nil || pattern.Identify(buffer) != 1 {
			return errors.Join(err, errors.New("the value did not come back"))
		}
		fmt.Println(r.Operations, r.Rate, int64(r.P50), int64(r.P99))
	}
	return nil
}

func BenchmarkStripes(b *testing.B) {
	for _, replicas := range []int{1, 2} {
		b.Run(fmt.Sprint(replicas), func(b *testing.B) {
			net := network.New(b, stripedNodes+1)
			var addresses []string
			var pids []int
			for host := range stripedNodes {
				addresses = append(addresses, net.IP(host)+":7400")
				net.Limit(host, linkRate)
				node := testutil.Ready(testutil.Spawn(b, net.Command(host, testutil.Program(b, "rdram"), "serve", "--insecure", "--devices=none", "--transport=tcp",
					"--listen", addresses[host], "--join", addresses[0], fmt.Sprint("--bootstrap-expect=", stripedNodes), fmt.Sprint("--replicas=", replicas))))
				pids = append(pids, node.PID())
			}
			testutil.Await(b, "the cluster", func() bool {
				status, err := net.Command(stripedNodes, testutil.Program(b, "rdram"), "status", "--addr", addresses[0]).Output()
				return err == nil && strings.Contains(string(status), "4 of 4") && !strings.Contains(string(status), "moving")
			})
			getter := testutil.Spawn(b, net.Command(stripedNodes, helperCommand(b).Path, "large-gets", addresses[0]))
			getter.Expect("ready")
			var contestants []contestant
			for _, name := range []string{"whole", "striped", "stream"} {
				contestants = append(contestants, contestant{name: name, client: getter.PID(), servers: pids, round: func(time.Duration) (r load.Result) {
					getter.Send(name)
					_, err := fmt.Sscan(getter.Line(), &r.Operations, &r.Rate, &r.P50, &r.P99)
					must(b, err)
					return r
				}})
			}
			race(b, single(load.Get, stripedSize), roundTime, contestants...)
		})
	}
}

// committer returns a contestant that changes one key of a name with so many, from the start of a transaction to its commit.
func committer(b *testing.B, c *client.Client, nodes server, name string, keys int) contestant {
	ctx, value := b.Context(), pattern.New(1, 1<<10)
	commit := func(batch []kvstore.Write) error {
		tx, err := versions.Begin(ctx, c, name, versions.BeginOptions{})
		if err != nil {
			return err
		}
		defer tx.Abort()
		if err := tx.PutBatch(ctx, batch); err != nil {
			return err
		}
		v, err := tx.Commit(ctx, versions.CommitOptions{})
		if err == nil && v.Keys != int64(keys) {
			return fmt.Errorf("the version has %d keys", v.Keys)
		}
		return err
	}
	all := make([]kvstore.Write, keys)
	for i := range all {
		all[i] = kvstore.Write{Key: fmt.Sprintf("array/c/%d/%d", i/1000, i%1000), Value: value}
	}
	must(b, commit(all))
	return contestant{name: name, servers: nodes.pids, round: func(d time.Duration) load.Result {
		r, err := repeat(d, func() error { return commit([]kvstore.Write{{Key: all[rand.IntN(keys)].Key, Value: value}}) })
		must(b, err)
		return r
	}}
}

func BenchmarkCommits(b *testing.B) {
	for _, setting := range []struct {
		path  testutil.Path
		nodes int
	}{{testutil.Shm, 1}, {testutil.TCP, 3}} {
		b.Run(setting.path.Name, func(b *testing.B) {
			cluster := setting.path.ServeCluster(b, setting.nodes, nodeFlags("--memory=1GiB")...)
			c, nodes, value := setting.path.Dial(b, cluster.Addr()), site{}.serverOf(b, cluster.Nodes...), pattern.New(1, 1<<10)
			put := contestant{name: "put", servers: nodes.pids, round: func(d time.Duration) load.Result {
				r, err := repeat(d, func() error {
					_, err := c.Put(b.Context(), "plain", value)
					return err
				})
				must(b, err)
				return r
			}}
			race(b, single("commit", len(value)), roundTime, committer(b, c, nodes, "large", scaled(100_000)), put)
		})
	}
}

func BenchmarkWeights(b *testing.B) {
	const size = 2 << 30
	node := serve(b, "--memory=4200MiB") // a version lies beside the one that it replaces
	all := []func(string) contestant{
		python(b, "remotedram", node.pids, "weights", node.address, size),
		python(b, "safetensors", nil, "weights", folderInMemory(b), size),
		python(b, "memcpy", nil, "weights", "memory", size),
	}
	b.Run("publish", func(b *testing.B) {
		race(b, single("publish", size), roundTime, all[0](load.Put), all[1](load.Put), all[2](load.Put))
	})
	b.Run("load", func(b *testing.B) {
		race(b, single("load", size), roundTime, all[0](load.Get), all[1](load.Get), all[2](load.Get))
	})
}
