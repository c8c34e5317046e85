package compare

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// viewer's get is a view that is checked and released.
type viewer struct {
	load.Store
	client *client.Client
	last   *client.View
}

func (v *viewer) Get(ctx context.Context, call *load.Call) (err error) {
	if len(call.Keys) > 1 {
		return v.Store.Get(ctx, call)
	}
	if v.last != nil {
		v.last.Release()
	}
	v.last, _, err = v.client.View(ctx, call.Keys[0])
	if err == nil {
		call.Values[0] = v.last.Bytes()
	}
	return err
}

// Every size has as many keys, so that the caches hold as much of each.
func BenchmarkViews(b *testing.B) {
	node := serve(b)
	var contestants []contestant
	for _, size := range []int{100, 64 << 10, 1 << 20, 64 << 20} {
		set, c := load.NewSet(fmt.Sprint(size, "/"), 8, size), testutil.Shm.Dial(b, node.Addr)
		v := &viewer{Store: load.Of(c), client: c}
		e := &entrant{name: fmt.Sprint(size), servers: []int{node.PID()}, connect: func() load.Store { return v }}
		e.fill(b, set, size)
		defer func() { v.last.Release() }()
		contestants = append(contestants, e.contest(b, set, row{Op: load.Get, Size: size, Clients: 1, Batch: 1}))
	}
	race(b, row{Table: "views", Op: "view", Clients: 1, Batch: 1}, roundTime, contestants...)
}

// stallWatch puts keys one by one, and keeps the longest time.
type stallWatch struct {
	load.Store
	worst time.Duration
}

func (s *stallWatch) Put(ctx context.Context, call *load.Call) (err error) {
	for i := 0; i < len(call.Keys) && err == nil; i++ {
		start := time.Now()
		err = s.Store.Put(ctx, &load.Call{Keys: call.Keys[i:][:1], Values: call.Values[i:][:1]})
		s.worst = max(s.worst, time.Since(start))
	}
	return err
}

// randomReads follows a random cycle through all cache lines, so that each read waits for the one before.
func randomReads(name string, memory []byte) contestant {
	const line = 64
	order := rand.Perm(len(memory) / line)
	for i, at := range order {
		binary.LittleEndian.PutUint64(memory[at*line:], uint64(order[(i+1)%len(order)]*line))
	}
	var at uint64
	return contestant{name: name, round: func(d time.Duration) (result load.Result) {
		start := time.Now()
		for ; time.Since(start) < d; result.Operations += 1000 {
			for range 1000 {
				at = binary.LittleEndian.Uint64(memory[at:])
			}
		}
		result.Rate = float64(result.Operations) / time.Since(start).Seconds()
		return result
	}}
}

func BenchmarkManyKeys(b *testing.B) {
	r := row{Table: "keys", Op: load.Get, Size: 100, Clients: 1, Batch: 1}
	var contestants []contestant
	for _, keys := range []int{100_000, 10_000_000} {
		node, set := testutil.Shm.Serve(b, "--memory=2560MiB"), load.NewSet(keyPrefix, keys, r.Size)
		watch := &stallWatch{Store: load.Of(testutil.Shm.Dial(b, node.Addr))}
		e := &entrant{name: fmt.Sprint("get ", keys), servers: []int{node.PID()}, connect: func() load.Store { return watch }}
		start := time.Now()
		must(b, set.Fill(b.Context(), e.clients(b, 1, r.Size)[0]))
		filling := figure{Rate: float64(keys) / time.Since(start).Seconds(), Worst: watch.worst}
		save(b, row{Table: "stalls", Op: load.Put, Size: r.Size, Clients: 1, Batch: 1, Figures: map[string]figure{fmt.Sprint(keys): filling}})
		b.ReportMetric(float64(watch.worst)/1e6, "worst-put-ms")
		e.verify(b, set)
		status := testutil.Status(b, node.Addr)
		used := status.GetPool().GetUsedBytes() + status.GetMemory().GetIndexBytes()
		contestants = append(contestants, e.contest(b, set, r), randomReads(fmt.Sprint("read ", keys), hugePages(b, int(used))))
	}
	race(b, r, time.Second, contestants...)
}

const idleClients, idleTime = 500, 7 * time.Second

func holdIdleClients(args []string) error {
	for range idleClients {
		c, err := client.Dial(context.Background(), args[0], client.WithTransport(args[1]), client.WithDevices("none"))
		if err == nil {
			_, err = c.Put(context.Background(), "idle", nil)
		}
		if err != nil {
			return err
		}
	}
	fmt.Println("ready")
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}

// The idle clients share a process on the same machine, so their own work counts too.
func BenchmarkIdleClients(b *testing.B) {
	for _, path := range []testutil.Path{testutil.Shm, testutil.UCXOverTCP} {
		b.Run(path.Transport, func(b *testing.B) {
			node, set := serve(b), load.NewSet(keyPrefix, maxKeys, 100)
			e := ours(b, "alone", path, node)
			e.fill(b, set, 100)
			for _, op := range []string{load.Get, load.Put} {
				r := row{Table: "idle " + path.Transport, Op: op, Size: 100, Clients: 1, Batch: 1}
				crowded := e.contest(b, set, r)
				crowded.name, crowded.around = "crowded", func() func() {
					idle := startHelper(b, "idle-clients", node.Addr, path.Transport)
					time.Sleep(idleTime)
					return func() {
						idle.Kill()
						time.Sleep(time.Second)
					}
				}
				race(b, r, 2*time.Second, e.contest(b, set, r), crowded)
			}
		})
	}
}
