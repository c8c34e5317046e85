// Package compare measures remotedram beside its peers and the machine's limits. The
// contestants of a row take turns. bench/report makes docs/performance.md of the rows.
package compare

import (
	"cmp"
	"encoding/json"
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

var must = testutil.Must

// helpers are the roles that this test binary can take in a child process. Each prints a line once it is ready.
var helpers = map[string]func(args []string) error{"bare-tcp": serveBareTCP, "plain-server": servePlain, "idle-clients": holdIdleClients}

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && helpers[os.Args[1]] != nil {
		log.Fatal(helpers[os.Args[1]](os.Args[2:]))
	}
	m.Run()
}

func startHelper(b *testing.B, args ...string) testutil.Node {
	program, err := os.Executable()
	must(b, err)
	return testutil.Ready(testutil.Spawn(b, exec.Command(program, args...)))
}

// contestant is one of the things that a row compares.
type contestant struct {
	name string
	// client and servers are the ids of the processes whose CPU time counts. A client of 0 means this process.
	client  int
	servers []int
	// around, if set, prepares a round and returns what undoes that.
	around func() (undo func())
	round  func(time.Duration) load.Result
}

// figure is one contestant's result. Times are in nanoseconds, and the CPU times are per key.
type figure struct {
	Rate                 float64
	P50, P99, Worst      time.Duration
	ClientCPU, ServerCPU float64
}

type row struct {
	Table, Op            string
	Size, Clients, Batch int
	Zipf                 bool
	Figures              map[string]figure
	// Stolen is the share of the time in which the host ran something else on this machine's processors.
	Stolen float64
}

const rounds = 5

// race measures the contestants in turn for several rounds, and saves each contestant's round with the median rate.
func race(b *testing.B, r row, each time.Duration, contestants ...contestant) {
	all, start, before := map[string][]figure{}, time.Now(), stolen(b)
	for round := range rounds {
		for i := range contestants {
			c := contestants[(i+round)%len(contestants)]
			all[c.name] = append(all[c.name], c.measure(b, each))
		}
	}
	r.Figures, r.Stolen = map[string]figure{}, (stolen(b)-before).Seconds()/time.Since(start).Seconds()
	for name, figures := range all {
		slices.SortFunc(figures, func(x, y figure) int { return cmp.Compare(x.Rate, y.Rate) })
		r.Figures[name] = figures[rounds/2]
	}
	save(b, r)
}

// stolen returns the kernel's count of steal time, averaged over the processors.
func stolen(b *testing.B) time.Duration {
	text, err := os.ReadFile("/proc/stat")
	must(b, err)
	hundredths, err := strconv.Atoi(strings.Fields(string(text))[8])
	must(b, err)
	return time.Duration(hundredths/runtime.NumCPU()) * 10 * time.Millisecond
}

func (c contestant) measure(b *testing.B, each time.Duration) figure {
	if c.around != nil {
		defer c.around()()
	}
	c.round(each / 4) // the last contestant has left the caches cold
	client := cmp.Or(c.client, os.Getpid())
	clientBefore, serversBefore := testutil.CPUTime(b, client), testutil.CPUTime(b, c.servers...)
	r := c.round(each)
	return figure{
		Rate: r.Rate, P50: r.P50, P99: r.P99,
		ClientCPU: float64(testutil.CPUTime(b, client)-clientBefore) / float64(r.Operations),
		ServerCPU: float64(testutil.CPUTime(b, c.servers...)-serversBefore) / float64(r.Operations),
	}
}

// save prints a row, and adds it to the file that RDRAM_BENCH_ROWS names.
func save(b *testing.B, r row) {
	fmt.Printf("%s: %s of %d B, clients %d, batch %d, Zipf %v\n", r.Table, r.Op, r.Size, r.Clients, r.Batch, r.Zipf)
	for _, name := range slices.Sorted(maps.Keys(r.Figures)) {
		f := r.Figures[name]
		fmt.Printf("  %-24s %10.0f/s  p50 %-11v p99 %-11v CPU %.2f + %.2f µs\n", name, f.Rate, f.P50, f.P99, f.ClientCPU/1000, f.ServerCPU/1000)
	}
	b.ReportMetric(0, "ns/op")
	if path := os.Getenv("RDRAM_BENCH_ROWS"); path != "" {
		file, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
		must(b, err)
		must(b, json.NewEncoder(file).Encode(r))
		must(b, file.Close())
	}
}
