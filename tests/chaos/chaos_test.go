// Package chaos runs clusters under load through seeded faults, and checks what their clients saw.
package chaos

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/internal/testutil/network"
	"github.com/remotedram/remotedram/internal/testutil/seed"
)

const (
	// Each host numbered below nodeHosts can run a node, and the first three also run a client.
	// The host numbered outside runs only a client, and is never isolated.
	nodeHosts = 4
	outside   = nodeHosts
	// failover is longer than a lease and an election.
	failover = 3 * time.Second
)

var must = testutil.Must

// chaos is a cluster on hosts of its own, under load.
type chaos struct {
	*testing.T
	net    *network.Network
	random *rand.Rand
	// bug names the planted bug that the programs have, or is empty.
	bug       string
	transport string
	replicas  int
	// together puts all processes on one host, so that the nodes also use shm among themselves.
	together bool
	// folders has the nodes' data folders, unless durability is empty.
	durability, folders string
	// flags come last on the nodes' command lines, and actorArguments on the clients'.
	flags, actorArguments []string
	nodes                 [nodeHosts]*testutil.Process
	actors                []*testutil.Process
}

func (c *chaos) place(host int) int {
	if c.together {
		return 0
	}
	return host
}

func (c *chaos) address(host int) string { return fmt.Sprint(c.net.IP(c.place(host)), ":", 7400+host) }
func (c *chaos) seeds() string {
	return strings.Join([]string{c.address(0), c.address(1), c.address(2)}, ",")
}

// pathFlag returns the value for --transport. For shm it is auto, which picks shm within a host and tcp between hosts.
func (c *chaos) pathFlag() string { return strings.Replace(c.transport, "shm", "auto", 1) }

// rareSize returns the size of a few values, which is long enough for a primary to relay them. Nodes with data folders have too
// little memory for those.
func (c *chaos) rareSize() int {
	if c.durability != "" {
		return 0
	}
	return 1<<20 + 5000
}

// binary returns the path of rdram or actor, built with the planted bug if there is one.
func (c *chaos) binary(name string) string {
	if c.bug != "" {
		return testutil.PlantedProgram(c.T, name, c.bug)
	}
	return testutil.Program(c.T, name)
}

func (c *chaos) folder(host int) string { return fmt.Sprint(c.folders, "/", host) }

func (c *chaos) start(host int) {
	c.nodes[host] = testutil.Spawn(c.T, c.serveCommand(host))
	testutil.Ready(c.nodes[host])
}

func (c *chaos) serveCommand(host int) *exec.Cmd {
	args := []string{
		"serve", "--listen", c.address(host), "--memory=32MiB", "--devices=none", "--partitions=64",
		"--bootstrap-expect=3", "--join", c.seeds(), "--transport", c.pathFlag(), fmt.Sprint("--replicas=", c.replicas),
	}
	if c.durability != "" {
		args = append(args, "--memory=2MiB", "--data-dir", c.folder(host), "--durability", c.durability)
	}
	return c.net.Command(c.place(host), c.binary("rdram"), append(args, c.flags...)...)
}

