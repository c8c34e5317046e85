package compare

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// contestant is one of the things that a row compares.
type contestant struct {
	name string
	// client, servers and others are the ids of the processes whose CPU time counts. A client of 0 means this process.
	// The others are neither client nor server, such as a delay line.
	client          int
	servers, others []int
	// pages fetch an HTTP page from each of the servers, if those are nodes.
	pages []func(path string) string
	// before and after, if set, run around each turn.
	before, after func()
	round         func(time.Duration) load.Result
}

// figure is one contestant's result. Times are in nanoseconds, and the CPU times are per key.
type figure struct {
	Rate, P50, P99                 float64
	ClientCPU, ServerCPU, OtherCPU float64
}

// row is one workload and its results. bench/report keeps the latest row of each name.
type row struct {
	// Name is the sub-benchmark's, such as Stores/100B/get. Its first part says which tables the row belongs to.
	Name, Op             string
	Size, Clients, Batch int
	// Shared is whether Clients counts the callers of one client. Otherwise each caller has a client of its own.
	Shared bool
	// Delay is what a delay line adds to each round trip.
	Delay   time.Duration
	Figures map[string]figure
	// Values are the results that do not come from rounds.
	Values map[string]float64
	// Stolen is the share of the time in which the host ran something else on this machine's processors.
	Stolen float64
}

func single(op string, size int) row { return row{Op: op, Size: size, Clients: 1, Batch: 1} }

func (r row) isSingle() bool { return r.Clients == 1 && r.Batch == 1 }

// label names a row among those of its size, as in get-16clients.
func (r row) label() string {
	label := r.Op
	if r.Batch > 1 {
		label += fmt.Sprint("-batch", r.Batch)
	}
	if r.Shared {
		label += fmt.Sprint("-", r.Clients, "callers")
	} else if r.Clients > 1 {
		label += fmt.Sprint("-", r.Clients, "clients")
	}
	if r.Delay > 0 {
		label += "-" + strings.Replace(r.Delay.String(), "µ", "u", 1)
	}
	return label
}

func sizeLabel(size int) string {
	switch {
	case size >= 1<<20:
		return fmt.Sprint(size>>20, "MiB")
	case size >= 1<<10:
		return fmt.Sprint(size>>10, "KiB")
	}
	return fmt.Sprint(size, "B")
}

const rounds = 5

// race measures the contestants in turn for several rounds, and saves the median of each of their figures.
func race(b *testing.B, r row, each time.Duration, contestants ...contestant) {
	if testing.Short() {
		each /= 20
	}
	each = cmp.Or(*roundFlag, each)
	all, start, before := map[string][]figure{}, time.Now(), stolen(b)
	for range rounds {
		for _, c := range contestants {
			all[c.name] = append(all[c.name], c.measure(b, each))
		}
		// Going back and forth keeps a drift in the machine's speed from favouring anyone.
		slices.Reverse(contestants)
	}
	r.Figures, r.Stolen = map[string]figure{}, (stolen(b)-before).Seconds()/time.Since(start).Seconds()
	for name, figures := range all {
		r.Figures[name] = medians(figures)
	}
	save(b, r)
	for _, c := range contestants {
		if *profiles != "" && c.pages != nil {
			c.profile(b)
		}
	}
}

func medians(figures []figure) figure {
	median := func(of func(figure) float64) float64 {
		slices.SortFunc(figures, func(x, y figure) int { return cmp.Compare(of(x), of(y)) })
		return of(figures[len(figures)/2])
	}
	return figure{
		Rate:      median(func(f figure) float64 { return f.Rate }),
		P50:       median(func(f figure) float64 { return f.P50 }),
		P99:       median(func(f figure) float64 { return f.P99 }),
		ClientCPU: median(func(f figure) float64 { return f.ClientCPU }),
		ServerCPU: median(func(f figure) float64 { return f.ServerCPU }),
		OtherCPU:  median(func(f figure) float64 { return f.OtherCPU }),
	}
}

// stolen returns the kernel's count of steal time, averaged over the processors.
func stolen(b *testing.B) time.Duration {
	text, err := os.ReadFile("/proc/stat")
	must(b, err)
	hundredths, err := strconv.Atoi(strings.Fields(string(text))[8])
	must(b, err)
	return time.Duration(hundredths/runtime.NumCPU()) * 10 * time.Millisecond
}

// turn prepares the contestant, and returns what ends its turn.
func (c contestant) turn() (end func()) {
	if c.before != nil {
		c.before()
	}
	if c.after != nil {
		return c.after
	}
	return func() {}
}

func (c contestant) measure(b *testing.B, each time.Duration) figure {
	defer c.turn()()
	c.round(each / 4) // the last contestant has left the caches cold
	client, servers, others := cpuMeter(b, cmp.Or(c.client, os.Getpid())), cpuMeter(b, c.servers...), cpuMeter(b, c.others...)
	r := c.round(each)
	keys := float64(r.Operations)
	return figure{
		Rate: r.Rate, P50: float64(r.P50), P99: float64(r.P99),
		ClientCPU: client() / keys, ServerCPU: servers() / keys, OtherCPU: others() / keys,
	}
}

// cpuMeter returns a function that tells how many nanoseconds of CPU time the processes have used since this call.
func cpuMeter(b *testing.B, pids ...int) func() float64 {
	before := testutil.CPUTime(b, pids...)
	return func() float64 { return float64(testutil.CPUTime(b, pids...) - before) }
}

// profile runs one more round, and writes the CPU profiles of this process and of each node.
func (c contestant) profile(b *testing.B) {
	const seconds = 3
	defer c.turn()()
	var nodes sync.WaitGroup
	defer nodes.Wait()
	for i, page := range c.pages {
		nodes.Go(func() {
			writeProfile(b, fmt.Sprint(c.name, ".node", i), page(fmt.Sprint("/debug/pprof/profile?seconds=", seconds)))
		})
	}
	var profile strings.Builder
	must(b, pprof.StartCPUProfile(&profile))
	c.round(seconds * time.Second)
	pprof.StopCPUProfile()
	writeProfile(b, c.name+".client", profile.String())
}

// writeProfile writes a file into the folder of -profiles. Its name begins with the row's.
func writeProfile(b *testing.B, name, profile string) {
	name = strings.NewReplacer("/", "-", " ", "-").Replace(strings.TrimPrefix(b.Name(), "Benchmark") + "." + name + ".pprof")
	must(b, os.MkdirAll(*profiles, 0o755))
	must(b, os.WriteFile(filepath.Join(*profiles, name), []byte(profile), 0o644))
}

// save prints a row, and adds it to the file that RDRAM_BENCH_ROWS names.
func save(b *testing.B, r row) {
	r.Name = strings.TrimPrefix(b.Name(), "Benchmark")
	for _, name := range slices.Sorted(maps.Keys(r.Figures)) {
		f := r.Figures[name]
		fmt.Printf("  %-32s %10.0f/s  p50 %-11v p99 %-11v CPU %.2f + %.2f µs\n",
			name, f.Rate, time.Duration(f.P50), time.Duration(f.P99), f.ClientCPU/1000, f.ServerCPU/1000)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Values)) {
		fmt.Printf("  %-32s %10.4g\n", name, r.Values[name])
	}
	b.ReportMetric(0, "ns/op")
	path := os.Getenv("RDRAM_BENCH_ROWS")
	if path == "" || *only != "" || *roundFlag != 0 || testing.Short() {
		return
	}
	file, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	must(b, err)
	must(b, json.NewEncoder(file).Encode(r))
	must(b, file.Close())
}
