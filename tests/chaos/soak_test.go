package chaos

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/internal/testutil/network"
)

// soak runs chaos in rounds. Node 0 and the ledger's client are never restarted, so that a leak in either adds up.
type soak struct {
	*chaos
	admin   client.Credentials
	limited string
	ledger  *testutil.Process

	operations, written, faults  int
	reads, writes, bytes, loaded float64
	// gauges has a value for each round, taken at rest.
	gauges map[string][]float64
}

// One round runs, or as many as start within RDRAM_TEST_SOAK.
func TestSoakOfASecuredCluster(t *testing.T) {
	testutil.NeedUCX(t)
	length, _ := time.ParseDuration(os.Getenv("RDRAM_TEST_SOAK"))
	seed := testutil.Seed(t)
	s, start := newSoak(t, seed), time.Now()
	rounds := 0
	for ; rounds == 0 || time.Since(start) < length; rounds++ {
		s.round(seed + uint64(rounds))
	}
	t.Logf("%v, %d rounds, %d faults", time.Since(start).Round(time.Second), rounds, s.faults)
	t.Logf("racing clients: %d operations, %d acknowledged writes, all linearizable", s.operations, s.written)
	t.Logf("ledger: %.0f reads, %.0f acknowledged writes, %.0f MiB; node 0 loaded %.0f MiB from its disk", s.reads, s.writes, s.bytes/(1<<20), s.loaded/(1<<20))
	if s.written < 100 || s.writes < 100 || s.loaded == 0 {
		t.Error("too little was done to show anything")
	}
	for name, values := range s.gauges {
		t.Logf("%s: %.1f", name, values)
		if third := rounds / 3; third >= 2 {
			// A round may end with a session more or less, so the first third counts with its highest value.
			early, late := values[:third], median(values[rounds-third:])
			t.Logf("%s: median %.1f in the first third, and %.1f in the last", name, median(early), late)
			if late > 1.1*slices.Max(early) {
				t.Errorf("%s has grown", name)
			}
		}
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func newSoak(t *testing.T, seed uint64) *soak {
	secrets := testutil.NewSecrets(t)
	s := &soak{admin: secrets.Admin(), limited: secrets.Add("racer", auth.ReadWrite, history.Prefix).Token, gauges: map[string][]float64{}}
	s.admin.CertFile, s.admin.KeyFile = secrets.Path(auth.ClientCertFile), secrets.Path(auth.ClientKeyFile)
	for name, value := range map[string]string{"TOKEN": s.admin.Token, "TLS_CA": s.admin.CAFile, "CLIENT_CERT": s.admin.CertFile, "CLIENT_KEY": s.admin.KeyFile} {
		t.Setenv("RDRAM_"+name, value)
	}
	s.chaos = &chaos{
		T: t, net: network.New(t, outside+1), random: rand.New(rand.NewPCG(seed, 0)), transport: "shm", replicas: 2,
		durability: "sync", folders: t.TempDir(), flags: []string{"--secrets", secrets.Dir, "--mutual-tls", "--memory=16MiB"},
	}
	for host := range 3 {
		s.start(host)
	}
	s.awaitHealthy()
	s.ledger = s.client(0, "shm")
	return s
}

// client starts an actor on a host, and checks that it takes the given path to its nearest node.
func (s *soak) client(host int, path string, variables ...string) *testutil.Process {
	// auto takes shm within a host, and tcp otherwise.
	transport := "auto"
	if path == "ucx" || path == "grpc" {
		transport = path
	}
	command := s.program(host, "actor", s.address(host%outside), transport, "none")
	command.Env = append(os.Environ(), variables...)
	actor := testutil.Spawn(s.T, command)
	actor.Expect("started")
	actor.Send("path")
	actor.Expect(path)
	return actor
}

func (s *soak) round(seed uint64) {
	s.actors = []*testutil.Process{s.client(0, "shm"), s.client(1, "tcp", "RDRAM_TOKEN="+s.limited), s.client(2, "grpc", "RDRAM_REQUIRE_ENCRYPTION=1"), s.client(outside, "ucx")}
	for i, actor := range s.actors {
		actor.Send("endure", seed, 0, i+1)
		actor.Expect("ok")
	}
	s.ledger.Send("ledger", "-", 0, seed)
	s.ledger.Expect("ok")
	names := []string{"kill", "stop", "freeze", "isolate", "cut one way"}
	for _, i := range s.random.Perm(len(names)) {
		host := s.random.IntN(3)
		if names[i] == "kill" || names[i] == "stop" {
			host = 1 + s.random.IntN(2)
		}
		s.sleep(time.Second, 3*time.Second)
		s.Logf("%s on host %d", names[i], host)
		faults[names[i]](s.chaos, host)
		s.faults++
	}
	s.nodes[0].Signal(syscall.SIGHUP)
	s.awaitHealthy()
	ops := s.gather()
	for _, actor := range s.actors {
		actor.Kill()
	}
	s.operations += len(ops)
	s.written += acknowledged(ops)
	must(s.T, checkHistory(ops))
	must(s.T, s.command("rm", "--prefix", history.Prefix).Run())
	s.measure()
}

func (s *soak) measure() {
	var goroutines, descriptors, heap float64
	s.ledger.Send("report")
	line := s.ledger.Line()
	if _, err := fmt.Sscan(line, &s.reads, &s.writes, &s.bytes, &goroutines, &descriptors, &heap); err != nil {
		s.Fatalf("the ledger failed: %s", line)
	}
	_, page := testutil.Page(s.T, func(address string) (net.Conn, error) { return s.net.Dial(outside, address) }, s.admin, s.address(0), "/metrics")
	metric := func(name string) float64 { return testutil.Metric(s.T, page, name) }
	s.loaded = metric("remotedram_disk_loaded_bytes_total")
	for name, value := range map[string]float64{
		"client's goroutines": goroutines, "client's descriptors": descriptors, "client's live heap in MiB": heap / (1 << 20),
		"node's goroutines": metric("go_goroutines"), "node's descriptors": metric("process_open_fds"),
		"node's resident MiB": metric("process_resident_memory_bytes") / (1 << 20), "node's heap goal in MiB": metric("go_memstats_next_gc_bytes") / (1 << 20),
	} {
		s.gauges[name] = append(s.gauges[name], value)
	}
}