func (c *chaos) running() (hosts []int) {
	for host, node := range c.nodes {
		if node != nil {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// program returns a command that runs at a lower priority than the nodes, since real clients would not compete with
// the nodes for processors.
func (c *chaos) program(host int, name string, args ...string) *exec.Cmd {
	return c.net.Command(host, "nice", append([]string{"-n5", c.binary(name)}, args...)...)
}

func (c *chaos) command(args ...string) *exec.Cmd {
	return c.program(outside, "rdram", append(args, "--addr", c.seeds()+","+c.address(3), "--transport=grpc")...)
}

// awaitHealthy waits until every running node is up and the cluster is healthy. Faults call it before they end a node,
// so that every key has another replica.
func (c *chaos) awaitHealthy() {
	var output []byte
	for deadline := time.Now().Add(testutil.Patience); time.Now().Before(deadline); time.Sleep(400 * time.Millisecond) {
		var err error
		output, err = c.command("status").CombinedOutput()
		if err == nil && strings.Contains(string(output), fmt.Sprintf(" %d of ", len(c.running()))) {
			return
		}
	}
	c.Fatalf("the cluster did not become healthy:\n%s", output)
}

func (c *chaos) sleep(least, most time.Duration) {
	time.Sleep(least + time.Duration(c.random.Int64N(int64(most-least))))
}

// faults has the faults by name. Each is given a host that runs a node, and leaves that node running.
var faults = map[string]func(*chaos, int){
	"kill": func(c *chaos, host int) {
		c.awaitHealthy()
		c.nodes[host].Kill()
		c.sleep(0, failover)
		c.start(host)
	},
	"kill all": func(c *chaos, _ int) {
		for _, host := range c.running() {
			c.nodes[host].Kill()
			c.sleep(0, time.Second/10)
		}
		for _, host := range c.running() {
			c.start(host)
		}
	},
	"kill twice": func(c *chaos, host int) {
		c.awaitHealthy()
		for range 2 {
			c.nodes[host].Kill()
			c.start(host)
			c.sleep(time.Second/10, time.Second)
		}
	},
	"kill in a drain": func(c *chaos, host int) {
		c.awaitHealthy()
		must(c.T, c.command("drain", c.address(host), "--no-wait").Run())
		c.sleep(0, time.Second)
		c.nodes[host].Kill()
		c.start(host)
	},
	"stop": func(c *chaos, host int) {
		c.awaitHealthy()
		c.nodes[host].Signal(syscall.SIGTERM)
		must(c.T, c.nodes[host].Wait())
		c.start(host)
	},
	"freeze": func(c *chaos, host int) {
		c.nodes[host].Freeze()
		c.sleep(failover/2, failover+time.Second)
		c.nodes[host].Resume()
	},
	"isolate": func(c *chaos, host int) {
		others := slices.DeleteFunc(c.random.Perm(outside+1), func(other int) bool { return other == host })
		for _, other := range others {
			c.net.Cut(host, other)
			c.net.Cut(other, host)
		}
		c.sleep(failover-time.Second/2, failover)
		// One link at a time, so that the node may reach its successor before it learns that it has one.
		for _, other := range others {
			c.net.Heal(host, other)
			c.net.Heal(other, host)
			if other < nodeHosts && c.nodes[other] != nil {
				c.sleep(time.Second/2, 3*time.Second/2)
			}
		}
	},
	"cut one way": func(c *chaos, host int) {
		others := slices.DeleteFunc(c.running(), func(other int) bool { return other == host })
		other := others[c.random.IntN(len(others))]
		c.net.Cut(host, other)
		c.sleep(failover, 2*failover)
		c.net.Heal(host, other)
	},
	"join": func(c *chaos, _ int) {
		if c.nodes[3] == nil {
			c.start(3)
		}
	},
	"drain": func(c *chaos, host int) {
		c.awaitHealthy()
		for _, args := range [][]string{{"drain", c.address(host), "--timeout=2m"}, {"drain", c.address(host), "--cancel"}} {
			if output, err := c.command(args...).CombinedOutput(); err != nil {
				c.Fatalf("%v: %v: %s", args, err, output)
			}
		}
	},
}

// crowd keeps writing values that push others out of memory, until stop is called.
func (c *chaos) crowd() (stop func()) {
	ctx, cancel := context.WithCancel(c.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			command := c.command("put", fmt.Sprint("crowd", i%8), "--timeout=2s", "--whole")
			command.Stdin = bytes.NewReader(make([]byte, 800<<10))
			_ = command.Run() // any fault may stop it
			time.Sleep(200 * time.Millisecond)
		}
	})
	return func() {
		cancel()
		writer.Wait()
	}
}

// newChaos prepares a cluster for the named faults.
func newChaos(t *testing.T, bug, transport, durability string, seed uint64, names []string) *chaos {
	c := &chaos{T: t, net: network.New(t, outside+1), random: rand.New(rand.NewPCG(seed, 0)), bug: bug, transport: transport}
	c.flags = []string{"--insecure"}
	c.together = !slices.Contains(names, "isolate")
	c.durability, c.folders = durability, t.TempDir()
	c.replicas = 2 + c.random.IntN(2)
	return c
}

// startAll starts the nodes, and then the clients that race each other.
func (c *chaos) startAll(seed uint64) {
	for _, host := range c.random.Perm(3) {
		c.start(host)
	}
	c.awaitHealthy()
	for _, host := range []int{0, 1, 2, outside} {
		arguments := append([]string{c.address(host%outside) + "," + c.seeds(), c.pathFlag(), "none"}, c.actorArguments...)
		actor := testutil.Spawn(c.T, c.program(c.place(host), "actor", arguments...))
		actor.Expect("started")
		actor.Send("path")
		if host != outside {
			actor.Expect(c.transport)
		} else {
			actor.Line()
		}
		actor.Send("endure", seed, c.rareSize(), host+1)
		actor.Expect("ok")
		c.actors = append(c.actors, actor)
	}
}

// inject injects the named faults in a seeded order, and waits until the cluster has recovered.
func (c *chaos) inject(names []string) {
	for _, i := range c.random.Perm(len(names)) {
		c.sleep(time.Second/2, time.Second)
		host := c.running()[c.random.IntN(len(c.running()))]
		c.Logf("%s on host %d", names[i], host)
		faults[names[i]](c, host)
	}
	c.awaitHealthy()
}

// run injects the named faults into a new cluster, and checks what its clients saw.
func run(t *testing.T, bug, transport, durability string, seed uint64, names []string) error {
	c := newChaos(t, bug, transport, durability, seed, names)
	c.startAll(seed)
	stopCrowding := func() {}
	if durability != "" {
		stopCrowding = c.crowd()
		defer stopCrowding()
	}
	c.inject(names)
	stopCrowding()
	if durability != "" {
		if status, _ := c.command("status", "--json").Output(); !regexp.MustCompile(`"loaded_bytes":[1-9]`).Match(status) {
			t.Fatalf("nothing was spilled and read back: %s", status)
		}
	}
	all := c.gather()
	for _, p := range append(c.actors, c.nodes[:]...) {
		if p != nil {
			p.Kill()
		}
	}
	written := acknowledged(all)
	t.Logf("%d replicas, %d operations, %d acknowledged writes", c.replicas, len(all), written)
	if written < 100 {
		t.Fatal("too little was written for the history to show anything")
	}
	return checkHistory(all)
}

func checkHistory(ops []history.Op) error {
	return errors.Join(history.CheckCounters(ops), history.Check(ops, 5*time.Minute))
}

// gather ends the actors' work, and returns what they saw.
func (c *chaos) gather() (all []history.Op) {
	for _, actor := range c.actors {
		var ops []history.Op
		actor.Send("report")
		if line := actor.Line(); json.Unmarshal([]byte(line), &ops) != nil {
			c.Fatalf("a client failed: %s", line)
		}
		all = append(all, ops...)
	}
	return all
}

func acknowledged(ops []history.Op) int {
	return len(slices.DeleteFunc(slices.Clone(ops), func(op history.Op) bool { return op.Kind == history.Read || op.Unknown || op.Conflict }))
}

var (
	processFaults = []string{"kill", "kill twice", "kill in a drain", "stop", "freeze", "join", "drain"}
	allFaults     = append([]string{"isolate", "cut one way"}, processFaults...)
)

// endure injects each of the named faults once, or RDRAM_TEST_RUNS times.
func endure(t *testing.T, transport, durability string, names ...string) {
	if transport == "ucx" {
		testutil.NeedUCX(t)
	}
	must(t, run(t, "", transport, durability, testutil.Seed(t), slices.Repeat(names, seed.Runs())))
}

// someOf returns the faults for one of several tests that differ only in their path. In `make test-long` each of those
// tests injects all of its faults. In `make test` each injects only the ones that it names first, and the tests are
// written so that every fault is named by one of them.
func someOf(all []string, first ...string) []string {
	others := slices.DeleteFunc(slices.Clone(all), func(name string) bool { return slices.Contains(first, name) })
	return slices.Concat(first, others)[:testutil.Repeats(len(first), len(all))]
}

func TestChaosOnShm(t *testing.T) {
	endure(t, "shm", "", someOf(allFaults, "isolate", "freeze", "kill twice")...)
}

func TestChaosOnTCP(t *testing.T) {
	endure(t, "tcp", "", someOf(allFaults, "isolate", "kill", "drain")...)
}

func TestChaosOnUCX(t *testing.T) {
	if !seed.Long() {
		t.Skip("this test runs in `make test-long`; the soak has a client on UCX")
	}
	endure(t, "ucx", "", allFaults...)
}

func TestChaosOnGRPC(t *testing.T) {
	endure(t, "grpc", "", someOf(allFaults, "isolate", "cut one way", "stop")...)
}

func TestChaosOnOneHost(t *testing.T) {
	endure(t, "shm", "", someOf(processFaults, "kill", "kill in a drain", "join")...)
}

func TestChaosWhileSpilling(t *testing.T) {
	endure(t, "shm", "replicated", "kill", "kill twice", "stop", "freeze", "join", "drain", "isolate")
}

func TestChaosWithPowerCuts(t *testing.T) {
	endure(t, "shm", "sync", "kill", "kill in a drain", "kill all", "kill all")
}

// notice runs a cluster that has a planted bug through the fault that exposes it, until the check finds the bug.
func notice(t *testing.T, bug string) {
	for seed, try := testutil.Seed(t), uint64(0); try < 12; try++ {
		if err := run(t, bug, "shm", "", seed+try, []string{"isolate", "isolate"}); errors.Is(err, history.ErrNotLinearizable) {
			t.Logf("found in try %d: %v", try+1, err)
			return
		}
	}
	t.Fatal("the bug passed the check")
}

func TestChaosNoticesNoLeaseCheck(t *testing.T) { notice(t, "no-lease-check") }
func TestChaosNoticesAnEarlyAck(t *testing.T)   { notice(t, "early-ack") }
func TestChaosNoticesAnOldEpoch(t *testing.T)   { notice(t, "old-epoch") }
