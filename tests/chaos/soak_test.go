package chaos

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/buckets"
	"github.com/remotedram/remotedram/internal/testutil/disks"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/internal/testutil/jobs"
	"github.com/remotedram/remotedram/internal/testutil/network"
)

// The soak runs chaos in rounds, with every feature in use. docs/guarantees.md describes it.
//
//	soak_test.go           the cluster, and the steps of a round
//	soak_faults_test.go    a round's faults, with those of disks
//	soak_secrets_test.go   the tokens and certificates that each round replaces
//	soak_growth_test.go    what is measured after each round, and the rule for leaks

const soakNodes = 3

// soak is a secured cluster with data folders. Node 0 and two clients are never restarted, so a leak in any of them adds up.
type soak struct {
	*chaos
	secrets testutil.Secrets
	admin   client.Credentials
	// lasting is the actor that keeps the ledger, follows versions and runs the jobs. jobsFile tells its jobs about the cluster.
	lasting  *testutil.Process
	jobsFile string
	// lastingOnUCX is one of the racing clients. It has all nodes as its seeds.
	lastingOnUCX *testutil.Process
	s3, gcs      *buckets.Bucket
	// steady is set for a long run, whose rounds take the time to end in the same state, so that their figures can be compared.
	steady bool
	// damage is what the previous round has done to a running node's folder.
	damage disks.Damage

	// injected counts the faults by name. The other counts are of the clients' work.
	injected                       map[string]int
	operations, written, snapshots int
	reads, writes, bytes           uint64
	// gauges has a value for each round, taken at rest.
	gauges map[gauge][]float64
}

// One round runs, or as many as start within RDRAM_TEST_SOAK.
func TestSoakOfASecuredCluster(t *testing.T) {
	testutil.NeedUCX(t)
	length, _ := time.ParseDuration(os.Getenv("RDRAM_TEST_SOAK"))
	seed := testutil.Seed(t)
	s, start := newSoak(t, seed, length > 0), time.Now()
	rounds := 0
	for ; rounds == 0 || time.Since(start) < length; rounds++ {
		s.round(rounds, seed+uint64(rounds))
		s.measure(rounds)
	}
	loaded := testutil.Metric(t, s.page(0, "/metrics"), "remotedram_disk_loaded_bytes_total")
	t.Logf("%v, %d rounds, faults: %v", time.Since(start).Round(time.Second), rounds, s.injected)
	t.Logf("racing clients: %d operations, %d acknowledged writes, all linearizable", s.operations, s.written)
	t.Logf("ledger: %d reads, %d acknowledged writes, %d MiB; %d whole snapshots", s.reads, s.writes, s.bytes>>20, s.snapshots)
	t.Logf("node 0 loaded %.0f MiB from its disk", loaded/(1<<20))
	if s.written < 100 || s.writes < 100 || s.snapshots == 0 || loaded == 0 {
		t.Error("too little was done to show anything")
	}
	s.judgeGrowth(rounds)
}

func newSoak(t *testing.T, seed uint64, steady bool) *soak {
	s := &soak{steady: steady, secrets: testutil.NewSecrets(t), injected: map[string]int{}, gauges: map[gauge][]float64{}}
	s.admin = s.secrets.Admin()
	s.admin.CertFile, s.admin.KeyFile = s.secrets.Path(auth.ClientCertFile), s.secrets.Path(auth.ClientKeyFile)
	for name, value := range map[string]string{"TOKEN": s.admin.Token, "TLS_CA": s.admin.CAFile, "CLIENT_CERT": s.admin.CertFile, "CLIENT_KEY": s.admin.KeyFile} {
		t.Setenv("RDRAM_"+name, value)
	}
	// The soak needs --pprof to have a node collect its garbage. That also turns the heap profiler on, whose tables grow for hours.
	t.Setenv("GODEBUG", cmp.Or(os.Getenv("GODEBUG"), "memprofilerate=0"))
	s.chaos = &chaos{
		T: t, net: network.New(t, outside+1), random: rand.New(rand.NewPCG(seed, 0)), transport: "shm", replicas: 2,
		durability: "sync", folders: t.TempDir(),
		flags: []string{
			"--secrets", s.secrets.Dir, "--mutual-tls", "--tensorstore-prefix", jobs.GatewayPrefix, "--pprof",
			"--memory=16MiB", "--disk=256MiB", "--scrub-rate=256MiB",
		},
	}
	s.prepareJobs()
	// Node 0 has a file system of its own, so that a fault can fill it.
	s.nodes[0] = testutil.Spawn(t, disks.WithOwnDisk(t, s.serveCommand(0), s.folders, 512<<20))
	testutil.Ready(s.nodes[0])
	for host := 1; host < soakNodes; host++ {
		s.start(host)
	}
	s.awaitHealthy()
	s.lasting = s.client(0, "shm", nil)
	s.lastingOnUCX = testutil.Spawn(t, s.program(outside, "actor", s.seeds(), "ucx", "none"))
	s.lastingOnUCX.Expect("started")
	return s
}

