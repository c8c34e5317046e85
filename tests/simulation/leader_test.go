package simulation

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/proto/peer"
)

// This file runs the real coordinator, placement and map codec for a cluster that is too large for real replicators. Its nodes
// are scripts, which renew their leases, and report each backfill and handover after a fixed time. The leader's processor time
// and messages are logged. They do not affect the simulated time, so only the outcome is checked.

const (
	// largeLease is the product's default, and stepTime stands for a round of Raft or of confirming a term.
	largeLease, stepTime = 1500 * time.Millisecond, 5 * time.Millisecond
	// copyTime is how long a primary takes to backfill one partition. It backfills one at a time.
	copyTime = 250 * time.Millisecond
	// nodeBytes is each node's capacity, of which a quarter is in use.
	nodeBytes = 64 << 30
)

// scriptedNode is a node as the leader sees it.
type scriptedNode struct {
	identity *peer.Identity
	leaving  bool
	// version is that of its map, and moves has the partitions that it is the primary of there, and that are moving.
	version uint64
	moves   map[int]clustermap.Partition
	// doneAt has when it finishes each step of a move, and busyUntil is when it finishes its last backfill.
	doneAt    map[moveStep]time.Duration
	busyUntil time.Duration
	renewAt   time.Duration
}

// moveStep is a backfill, or a handover if learnerSince is 0.
type moveStep struct {
	partition           int
	epoch, learnerSince uint64
}

// take gives the node a new map, and plans its work.
func (n *scriptedNode) take(version uint64, moves map[int]clustermap.Partition, now time.Duration) {
	n.version, n.moves = version, moves
	planned := map[moveStep]time.Duration{}
	for _, number := range slices.Sorted(maps.Keys(moves)) {
		p := moves[number]
		step := moveStep{number, p.Epoch, p.LearnerSince}
		switch {
		case n.doneAt[step] != 0:
			planned[step] = n.doneAt[step]
		case p.Learner != 0:
			n.busyUntil = max(n.busyUntil, now) + copyTime
			planned[step] = n.busyUntil
		case p.Successor != 0:
			planned[step] = now + largeLease/2
		}
	}
	n.doneAt = planned
}

// report returns what the node has to say now, or nil if it is not due to report.
func (n *scriptedNode) report(now time.Duration) *peer.Report {
	var backfilled, released []*peer.PartitionEpoch
	for step, at := range n.doneAt {
		if at > now {
			continue
		}
		target := &peer.PartitionEpoch{Partition: uint32(step.partition), Epoch: step.epoch, LearnerSince: step.learnerSince}
		if step.learnerSince != 0 {
			backfilled = append(backfilled, target)
		} else {
			released = append(released, target)
		}
	}
	if now < n.renewAt && len(backfilled)+len(released) == 0 {
		return nil
	}
	n.renewAt = now + largeLease/5
	return &peer.Report{
		From: n.identity, Version: n.version, Leaving: n.leaving, Backfilled: backfilled, Released: released,
		UsedBytes: nodeBytes / 4, FreeBytes: nodeBytes / 4 * 3, PrimaryPartitions: 32, PrimaryBytes: nodeBytes / 8,
	}
}

// leaderLoad is what the leader has done in some time.
type leaderLoad struct {
	reports, versions, sentBytes, loggedBytes int
	processor, longestStep                    time.Duration
}

// largeCluster is a leader and its scripted nodes.
type largeCluster struct {
	*testing.T
	random *rand.Rand
	now    time.Duration
	// nodes has those that are running.
	nodes   []*scriptedNode
	started int

	lead      *coordinator.Coordinator
	m         *clustermap.Map
	encodings clustermap.EncodingCache
	// moves has, for each primary, the partitions that are moving in m.
	moves map[clustermap.NodeID]map[int]clustermap.Partition
	// announced is the version that was last announced, and the next announcement may come at announceAt.
	announced  uint64
	announceAt time.Duration
	// command, if set, is an admin command that has yet to be accepted.
	command func(*clustermap.Draft) error
	load    leaderLoad
}

func newLargeCluster(t *testing.T, nodes, partitions int) *largeCluster {
	c := &largeCluster{T: t, random: rand.New(rand.NewPCG(1, 0)), lead: coordinator.New(0, nil)}
	var members []clustermap.Member
	for range nodes {
		members = append(members, coordinator.WithIdentity(clustermap.Member{}, c.start().identity))
	}
	c.m = coordinator.Bootstrap(clustermap.Map{Cluster: 1, Replicas: 2, Lease: largeLease}, members, partitions)
	return c
}

// start adds a running node, in one of 25 zones.
func (c *largeCluster) start() *scriptedNode {
	c.started++
	host := fmt.Sprintf("node%04d.cluster.example", c.started)
	n := &scriptedNode{renewAt: c.now + time.Duration(c.random.Int64N(int64(largeLease/5)))}
	n.identity = &peer.Identity{
		Incarnation: c.random.Uint64() | 1, Address: host + ":7400", Host: host, Zone: fmt.Sprint("rack", c.started%25), Capacity: nodeBytes,
		ProtocolMin: uint32(compat.Min), ProtocolMax: uint32(compat.Max),
	}
	c.nodes = append(c.nodes, n)
	return n
}

// kill ends the nodes that are chosen.
func (c *largeCluster) kill(chosen func(*scriptedNode) bool) {
	c.nodes = slices.DeleteFunc(c.nodes, chosen)
}

