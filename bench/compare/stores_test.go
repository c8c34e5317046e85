package compare

import (
	"os/exec"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/network"
)

const (
	// A set has workingSet bytes of values, or maxKeys: either is far more than the CPU's caches hold.
	workingSet, maxKeys = 512 << 20, 500_000
	roundTime           = 200 * time.Millisecond
	keyPrefix           = "bench/k/"
	smallSize           = 100
	// Values of largeFrom bytes or more are large: the time to copy them counts for more than the time of a call.
	largeFrom = 64 << 10
)

func keysOf(size int) int { return scaled(min(workingSet/size, maxKeys)) }

// site is where the servers run, and how clients reach them. The zero site is loopback without TLS.
type site struct {
	// line, if set, has the servers at its far end.
	line *network.DelayLine
	// secrets, if set, turns TLS on.
	secrets *testutil.Secrets
}

func (s site) ip() string {
	if s.line != nil {
		return network.FarIP
	}
	return "127.0.0.1"
}

func (s site) spawn(b *testing.B, command *exec.Cmd) *testutil.Process {
	if s.line != nil {
		command = s.line.AtFarEnd(command)
	}
	return testutil.Spawn(b, command)
}

// server is the running processes of one store.
type server struct {
	address string
	// socket is the path of its Unix socket, if it has one beside its address.
	socket string
	pids   []int
	pages  []func(path string) string
}

// store is a server, and the ways of calling it. The first entrant fills the server and verifies it.
type store struct {
	start    func(*testing.B) server
	entrants []entrant
}

func (s store) keepsKeys() bool { return s.entrants[0].baseline == nil }

// entrant is one way of calling a store. It provides a contestant for each row that it enters.
type entrant struct {
	name string
	// connect adds a client, until the benchmark ends. Each call of the result adds a caller of that client.
	connect func(*testing.B, server) func() load.Store
	// enters, if set, says in which rows it takes part.
	enters func(row) bool
	// baseline is set in place of connect if the server keeps no keys. It makes the contestant itself.
	baseline func(*testing.B, server, row) contestant
}

// in returns the entrant, restricted to some of its rows.
func (e entrant) in(enters func(row) bool) entrant {
	before := e.enters
	e.enters = func(r row) bool { return enters(r) && (before == nil || before(r)) }
	return e
}

func hugePages(b *testing.B, size int) []byte {
	mapping, err := memory.Anonymous(max(size, memory.PageSize))
	must(b, err)
	b.Cleanup(func() { must(b, mapping.Close()) })
	return mapping.Bytes[:size]
}

// bulkCaller returns a caller for filling and verifying, whose buffer fits a large batch of small values.
func (e entrant) bulkCaller(b *testing.B, s server, size int) load.Caller {
	return load.Caller{Store: e.connect(b, s)(), Buffer: hugePages(b, max(size, 128<<10))}
}

// callers connects the clients of a row.
func (e entrant) callers(b *testing.B, s server, r row) (callers []load.Caller) {
	const cacheLines = 128 // no two callers write to the same pair of lines
	stride := (r.Size*r.Batch + cacheLines - 1) / cacheLines * cacheLines
	var newCaller func() load.Store
	for buffer := range slices.Chunk(hugePages(b, r.Clients*stride), stride) {
		if newCaller == nil || !r.Shared {
			newCaller = e.connect(b, s)
		}
		callers = append(callers, load.Caller{Store: newCaller(), Buffer: buffer})
	}
	return callers
}

func (e entrant) contest(b *testing.B, s server, set *load.Set, r row) contestant {
	if e.baseline != nil {
		return e.baseline(b, s, r)
	}
	callers := e.callers(b, s, r)
	return contestant{name: e.name, servers: s.pids, pages: s.pages, round: func(d time.Duration) load.Result {
		result, err := set.Measure(b.Context(), callers, load.Workload{Op: r.Op, Batch: r.Batch, Duration: d})
		must(b, err)
		return result
	}}
}

// arena runs the rows of one size of value. It starts and fills a store when the first row needs it, so that a single
// row is quick to run.
type arena struct {
	// b is the benchmark whose sub-benchmarks the rows are. The servers run until it ends.
	b      *testing.B
	site   site
	size   int
	set    *load.Set
	stores []store
	// servers has the stores that run, by their index in stores. entered has the names of the entrants so far.
	servers map[int]server
	entered map[string]bool
}

// compete runs the rows, which all have values of one size, as sub-benchmarks. It then verifies the stores.
func compete(b *testing.B, at site, rows []row, stores ...store) {
	size := rows[0].Size
	b.Run(sizeLabel(size), func(b *testing.B) {
		a := &arena{
			b: b, site: at, size: size, set: load.NewSet(keyPrefix, keysOf(size), size), stores: stores,
			servers: map[int]server{}, entered: map[string]bool{},
		}
		for _, r := range rows {
			b.Run(r.label(), func(b *testing.B) { a.run(b, r) })
		}
		a.verify()
	})
}