// prepareJobs makes the buckets, and writes jobsFile. It must come before the nodes start, which find the buckets in their environment.
func (s *soak) prepareJobs() {
	// SeaweedFS takes long to start on a busy machine, so a single round has a second bucket of the mock in its place.
	s.s3, s.gcs = buckets.GCS(s.T), buckets.GCS(s.T)
	if s.steady {
		s.s3 = buckets.S3(s.T)
	}
	for host := range soakNodes {
		for _, address := range slices.Compact([]string{s.s3.ProxyAddress(), s.gcs.ProxyAddress()}) {
			s.net.Expose(host, address)
		}
	}
	cluster := jobs.Cluster{Address: s.address(0), Rdram: s.binary("rdram"), Scratch: s.TempDir(), S3: s.s3.URL("soak").String(), GCS: s.gcs.URL("soak").String()}
	text, err := json.Marshal(cluster)
	must(s.T, err)
	s.jobsFile = filepath.Join(cluster.Scratch, "cluster.json")
	must(s.T, os.WriteFile(s.jobsFile, text, 0o600))
}

// client starts an actor on a host, and checks that it takes the given path to its nearest node.
func (s *soak) client(host int, path string, variables []string, arguments ...string) *testutil.Process {
	// auto takes shm within a host, and tcp otherwise.
	transport := "auto"
	if path == "ucx" || path == "grpc" {
		transport = path
	}
	command := s.program(host, "actor", append([]string{s.address(host % outside), transport, "none"}, arguments...)...)
	command.Env = append(os.Environ(), variables...)
	actor := testutil.Spawn(s.T, command)
	actor.Expect("started")
	actor.Send("path")
	actor.Expect(path)
	return actor
}

// tell gives the lasting client a command, which must succeed.
func (s *soak) tell(words ...any) {
	s.Helper()
	s.lasting.Send(words...)
	s.lasting.Expect("ok")
}

// ask gives a client a command, whose answer must have a number for each of the results.
func (s *soak) ask(actor *testutil.Process, command string, results ...any) {
	s.Helper()
	actor.Send(command)
	answer := actor.Line()
	if _, err := fmt.Sscan(answer, results...); err != nil {
		s.Fatalf("a client answered %q with: %s", command, answer)
	}
}

// round runs the jobs, injects faults under load, and then checks all that the clients have written and seen.
func (s *soak) round(number int, seed uint64) {
	s.Logf("round %d", number)
	limited := s.renewSecrets()
	s.awaitSettled()
	s.tell("start-jobs", s.jobsFile, 0, number)

	s.startLoad(seed, limited)
	s.injectFaults(seed)
	s.awaitHealthy()
	s.checkLoad()

	s.tell("check-jobs")
	s.revoke(limited)
}

// startLoad starts the work that goes on through the faults. One of the racing clients has the limited token, and stripes its values.
func (s *soak) startLoad(seed uint64, limited client.Credentials) {
	s.actors = []*testutil.Process{
		s.client(0, "shm", nil),
		s.client(1, "tcp", []string{"RDRAM_TOKEN=" + limited.Token}, strconv.Itoa(stripeAbove)),
		s.client(2, "grpc", []string{"RDRAM_REQUIRE_ENCRYPTION=1"}),
		s.client(outside, "ucx", nil),
		s.lastingOnUCX,
	}
	for i, actor := range s.actors {
		actor.Send("endure", seed, 0, i+1)
		actor.Expect("ok")
	}
	s.tell("ledger", "-", 0, seed)
	s.tell("follow-through-full-disks", versionedName)
}

// checkLoad ends what startLoad began, and checks it.
func (s *soak) checkLoad() {
	ops := s.gather()
	for _, actor := range s.actors {
		if actor != s.lastingOnUCX {
			actor.Kill()
		}
	}
	var snapshots int
	s.ask(s.lasting, "followed", &snapshots)
	s.ask(s.lasting, "report", &s.reads, &s.writes, &s.bytes)
	s.snapshots += snapshots
	s.operations += len(ops)
	s.written += acknowledged(ops)
	must(s.T, checkHistory(ops))
	must(s.T, s.command("rm", "--prefix", history.Prefix).Run())
}

// nodeStatus is the part of a node's entry in `rdram status --json` that the soak looks at.
type nodeStatus struct {
	Address    string
	Leader     bool
	Partitions int
}

// awaitSettled waits until the cluster is healthy, no partition is moving and every node has some. It returns the nodes. A node that
// was out of reach gets no partitions for a while, so a cluster in which nothing moves may still have an empty one.
func (s *soak) awaitSettled() []nodeStatus {
	var status struct {
		Nodes   []nodeStatus
		Cluster struct {
			Moving int `json:"moving_partitions"`
		}
	}
	testutil.Await(s.T, "a healthy cluster in which no partition moves", func() bool {
		output, err := s.command("status", "--json").Output()
		if err == nil {
			must(s.T, json.Unmarshal(output, &status))
			hasEmpty := slices.ContainsFunc(status.Nodes, func(node nodeStatus) bool { return node.Partitions == 0 })
			if status.Cluster.Moving == 0 && !hasEmpty {
				return true
			}
		}
		time.Sleep(400 * time.Millisecond)
		return false
	})
	return status.Nodes
}

func (s *soak) dial(address string) (net.Conn, error) { return s.net.Dial(outside, address) }

// page returns a page of a node.
func (s *soak) page(host int, path string) string {
	_, text := testutil.Page(s.T, s.dial, s.admin, s.address(host), path)
	return text
}
