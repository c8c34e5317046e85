// Package compare measures remotedram beside its peers and the machine's limits. Each row is a sub-benchmark, in which
// the contestants take turns. bench/report makes docs/performance.md of the rows.
//
// race_test.go has the rounds, and stores_test.go the rows in which stores compete. node_test.go, valkey_test.go and
// memcached_test.go start and call those stores, and limits_test.go has the baselines that involve no store. Each
// other file has the benchmarks of one subject.
package compare

import (
	"flag"
	"log"
	"os"
	"os/exec"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/network"
)

var must = testutil.Must

// These flags are for tuning. A run with -only, -round or -short saves no rows.
var (
	only      = flag.String("only", "", "measure only the stores' entrants whose names match this `regexp`")
	roundFlag = flag.Duration("round", 0, "the length of a round, in place of the benchmark's own")
	profiles  = flag.String("profiles", "", "after each row, write CPU profiles of remotedram's client and nodes into this `folder`")
)

// helpers are the roles that this test binary can take in a child process. Each prints a line once it is ready.
var helpers = map[string]func(args []string) error{
	"bare-tcp": serveBareTCP, "plain-server": servePlain, "idle-clients": holdIdleClients, "lister": serveListings,
	"bursts": serveBursts, "large-gets": serveLargeGets,
}

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && helpers[os.Args[1]] != nil {
		log.Fatal(helpers[os.Args[1]](os.Args[2:]))
	}
	if err := network.Isolate(); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

func helperCommand(b *testing.B, args ...string) *exec.Cmd {
	program, err := os.Executable()
	must(b, err)
	return exec.Command(program, args...)
}

func startHelper(b *testing.B, args ...string) testutil.Node {
	return testutil.Ready(testutil.Spawn(b, helperCommand(b, args...)))
}

// scaled returns a count of keys or requests. With -short it returns far fewer, which only shows that a benchmark works.
func scaled(count int) int {
	if testing.Short() {
		return max(count/100, 1)
	}
	return count
}