// step is one step of the leader, as in package membership.
func (c *largeCluster) step() {
	c.now += stepTime
	announces := c.m.Version != c.announced && c.now >= c.announceAt
	if announces {
		c.announced, c.announceAt = c.m.Version, c.now+coordinator.AnnouncePause(c.m)
	}
	var senders []*scriptedNode
	var reports []*peer.Report
	for _, n := range c.nodes {
		if announces && n.version < c.m.Version {
			n.renewAt = c.now
		}
		if report := n.report(c.now); report != nil {
			senders, reports = append(senders, n), append(reports, report)
		}
	}
	before, began := c.m, threadTime()
	grants := c.answer(reports)
	took := threadTime() - began
	c.load.reports += len(reports)
	c.load.processor, c.load.longestStep = c.load.processor+took, max(c.load.longestStep, took)
	if c.m != before {
		c.findMoves()
	}
	for i, n := range senders {
		id := clustermap.NodeID(n.identity.GetIncarnation())
		c.load.sentBytes += proto.Size(grants[i])
		switch {
		case n.leaving && c.m.Member(id) == nil:
			c.kill(func(other *scriptedNode) bool { return other == n })
		case !grants[i].GetGranted():
			c.Fatalf("a running node has got no lease at %v", c.now)
		case n.version != c.m.Version:
			n.take(c.m.Version, c.moves[id], c.now)
		}
	}
}

// answer is the leader's work in one step.
func (c *largeCluster) answer(reports []*peer.Report) (grants []*peer.Grant) {
	d := c.m.Draft()
	if c.command != nil {
		if err := c.command(d); err == nil {
			c.command = nil
		} else if !errors.Is(err, coordinator.ErrTooSoon) {
			c.Fatal(err)
		}
	}
	c.lead.Step(d, c.now, reports)
	if d.Changed() {
		change := d.Encode(c.m.Version)
		next, err := c.m.Update(change)
		if err != nil {
			c.Fatal(err)
		}
		c.m = next
		c.load.versions++
		c.load.loggedBytes += len(change)
	}
	for _, report := range reports {
		grant := &peer.Grant{Granted: c.lead.Grants(c.m, report), ReplicasFit: c.lead.ReplicasFit()}
		if report.GetVersion() < c.m.Version {
			grant.Map = c.encodings.Encode(c.m, report.GetVersion())
		}
		grants = append(grants, grant)
	}
	return grants
}

// threadTime returns the processor time of the calling thread, which other programs do not add to.
func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // It fails only for an unknown clock.
	return time.Duration(now.Nano())
}

func (c *largeCluster) findMoves() {
	c.moves = map[clustermap.NodeID]map[int]clustermap.Partition{}
	for number, p := range c.m.Partitions {
		if !p.Moving() {
			continue
		}
		if c.moves[p.Primary()] == nil {
			c.moves[p.Primary()] = map[int]clustermap.Partition{}
		}
		c.moves[p.Primary()][number] = p
	}
}

// settle runs until the map has not changed for two leases, checks that the cluster is whole, and logs the leader's load up to
// the last change. If nothing changes, it logs the load of the whole time.
func (c *largeCluster) settle(event string) {
	c.load = leaderLoad{}
	began, changedAt := c.now, c.now
	var load leaderLoad
	for c.now-changedAt < 2*largeLease {
		before := c.m
		c.step()
		if c.m != before {
			changedAt, load = c.now, c.load
		}
		if c.now-began > 10*time.Minute {
			c.Fatalf("%s: the map has not settled", event)
		}
	}
	if load.versions == 0 {
		changedAt, load = c.now, c.load
	}
	for number, p := range c.m.Partitions {
		if p.Moving() || c.m.Live(&p) != c.m.Replicas {
			c.Fatalf("%s: partition %d is %+v", event, number, p)
		}
	}
	if up := len(c.m.UpMembers()); up != len(c.nodes) {
		c.Fatalf("%s: %d nodes are up, and %d are running", event, up, len(c.nodes))
	}
	seconds := (changedAt - began).Seconds()
	c.Logf("%-24s %5.1f s, %4d versions, %5.0f reports/s, %6.2f MB/s sent, %5.2f MB logged, %3.0f%% of a core, longest step %v",
		event, seconds, load.versions, float64(load.reports)/seconds, float64(load.sentBytes)/seconds/1e6, float64(load.loggedBytes)/1e6,
		100*load.processor.Seconds()/seconds, load.longestStep.Round(time.Millisecond))
}

func TestOneLeaderKeepsAThousandNodesWhole(t *testing.T) {
	if os.Getenv("RDRAM_TEST_RUNS") == "" {
		t.Skip("this test runs in `make test-simulation`, without the race detector")
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	c := newLargeCluster(t, 1000, 32768)
	t.Logf("the whole map has %d bytes", len(c.m.Encode(0)))
	for range largeLease / stepTime {
		c.step()
	}
	c.settle("nothing happens")

	dead := c.nodes[0]
	c.kill(func(n *scriptedNode) bool { return n == dead })
	c.settle("a node dies")
	c.start()
	c.settle("a node joins")
	c.nodes[0].leaving = true
	c.settle("a node leaves")

	c.kill(func(n *scriptedNode) bool { return n.identity.GetZone() == "rack7" })
	c.settle("a zone of 40 nodes dies")
	for range 40 {
		c.start()
	}
	c.settle("40 nodes join")
	c.command = func(d *clustermap.Draft) error { return c.lead.SetReplicas(d, 3) }
	c.settle("a third replica is added")
}
