package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
)

const (
	// memoryTolerance is by how much of itself a figure of memory may rise from the middle third of the rounds to the last.
	memoryTolerance = 0.03
	// judgedRounds is the fewest rounds whose thirds have medians that mean something.
	judgedRounds = 9
)

// gauge is a figure that must level off.
type gauge struct {
	name      string
	tolerance float64
}

// figures has the lowest value that each gauge has had in some samples.
type figures map[gauge]float64

func (f figures) add(name string, tolerance, value float64) {
	g := gauge{name, tolerance}
	earlier, exists := f[g]
	if !exists || value < earlier {
		f[g] = value
	}
}

// rest lets node 0 and the lasting clients give back what they keep only for a while after it was used. Without that, their figures
// would depend on how many calls happened to be under way at once.
func (s *soak) rest() {
	// Idle connections for large values last for a session's timeout. Meanwhile the node trims the memory of its C code.
	const sessionTimeout = 10 * time.Second
	// A flush reaches every node, so none of this client's sessions will have been idle for long enough to close.
	s.lastingOnUCX.Send("flush")
	s.lastingOnUCX.Expect("ok")
	s.s3.HangUp()
	s.gcs.HangUp()
	time.Sleep(sessionTimeout + time.Second)
}

// measure records the figures of the store, of node 0 and of the lasting clients. Each process first collects its garbage and
// returns its free memory to the system, so the figures do not depend on when that last happened. Even at rest a process renews
// leases and gossips, so each figure is the lowest of some samples. The profiles among the test's artifacts show what has grown.
func (s *soak) measure(round int) {
	samples := 1
	if s.steady {
		s.rest()
		samples = 5
	}
	artifacts := filepath.Join(s.ArtifactDir(), fmt.Sprint(round))
	lowest := figures{}
	for range samples {
		s.sampleClient(lowest, "client", s.lasting, artifacts+".client.")
		s.sampleClient(lowest, "ucx client", s.lastingOnUCX, artifacts+".ucx.")
		s.sampleStore(lowest)
		s.sampleNode(lowest)
	}
	var line []string
	for _, g := range sortedGauges(lowest) {
		s.gauges[g] = append(s.gauges[g], lowest[g])
		line = append(line, fmt.Sprintf("%s: %.4g", g.name, lowest[g]))
	}
	s.Log(strings.Join(line, ", "))
	for name, text := range map[string]string{
		"heap": s.page(0, "/debug/pprof/heap"), "goroutine": s.page(0, "/debug/pprof/goroutine"), "smaps": s.smaps(s.nodes[0].PID()),
	} {
		must(s.T, os.WriteFile(artifacts+".node."+name, []byte(text), 0o600))
	}
}

// sampleClient has the client write its profiles to files whose paths start with prefix.
func (s *soak) sampleClient(lowest figures, name string, actor *testutil.Process, prefix string) {
	var goroutines, heap float64
	s.ask(actor, "collect "+prefix, &goroutines, &heap)
	s.sampleProcess(lowest, name, actor.PID(), goroutines, heap)
}

func (s *soak) sampleNode(lowest figures) {
	goroutines := testutil.Metric(s.T, s.page(0, "/metrics"), "go_goroutines")
	heap := s.number(s.page(0, "/debug/pprof/heap?gc=1&debug=1"), `# HeapAlloc = (\d+)`)
	time.Sleep(100 * time.Millisecond) // for the node to close the connections of those pages
	s.sampleProcess(lowest, "node", s.nodes[0].PID(), goroutines, heap)
}

func (s *soak) sampleProcess(lowest figures, name string, pid int, goroutines, heap float64) {
	resident, nodeMappings := s.residentBytes(pid)
	lowest.add(name+"'s resident MiB", memoryTolerance, resident/(1<<20))
	lowest.add(name+"'s live heap in MiB", memoryTolerance, heap/(1<<20))
	lowest.add(name+"'s goroutines", 0, goroutines)
	lowest.add(name+"'s descriptors", 0, s.descriptors(pid))
	lowest.add(name+"'s mappings of --memory", 0, nodeMappings)
}

// sampleStore looks for leaks inside the nodes' --memory and on their disks, which the figures of a process cannot show.
func (s *soak) sampleStore(lowest figures) {
	var keys, tiedUp float64
	for host := range soakNodes {
		page := s.page(host, "/metrics")
		keys += testutil.Metric(s.T, page, "remotedram_keys")
		for _, kind := range []string{"held", "quarantined", "staged", "retained"} {
			tiedUp += testutil.Metric(s.T, page, "remotedram_"+kind+"_bytes")
		}
	}
	lowest.add("store's keys", memoryTolerance, keys)
	lowest.add("store's KiB that clients tie up", 0, tiedUp/(1<<10))
}

