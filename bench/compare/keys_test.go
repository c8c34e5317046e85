package compare

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
)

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

// keyedNode is a node with a number of keys of 16 B, whose values have smallSize bytes.
type keyedNode struct {
	server
	name   string
	keys   int
	set    *load.Set
	filled bool
}

func startKeyedNode(b *testing.B, name string, keys int) *keyedNode {
	return &keyedNode{server: serve(b, "--memory=2560MiB"), name: name, keys: keys, set: load.NewSet(keyPrefix, keys, smallSize)}
}

// ensureFilled fills the node in batches, unless an earlier row has filled it.
func (n *keyedNode) ensureFilled(b *testing.B) {
	if !n.filled {
		fill(b, n.server, n.set, smallSize)
		n.filled = true
	}
}

// memory returns the bytes that the node uses for its keys, and how many of those are the keys and values themselves.
func (n *keyedNode) memory(b *testing.B) (used, payload float64) {
	status := testutil.Status(b, n.address)
	return float64(status.GetPool().GetUsedBytes() + status.GetMemory().GetIndexBytes()), float64(status.GetPool().GetPayloadBytes())
}

// All rows share two nodes, because 10 million keys take long to store.
func BenchmarkManyKeys(b *testing.B) {
	few, many := startKeyedNode(b, "few", scaled(100_000)), startKeyedNode(b, "many", scaled(10_000_000))
	nodes, shm := []*keyedNode{few, many}, ours(site{}, testutil.Shm)
	run := func(name string, measure func(*testing.B)) {
		b.Run(name, func(b *testing.B) {
			few.ensureFilled(b)
			many.ensureFilled(b)
			measure(b)
		})
	}
	b.Run("fill", func(b *testing.B) {
		r := single(load.Put, smallSize)
		r.Values = map[string]float64{}
		for _, n := range nodes {
			caller := shm.bulkCaller(b, n.server, smallSize)
			watch := &stallWatch{Store: caller.Store}
			must(b, n.set.Fill(b.Context(), load.Caller{Store: watch, Buffer: caller.Buffer}))
			r.Values[n.name], n.filled = float64(watch.worst), true
		}
		save(b, r)
	})
	run("memory", func(b *testing.B) {
		used, payload := many.memory(b)
		save(b, row{Size: smallSize, Values: map[string]float64{"overhead": (used - payload) / float64(many.keys)}})
	})
	run("get", func(b *testing.B) {
		r := single(load.Get, smallSize)
		var contestants []contestant
		for _, n := range nodes {
			gets := shm.contest(b, n.server, n.set, r)
			gets.name = "get " + n.name
			used, _ := n.memory(b)
			contestants = append(contestants, gets, randomReads("read "+n.name, hugePages(b, int(used))))
		}
		race(b, r, 2*roundTime, contestants...)
	})
	for _, path := range []testutil.Path{testutil.Shm, testutil.TCP} {
		run("listing-"+path.Transport, func(b *testing.B) { raceListing(b, path, few, many) })
	}
	for _, n := range nodes {
		if n.filled {
			verify(b, n.server, n.set, smallSize)
		}
	}
}

// raceListing measures puts to the node of many keys in three ways: alone, while another process lists that node, and
// while it lists the other node. The last is the control, which takes the cores in the same way but shares no lock.
func raceListing(b *testing.B, path testutil.Path, few, many *keyedNode) {
	r := single(load.Put, smallSize)
	idle := ours(site{}, path).contest(b, many.server, many.set, r)
	idle.name = "idle"
	beside := func(name string, listed *keyedNode) contestant {
		lister, c := startHelper(b, "lister", listed.address, path.Transport, strconv.Itoa(listed.keys)), idle
		c.name, c.others = name, []int{lister.PID()}
		if listed != many {
			c.others = append(c.others, listed.pids...)
		}
		c.before = func() {
			lister.Send("start")
			lister.Expect("listing")
		}
		c.after = func() {
			lister.Send("stop")
			lister.Expect("stopped")
		}
		return c
	}
	race(b, r, 4*roundTime, idle, beside("listing", many), beside("control", few))
}

// serveListings lists a node's keys again and again. One line of input starts it, and the next pauses it. Its
// arguments are the node's address, the transport, and the number of keys that each whole listing must have.
func serveListings(args []string) error {
	c, err := client.Dial(context.Background(), args[0], client.WithTransport(args[1]), client.WithDevices("none"))
	if err != nil {
		return err
	}
	commands := make(chan struct{}, 1)
	go func() {
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			commands <- struct{}{}
		}
		os.Exit(0)
	}()
	fmt.Println("ready")
	var query kvstore.Query
	for listed := 0; ; {
		<-commands
		fmt.Println("listing")
		for len(commands) == 0 {
			page, err := c.List(context.Background(), query)
			if err != nil {
				return err
			}
			query.Start, listed = page.Next, listed+len(page.Entries)
			if page.Next != "" {
				continue
			}
			if strconv.Itoa(listed) != args[2] {
				return fmt.Errorf("a listing had %d keys, want %s", listed, args[2])
			}
			listed = 0
		}
		<-commands
		fmt.Println("stopped")
	}
}