func (a *arena) server(index int) server {
	if _, runs := a.servers[index]; !runs {
		s := a.stores[index].start(a.b)
		if a.stores[index].keepsKeys() {
			must(a.b, a.set.Fill(a.b.Context(), a.stores[index].entrants[0].bulkCaller(a.b, s, a.size)))
		}
		a.servers[index] = s
	}
	return a.servers[index]
}

func (a *arena) run(b *testing.B, r row) {
	var entries []func() contestant
	for i, s := range a.stores {
		for _, e := range s.entrants {
			if regexp.MustCompile(*only).MatchString(e.name) && (e.enters == nil || e.enters(r)) {
				filled := a.server(i)
				entries = append(entries, func() contestant { return e.contest(b, filled, a.set, r) })
				a.entered[e.name] = true
			}
		}
	}
	// Filling and verifying go without the delay. The clients connect only once it is set, because congestion control
	// sizes a connection's window by the shortest round trip that it has seen.
	var others []int
	if line := a.site.line; line != nil {
		line.SetDelay(r.Delay)
		defer line.SetDelay(0)
		others = []int{line.PID()}
	}
	contestants := make([]contestant, len(entries))
	for i, connect := range entries {
		contestants[i] = connect()
		contestants[i].others = others
	}
	// A round must fit several calls of each caller.
	race(b, r, max(roundTime, time.Duration(a.size)*5, time.Duration(r.Clients)*time.Millisecond), contestants...)
}

// verify compares every byte of every key. The timed puts wrote what was there, so each entrant then puts new bytes and
// reads them back.
func (a *arena) verify() {
	ctx := a.b.Context()
	for i, s := range a.servers {
		if !a.stores[i].keepsKeys() {
			continue
		}
		must(a.b, a.set.Verify(ctx, a.stores[i].entrants[0].bulkCaller(a.b, s, a.size)))
		for _, e := range a.stores[i].entrants {
			if a.entered[e.name] {
				other, caller := load.NewSet(keyPrefix, min(max(keysOf(a.size)/8, 1), 1000), a.size), e.bulkCaller(a.b, s, a.size)
				must(a.b, other.Fill(ctx, caller))
				must(a.b, other.Verify(ctx, caller))
			}
		}
	}
}

// shape is how a row calls, whatever its operation and size.
type shape struct {
	clients, batch int
	shared         bool
}

var (
	oneClient = shape{clients: 1, batch: 1}
	batches   = shape{clients: 1, batch: 100}
)

func clients(count int) shape { return shape{clients: count, batch: 1} }
func callers(count int) shape { return shape{clients: count, batch: 1, shared: true} }

// getsAndPuts returns a row of gets and a row of puts for each shape.
func getsAndPuts(size int, shapes ...shape) (rows []row) {
	for _, s := range shapes {
		for _, op := range []string{load.Get, load.Put} {
			rows = append(rows, row{Op: op, Size: size, Clients: s.clients, Batch: s.batch, Shared: s.shared})
		}
	}
	return rows
}

func BenchmarkStores(b *testing.B) {
	var local site
	node := nodeStore(local,
		ours(local, testutil.TCP),
		ours(local, testutil.Shm).in(func(r row) bool { return r.Clients <= 16 }),
		ours(local, testutil.GRPC).in(func(r row) bool { return r.Clients == 1 }))
	stores := slices.Concat([]store{node, memcpyStore(), bareTCPStore(local)}, valkeyStores(local), memcachedStores(local))
	small := getsAndPuts(smallSize, oneClient, batches, clients(16), clients(256), callers(16), callers(256))
	for _, rows := range [][]row{
		slices.Insert(small, 2, single(load.Mixed, smallSize)),
		getsAndPuts(4<<10, oneClient),
		getsAndPuts(64<<10, oneClient),
		getsAndPuts(1<<20, oneClient, clients(16)),
		getsAndPuts(8<<20, oneClient),
		getsAndPuts(64<<20, oneClient),
	} {
		compete(b, local, rows, stores...)
	}
}

func BenchmarkTLS(b *testing.B) {
	secrets := testutil.NewSecrets(b)
	secured := site{secrets: &secrets}
	stores := append([]store{nodeStore(secured, ours(secured, testutil.TCP))}, valkeyStores(secured)...)
	compete(b, secured, getsAndPuts(smallSize, oneClient, batches, clients(16)), stores...)
	compete(b, secured, getsAndPuts(1<<20, oneClient), stores...)
	compete(b, secured, getsAndPuts(8<<20, oneClient), stores...)
}

func BenchmarkDelay(b *testing.B) {
	far := site{line: network.NewDelayLine(b)}
	stores := slices.Concat([]store{nodeStore(far, ours(far, testutil.TCP)), bareTCPStore(far)}, valkeyStores(far), memcachedStores(far))
	for _, rows := range [][]row{
		getsAndPuts(smallSize, oneClient, batches, clients(16)),
		getsAndPuts(1<<20, oneClient),
		getsAndPuts(8<<20, oneClient),
		getsAndPuts(64<<20, oneClient),
	} {
		var delayed []row
		for _, delay := range []time.Duration{100 * time.Microsecond, time.Millisecond} {
			for _, r := range rows {
				r.Delay = delay
				delayed = append(delayed, r)
			}
		}
		compete(b, far, delayed, stores...)
	}
}
