package compare

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// lockWait returns how long a node's goroutines have slept on locks so far, by its mutex profile. The runtime has
// already scaled the samples by their rate.
func lockWait(b *testing.B, node server) time.Duration {
	var cyclesPerSecond, period, cycles float64
	profile := node.pages[0]("/debug/pprof/mutex?debug=1")
	_, err := fmt.Sscanf(profile, "--- mutex:\ncycles/second=%g\nsampling period=%g", &cyclesPerSecond, &period)
	must(b, err)
	if period == 0 {
		b.Fatal("the node's mutex profile is off")
	}
	for line := range strings.Lines(profile) {
		var waited, count float64
		if _, err := fmt.Sscanf(line, "%g %g @", &waited, &count); err == nil {
			cycles += waited
		}
	}
	return time.Duration(cycles / cyclesPerSecond * float64(time.Second))
}

// Each writer has its own session and its own keys. The result is the share of the writers' time that the node spent
// waiting for locks, asleep or spinning.
func BenchmarkLocks(b *testing.B) {
	const writers, size = 64, smallSize
	for _, setup := range []struct {
		batch  int
		folder bool
	}{{1, false}, {100, false}, {1, true}} {
		r := row{Op: load.Put, Size: size, Clients: writers, Batch: setup.batch}
		name, flags := r.label(), []string{"--pprof"}
		if setup.folder {
			name, flags = name+"-folder", append(flags, "--data-dir", b.TempDir(), "--durability=async")
		}
		b.Run(name, func(b *testing.B) {
			node := serve(b, flags...)
			callers, sets := ours(site{}, testutil.TCP).callers(b, node, r), make([]*load.Set, writers)
			bulk := ours(site{}, testutil.TCP).bulkCaller(b, node, size)
			for i := range sets {
				sets[i] = load.NewSet(fmt.Sprintf("bench%02d/", i), keysOf(size)/writers, size)
				must(b, sets[i].Fill(b.Context(), bulk))
			}
			work := load.Workload{Op: load.Put, Batch: setup.batch, Duration: time.Duration(scaled(int(5 * time.Second)))}
			results := make([]load.Result, writers)
			var group errgroup.Group
			cpuProfile := make(chan string, 1)
			go func() {
				defer close(cpuProfile)
				cpuProfile <- node.pages[0](fmt.Sprint("/debug/pprof/profile?seconds=", math.Ceil(work.Duration.Seconds())))
			}()
			before, start := lockWait(b, node), time.Now()
			for i, set := range sets {
				group.Go(func() (err error) {
					results[i], err = set.Measure(b.Context(), callers[i:][:1], work)
					return err
				})
			}
			must(b, group.Wait())
			elapsed := time.Since(start).Seconds()
			asleep := lockWait(b, node) - before
			spinning := cpuTimeIn(b, <-cpuProfile, functionName((*parallel.BriefMutex).Lock))
			r.Values = map[string]float64{"waiting": (asleep + spinning).Seconds() / (writers * elapsed)}
			for i, set := range sets {
				r.Values["rate"] += float64(results[i].Operations) / elapsed
				must(b, set.Verify(b.Context(), bulk))
			}
			save(b, r)
			if *profiles != "" {
				writeProfile(b, "mutex", node.pages[0]("/debug/pprof/mutex"))
			}
		})
	}
}
