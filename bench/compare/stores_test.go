package compare

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

const (
	// A set has workingSet bytes of values, or maxKeys: either is far more than the CPU's caches hold.
	workingSet, maxKeys = 512 << 20, 500_000
	roundTime           = 200 * time.Millisecond
	keyPrefix           = "bench/k/"
	// largeBatch is how many values of 1 MiB make a batch.
	largeBatch = 8
)

func keysOf(size int) int { return min(workingSet/size, maxKeys) }

// entrant is one store, reached by one path. It provides a contestant for each row that it takes part in.
type entrant struct {
	name    string
	servers []int
	// connect adds a client.
	connect func() load.Store
	// enters, if set, says in which rows it takes part.
	enters  func(row) bool
	callers []load.Caller
}

func hugePages(b *testing.B, size int) []byte {
	mapping, err := memory.Anonymous(size)
	must(b, err)
	b.Cleanup(func() { must(b, mapping.Close()) })
	return mapping.Bytes
}

func (e *entrant) clients(b *testing.B, count, size int) []load.Caller {
	for len(e.callers) < count {
		e.callers = append(e.callers, load.Caller{Store: e.connect(), Buffer: hugePages(b, max(size, largeBatch<<20))})
	}
	return e.callers[:count]
}

func (e *entrant) fill(b *testing.B, set *load.Set, size int) {
	must(b, set.Fill(b.Context(), e.clients(b, 1, size)[0]))
}

// verify compares every byte. An entrant that was in no row has nothing to show.
func (e *entrant) verify(b *testing.B, set *load.Set) {
	if len(e.callers) > 0 {
		must(b, set.Verify(b.Context(), e.callers[0]))
	}
}

func (e *entrant) contest(b *testing.B, set *load.Set, r row) contestant {
	callers := e.clients(b, r.Clients, r.Size)
	return contestant{name: e.name, servers: e.servers, round: func(d time.Duration) load.Result {
		result, err := set.Measure(b.Context(), callers, load.Workload{Op: r.Op, Batch: r.Batch, Zipf: r.Zipf, Duration: d})
		must(b, err)
		return result
	}}
}

func ours(b *testing.B, name string, path testutil.Path, nodes ...testutil.Node) *entrant {
	e := &entrant{name: name, connect: func() load.Store { return load.Of(path.Dial(b, nodes[0].Addr)) }}
	for _, node := range nodes {
		e.servers = append(e.servers, node.PID())
	}
	return e
}

func serve(b *testing.B) testutil.Node { return testutil.Shm.Serve(b, "--memory=1GiB") }

func rowsOf(size int) (rows []row) {
	shapes := []row{{Clients: 1, Batch: 1}}
	switch size {
	case 100:
		shapes = append(shapes, row{Clients: 1, Batch: 1, Zipf: true}, row{Clients: 1, Batch: 100}, row{Clients: 16, Batch: 1})
	case 1 << 20:
		shapes = append(shapes, row{Clients: 1, Batch: largeBatch}, row{Clients: 16, Batch: 1})
	}
	for _, r := range shapes {
		for _, r.Op = range []string{load.Get, load.Put, load.Mixed} {
			r.Table, r.Size = "stores", size
			rows = append(rows, r)
		}
	}
	return rows
}

func BenchmarkStores(b *testing.B) {
	for _, size := range []int{100, 4 << 10, 64 << 10, 1 << 20, 8 << 20, 64 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			node, set := serve(b), load.NewSet(keyPrefix, keysOf(size), size)
			entrants := slices.Concat(
				[]*entrant{ours(b, "shm", testutil.Shm, node), ours(b, "ucx", testutil.UCXOverTCP, node), ours(b, "grpc", testutil.GRPC, node), memcpy(b, size)},
				valkeyEntrants(b), memcachedEntrants(b))
			filled := map[string]bool{}
			for _, e := range entrants {
				if server := fmt.Sprint(e.servers); !filled[server] {
					e.fill(b, set, size)
					filled[server] = true
				}
			}
			bare := startHelper(b, "bare-tcp")
			for _, r := range rowsOf(size) {
				var contestants []contestant
				for _, e := range entrants {
					if e.enters == nil || e.enters(r) {
						contestants = append(contestants, e.contest(b, set, r))
					}
				}
				if isSingle(r) && r.Op != load.Mixed {
					contestants = append(contestants, bareTCP(b, bare, r))
				}
				race(b, r, max(roundTime, time.Duration(size)*6), contestants...)
			}
			for _, e := range entrants {
				e.verify(b, set)
			}
			// The timed puts wrote what was there, so new bytes must show that puts take effect.
			for _, e := range entrants {
				other := load.NewSet(keyPrefix, min(keysOf(size)/4, 1000), size)
				e.fill(b, other, size)
				e.verify(b, other)
			}
			ucxPerftest(b, size)
		})
	}
}

func isSingle(r row) bool { return r.Clients == 1 && r.Batch == 1 }

// The client and the nodes all take the same path to each other.
func BenchmarkReplicas(b *testing.B) {
	for _, path := range []testutil.Path{testutil.Shm, testutil.UCXOverTCP} {
		b.Run(path.Transport, func(b *testing.B) {
			r := row{Table: "replicas " + path.Transport, Op: load.Put, Size: 8 << 20, Clients: 1, Batch: 1}
			set := load.NewSet(keyPrefix, keysOf(r.Size), r.Size)
			var contestants []contestant
			for _, replicas := range []string{"1", "2"} {
				cluster := path.ServeCluster(b, 3, "--memory=768MiB", "--replicas", replicas, "--transport", path.Transport)
				e := ours(b, replicas, path, cluster.Nodes...)
				e.fill(b, set, r.Size)
				defer e.verify(b, set)
				contestants = append(contestants, e.contest(b, set, r))
			}
			race(b, r, time.Second, contestants...)
		})
	}
}
