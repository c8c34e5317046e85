package simulation

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/cluster/coordinator"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/testbed/history"
)

// simulate runs faults under load, lets the cluster settle, and checks all that happened.
func simulate(seed uint64) (ops []history.Op, err error) {
	c := &cluster{keepers: map[int][]partition.NodeID{}, scheduler: &scheduler{random: rand.New(rand.NewPCG(seed, 0)), stops: map[*task]func(){}, cut: map[[2]*host]bool{}}}
	defer func() {
		for _, stop := range c.stops {
			stop()
		}
	}()
	var members []partition.Member
	for i := range 3 + c.random.IntN(3) {
		n := c.addNode(fmt.Sprint(i), nil)
		members = append(members, partition.Member{ID: n.id, Address: n.address, Capacity: 1})
	}
	c.committed = coordinator.Found(partition.Map{Cluster: 1, Replicas: 1 + c.random.IntN(3), Lease: lease}, members, 8)
	c.elect(c.nodes[0])
	var clients []*client
	for id := range uint64(4) {
		clients = append(clients, c.addClient(id+1, &ops))
	}
	c.rough = true
	for range 12 {
		c.runFor(c.between(0, 3*lease))
		c.fault()
	}
	c.runFor(4 * lease)
	c.rough = false
	c.runFor(6 * lease)
	// A client stops between two steps, so that the history has every write.
	for _, k := range clients {
		k.stopped = true
	}
	c.runFor(15 * lease)
	err = c.readAll(clients[0])
	return ops, cmp.Or(history.Check(ops, time.Minute), c.checkSettled(), err)
}

func (c *cluster) living() []*node {
	return slices.DeleteFunc(slices.Clone(c.nodes), func(n *node) bool { return n.dead || n.leaving })
}

func (c *cluster) anyNode() *node {
	living := c.living()
	return living[c.random.IntN(len(living))]
}

func (c *cluster) fault() {
	victim, lasts := c.anyNode(), c.between(lease/10, 4*lease)
	cut := func(from, to *node) {
		link := [2]*host{from.host, to.host}
		c.cut[link] = true
		c.after(c.between(lasts/2, lasts), func() { delete(c.cut, link) })
	}
	switch c.random.IntN(9) {
	case 0:
		victim.thawedAt = c.now + lasts
	case 1, 2:
		for _, other := range c.nodes {
			cut(victim, other)
			cut(other, victim)
		}
	case 3:
		cut(victim, c.anyNode())
	case 4:
		victim.dead, victim.killed = true, true
		c.addNode(victim.address, nil)
	case 7:
		// Its folder has all that it acknowledged, as with durability sync. Sometimes another goes with it.
		for _, n := range slices.Compact([]*node{victim, c.anyNode()}[:1+c.random.IntN(2)]) {
			if n.durable {
				n.dead = true
				c.addNode(n.address, n)
			}
			if n == c.leader {
				victim = n
			}
		}
	case 5:
		c.addNode(fmt.Sprint(len(c.nodes)), nil)
	case 6:
		if victim.leaving = len(c.living()) > 3; !victim.leaving {
			return
		}
	}
	if victim == c.leader || c.random.IntN(5) == 0 {
		c.after(c.between(0, lease/2), func() { c.elect(c.anyNode()) })
	}
}

// checkSettled wants every partition whole and the same on its replicas, and nowhere else.
func (c *cluster) checkSettled() error {
	m := c.committed
	for number, p := range m.Partitions {
		if m.Live(&p) == 0 {
			if slices.ContainsFunc(c.keepers[number], func(id partition.NodeID) bool { return !c.nodes[id-1].lost() }) {
				return fmt.Errorf("partition %d is lost, though not all of %v were killed", number, c.keepers[number])
			}
			continue
		}
		if p.Moving() || m.Live(&p) != min(m.Replicas, len(c.living())) || len(p.Replicas) != m.Live(&p) {
			return fmt.Errorf("partition %d has not settled: %+v", number, p)
		}
		for _, n := range c.living() {
			var want string
			if p.Has(n.id) {
				want = c.nodes[p.Primary()-1].contents(m, number)
			}
			if got := n.contents(m, number); got != want {
				return fmt.Errorf("of partition %d, %+v, node %d has %q, want %q", number, p, n.id, got, want)
			}
		}
	}
	for _, n := range c.nodes {
		if held := n.engine.Stats().Pool.Held; !n.dead && (n.leaving || held > 0) {
			return fmt.Errorf("node %d has not left, or holds %d bytes", n.id, held)
		}
	}
	return nil
}

// readAll ends the history with a read of every key that is not lost, which must be served.
func (c *cluster) readAll(k *client) error {
	k.m = c.committed
	for i := range keys {
		if key := fmt.Sprint(i); k.m.Live(&k.m.Partitions[k.m.Of(key)]) > 0 {
			n := k.primary(key)
			v := n.versionOf(n.pin(key))
			if k.saw(key, v, c.now); v.err != nil {
				return fmt.Errorf("key %s is not served: %w", key, v.err)
			}
		}
	}
	return nil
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

func TestHistoriesAreLinearizableAndReplicasSettle(t *testing.T) {
	for _, seed := range seeds(25) {
		func() {
			defer func() {
				if cause := recover(); cause != nil {
					t.Errorf("RDRAM_TEST_SEED=%d", seed)
					panic(cause)
				}
			}()
			if _, err := simulate(seed); err != nil {
				t.Errorf("RDRAM_TEST_SEED=%d: %v", seed, err)
			}
		}()
	}
}

func TestASeedRepeatsItsRun(t *testing.T) {
	seed := seeds(1)[0]
	first, _ := simulate(seed)
	if second, _ := simulate(seed); len(first) == 0 || !reflect.DeepEqual(first, second) {
		t.Fatalf("RDRAM_TEST_SEED=%d: one run had %d operations, and the other %d or different ones", seed, len(first), len(second))
	}
}