// residentBytes returns a process's resident memory apart from node 0's --memory, and how often it maps that. That memory has
// a fixed size, but the kernel counts a page of it once for each mapping through which it happens to have been touched.
func (s *soak) residentBytes(pid int) (resident, nodeMappings float64) {
	for _, match := range mapping.FindAllStringSubmatch(s.smaps(pid), -1) {
		kiB, err := strconv.ParseFloat(match[2], 64)
		must(s.T, err)
		if strings.Contains(match[1], "/memfd:remotedram ") {
			nodeMappings++
		} else {
			resident += kiB * (1 << 10)
		}
	}
	// Only a client on another host has no mapping of that memory.
	if resident == 0 || nodeMappings == 0 && pid != s.lastingOnUCX.PID() {
		s.Fatalf("the mappings of process %d are not as expected:\n%s", pid, s.smaps(pid))
	}
	return resident, nodeMappings
}

// mapping matches the first line of a mapping in smaps, and its resident KiB.
var mapping = regexp.MustCompile(`(?ms)^(\w+-\w+ [^\n]*).*?^Rss: *(\d+) kB`)

func (s *soak) smaps(pid int) string {
	text, err := os.ReadFile(fmt.Sprint("/proc/", pid, "/smaps"))
	must(s.T, err)
	return string(text)
}

// descriptors counts those of a process, apart from Pebble's tables on the disk, whose number changes with each compaction.
func (s *soak) descriptors(pid int) (count float64) {
	links, err := filepath.Glob(fmt.Sprint("/proc/", pid, "/fd/*"))
	must(s.T, err)
	for _, link := range links {
		target, err := os.Readlink(link) // it fails if the descriptor has just been closed
		if err == nil && !strings.HasSuffix(target, ".sst") {
			count++
		}
	}
	return count
}

// number returns the number in text that the group of a regular expression matches.
func (s *soak) number(text, expression string) float64 {
	match := regexp.MustCompile(expression).FindStringSubmatch(text)
	if match == nil {
		s.Fatalf("nothing matches %s in:\n%s", expression, text)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	must(s.T, err)
	return value
}

func sortedGauges[V any](byGauge map[gauge]V) []gauge {
	return slices.SortedFunc(maps.Keys(byGauge), func(a, b gauge) int { return cmp.Compare(a.name, b.name) })
}

// judgeGrowth fails the test for each gauge that breaks the rule for leaks.
func (s *soak) judgeGrowth(rounds int) {
	if rounds < judgedRounds {
		s.Logf("leaks are looked for only from %d rounds on", judgedRounds)
		return
	}
	for _, g := range sortedGauges(s.gauges) {
		s.Logf("%s: %.4g", g.name, s.gauges[g])
		middle, last, grown := growth(s.gauges[g], g.tolerance)
		s.Logf("%s: median %.4g in the middle third, and %.4g in the last", g.name, middle, last)
		if grown {
			s.Errorf("the %s has grown by more than %g%%", g.name, 100*g.tolerance)
		}
	}
}

// growth is the rule for leaks. It returns the medians of the middle third and of the last third of values, and whether the second
// exceeds the first by more than the share tolerance. The first third is left out, because caches fill then.
func growth(values []float64, tolerance float64) (middle, last float64, grown bool) {
	count, third := len(values), len(values)/3
	middle, last = median(values[count-2*third:count-third]), median(values[count-third:])
	return middle, last, last > middle*(1+tolerance)
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func TestGrowthTellsALeakFromNoise(t *testing.T) {
	const rounds = 60
	for name, test := range map[string]struct {
		tolerance float64
		value     func(round int) int
		grown     bool
	}{
		"a level with noise":             {memoryTolerance, func(round int) int { return 1000 + round*37%100 }, false},
		"a cache that fills at first":    {memoryTolerance, func(round int) int { return 600 + min(20*round, 400) }, false},
		"a few late peaks":               {memoryTolerance, func(round int) int { return 1000 + 500*(round/55) }, false},
		"a fall":                         {memoryTolerance, func(round int) int { return 1000 - 5*round }, false},
		"a late step of 2%":              {memoryTolerance, func(round int) int { return 1000 + 20*(round/40) }, false},
		"a late step of 4%":              {memoryTolerance, func(round int) int { return 1000 + 40*(round/40) }, true},
		"a leak of 0.2% in each round":   {memoryTolerance, func(round int) int { return 1000 + 2*round }, true},
		"a leak beneath noise":           {memoryTolerance, func(round int) int { return 1000 + 3*round + round*37%100 }, true},
		"a leak after an early peak":     {memoryTolerance, func(round int) int { return max(1000+2*round, 2000-500*round) }, true},
		"a count that stays":             {0, func(round int) int { return 100 + round%2 }, false},
		"a count that leaks, but seldom": {0, func(round int) int { return 100 + round/20 }, true},
	} {
		values := make([]float64, rounds)
		for round := range values {
			values[round] = float64(test.value(round))
		}
		if middle, last, grown := growth(values, test.tolerance); grown != test.grown {
			t.Errorf("%s: the medians are %g and %g, and grown is %t", name, middle, last, grown)
		}
	}
}
