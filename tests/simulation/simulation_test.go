package simulation

import (
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/testutil/history"
)

func newCluster(seed uint64) *cluster {
	return &cluster{
		scheduler:       &scheduler{random: rand.New(rand.NewPCG(seed, 0)), stops: map[*task]func(){}, cut: map[[2]*host]bool{}},
		reportedChanges: map[clustermap.NodeID]uint64{}, oracle: newOracle(), cache: newCacheOracle(),
		memory: 8 * layout.SegmentSize, durability: store.Replicated,
	}
}

func (c *cluster) bootstrap(nodes, replicas int) {
	var members []clustermap.Member
	for i := range nodes {
		n := c.addNode(fmt.Sprint(i), c.someFolder())
		members = append(members, coordinator.WithIdentity(clustermap.Member{}, n.identity()))
	}
	c.committed = coordinator.Bootstrap(clustermap.Map{Cluster: 1, Replicas: replicas, Lease: lease}, members, 8)
	c.elect(c.nodes[0])
}

// runUntil reports whether a condition has come true within so long.
func (c *cluster) runUntil(limit time.Duration, done func() bool) bool {
	for end := c.now + limit; c.now < end && !done(); {
		c.runFor(lease / 4)
	}
	return done()
}

// simulate runs faults under load, lets the cluster settle, and checks all that happened.
func simulate(seed uint64) (c *cluster, err error) {
	c = newCluster(seed)
	defer c.stopAll()
	c.mustLoseNothing = c.random.IntN(4) == 0
	if !c.mustLoseNothing {
		c.durability = []store.Durability{store.Replicated, store.Replicated, store.Async, store.Sync}[c.random.IntN(4)]
	}
	c.bootstrap(3+c.random.IntN(3), []int{1, 2, 2, 3}[c.random.IntN(4)])
	if c.random.IntN(3) == 0 {
		c.addCache()
	}
	var clients []*client
	for id := range uint64(4) {
		clients = append(clients, c.addClient(id+1))
	}
	k := clients[0]
	k.start(func() {
		for !k.stopped {
			k.wait(k.between(0, 2*lease))
			c.flush(k.host)
			c.takeSnapshots()
		}
	})
	c.unreliable = true
	if c.mustLoseNothing {
		c.injectOneAtATime()
	} else {
		c.injectAtAnyTime()
	}
	c.unreliable = false
	c.runFor(3 * lease)
	// A client stops between two steps, so that the history has every write.
	for _, k := range clients {
		k.stopped = true
	}
	c.runFor(9 * lease)
	c.bringBack()
	c.runFor(6 * lease)
	c.runUntil(writeTimeout, func() bool { return !slices.ContainsFunc(clients, func(k *client) bool { return k.busy }) })
	if err := c.checkServed(k); err != nil {
		return c, err
	}
	ops := c.ops
	c.traceKeys()
	if err := history.Check(slices.Concat(ops, c.allowedLosses(ops)), time.Minute); err != nil {
		return c, err
	}
	return c, c.acceptLoss(k, ops)
}

// injectAtAnyTime lets faults overlap as they fall, and has others wait for the recovery from them.
func (c *cluster) injectAtAnyTime() {
	for range 2 + c.random.IntN(8) {
		c.runFor(c.between(0, 3*lease))
		c.inject(c.anyNode(), anyFaults[c.random.IntN(len(anyFaults))])
		if c.random.IntN(2) == 0 {
			c.secondFaults.waiting[c.random.IntN(int(recoveries))] = secondFaultKinds[c.random.IntN(len(secondFaultKinds))]
		}
	}
	c.runFor(3 * lease)
}

// injectOneAtATime lets the cluster recover from each fault before the next. With one replica, no disk is lost.
func (c *cluster) injectOneAtATime() {
	faults := slices.Concat(stalls, crashes, changes)
	if c.committed.Replicas > 1 {
		faults = slices.Concat(faults, losses)
	}
	for range 4 {
		c.runFor(c.between(lease, 2*lease))
		if c.runUntil(6*lease, c.isSettled) {
			c.inject(c.anyNode(), faults[c.random.IntN(len(faults))])
		}
	}
	c.runFor(2 * lease)
}

// acceptLoss does what an operator must, and checks what is left.
func (c *cluster) acceptLoss(k *client, ops []history.Op) error {
	c.adminCommand = func(lead *coordinator.Coordinator, d *clustermap.Draft) error {
		if _, err := lead.AcceptLoss(d); err != nil {
			return err
		}
		return lead.GiveUpKeys(d)
	}
	if !c.runUntil(5*lease, func() bool { return c.adminCommand == nil }) {
		return coordinator.ErrTooSoon
	}
	c.runUntil(40*lease, func() bool { return c.checkSettled() == nil })
	if err := c.checkSettled(); err != nil {
		return err
	}
	c.runFor(lease / 2)
	return c.checkFlushed(k, ops)
}

// seeds returns RDRAM_TEST_SEED, or so many random ones, or RDRAM_TEST_RUNS of them.
func seeds(count int) (all []uint64) {
	if seed, err := strconv.ParseUint(os.Getenv("RDRAM_TEST_SEED"), 10, 64); err == nil {
		return []uint64{seed}
	}
	if runs, err := strconv.Atoi(os.Getenv("RDRAM_TEST_RUNS")); err == nil {
		count = runs
	}
	for range count {
		all = append(all, rand.Uint64())
	}
	return all
}

func TestNoReadIsStaleAndNoFlushedWriteIsLost(t *testing.T) {
	all := seeds(10)
	var mu sync.Mutex
	var injected [recoveries]int
	var rounds roundCounts
	run := func(seed uint64) {
		defer func() {
			if cause := recover(); cause != nil {
				t.Errorf("RDRAM_TEST_SEED=%d", seed)
				panic(cause)
			}
		}()
		c, err := simulate(seed)
		if err != nil {
			t.Errorf("RDRAM_TEST_SEED=%d: %v", seed, err)
		}
		mu.Lock()
		defer mu.Unlock()
		for kind, count := range c.secondFaults.injected {
			injected[kind] += count
		}
		rounds.finishedAtOnce += c.rounds.finishedAtOnce
		rounds.finishedLater += c.rounds.finishedLater
		rounds.leftOut += c.rounds.leftOut
	}
	var runners sync.WaitGroup
	for part := range slices.Chunk(all, len(all)/runtime.GOMAXPROCS(0)+1) {
		runners.Go(func() {
			for _, seed := range part {
				run(seed)
			}
		})
	}
	runners.Wait()
	t.Logf("%d seeds; second faults during a takeover, a backfill, a restart, a search for lost keys and a drop of stale copies: %v", len(all), injected)
	if len(all) >= 300 && slices.Contains(injected[:], 0) {
		t.Error("some kind of recovery met no second fault")
	}
	t.Logf("writes in steps: %+v", rounds)
	if len(all) >= 300 && min(rounds.finishedAtOnce, rounds.finishedLater, rounds.leftOut) == 0 {
		t.Error("writes in steps never took one of their ways")
	}
}

func TestASeedRepeatsItsRun(t *testing.T) {
	seed := seeds(1)[0]
	first, _ := simulate(seed)
	if second, _ := simulate(seed); len(first.ops) == 0 || !reflect.DeepEqual(first.ops, second.ops) {
		t.Fatalf("RDRAM_TEST_SEED=%d: one run had %d operations, and the other %d or different ones", seed, len(first.ops), len(second.ops))
	}
}
