package simulation

import (
	"fmt"
	"path"
	"reflect"
	"runtime"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// recovery is a kind of recovery, during which a second fault may be injected.
type recovery int

const (
	takingOver recovery = iota
	backfilling
	restarting
	recoveringKeys
	dropping
	recoveries
)

// secondFaults has, for each kind of recovery, a fault that waits to hit a node that takes part, and counts those that have.
type secondFaults struct {
	waiting  [recoveries]fault
	injected [recoveries]int
}

// recovering is told of each step of a recovery, and may inject the second fault that waits for it.
func (c *cluster) recovering(kind recovery, nodes ...*node) {
	second := c.secondFaults.waiting[kind]
	if second == nil || c.random.IntN(2) == 0 {
		return
	}
	c.secondFaults.waiting[kind] = nil
	victim := nodes[c.random.IntN(len(nodes))]
	c.after(c.between(0, 10*time.Millisecond), func() {
		if c.unreliable && !victim.dead && !victim.leaving {
			c.secondFaults.injected[kind]++
			c.inject(victim, second)
		}
	})
}

func (c *cluster) living() []*node {
	return slices.DeleteFunc(slices.Clone(c.nodes), func(n *node) bool { return n.dead || n.leaving })
}

func (c *cluster) anyNode() *node {
	living := c.living()
	return living[c.random.IntN(len(living))]
}

type fault func(c *cluster, victim *node)

var (
	// stalls lose nothing.
	stalls = []fault{(*cluster).freeze, (*cluster).isolate, (*cluster).cutOneWay, (*cluster).hangDisk}
	// crashes lose what is not synced, and losses lose what is.
	crashes = []fault{(*cluster).crash, (*cluster).cutPower}
	losses  = []fault{(*cluster).loseFolder, (*cluster).rollBack, (*cluster).damage}
	changes = []fault{(*cluster).join, (*cluster).leave}

	secondFaultKinds = slices.Concat(stalls[:2], crashes, losses)
	anyFaults        = slices.Concat(stalls, crashes, losses, changes, []fault{(*cluster).crashSeveral, (*cluster).setReplicas})
)

// inject runs a fault. It then elects another leader if the fault has hit this one, and sometimes anyway.
func (c *cluster) inject(victim *node, f fault) {
	c.trace("node %d: %s", victim.id, path.Ext(runtime.FuncForPC(reflect.ValueOf(f).Pointer()).Name()))
	f(c, victim)
	if victim == c.leader || c.leader.dead || c.random.IntN(5) == 0 {
		c.after(c.between(0, lease/2), func() { c.elect(c.anyNode()) })
	}
}

func (c *cluster) faultDuration() time.Duration { return c.between(lease/10, 4*lease) }

func (c *cluster) freeze(victim *node) { victim.thawedAt = c.now + c.faultDuration() }

func (c *cluster) cutLink(from, to *node, lasts time.Duration) {
	link := [2]*host{from.host, to.host}
	c.cut[link] = true
	c.after(c.between(lasts/2, lasts), func() { delete(c.cut, link) })
}

func (c *cluster) isolate(victim *node) {
	lasts := c.faultDuration()
	for _, other := range c.nodes {
		c.cutLink(victim, other, lasts)
		c.cutLink(other, victim, lasts)
	}
}

func (c *cluster) cutOneWay(victim *node) { c.cutLink(victim, c.anyNode(), c.faultDuration()) }

func (c *cluster) hangDisk(victim *node) {
	victim.store.hungAt, victim.store.hungUntil = c.now, c.now+c.between(lease, 8*lease)
}

// restart ends a node at once, and starts its next incarnation on a data folder.
func (c *cluster) restart(victim *node, f *folder) {
	victim.dead = true
	victim.restartedAs = c.addNode(victim.address, f)
	if c.random.IntN(3) == 0 {
		c.freeze(victim.restartedAs)
	}
}

func (c *cluster) crash(victim *node) {
	victim.lostData = victim.store.folder == nil
	c.restart(victim, victim.store.folder)
	victim.restartedAs.snapshots = victim.snapshots
}

func (c *cluster) cutPower(victim *node) {
	if f := victim.store.folder; f != nil {
		defer func(dirty bool) { victim.lostData = dirty }(f.dirty)
		f.cutPower()
	}
	c.crash(victim)
}

func (c *cluster) crashSeveral(*node) {
	all, how := c.random.IntN(2) == 0, crashes[c.random.IntN(len(crashes))]
	for _, n := range c.living() {
		if all || c.random.IntN(2) == 0 {
			how(c, n)
		}
	}
}

func (c *cluster) loseFolder(victim *node) {
	victim.lostData = true
	c.noteFolderLost(victim.store.folder)
	c.restart(victim, c.someFolder())
}

// someFolder returns an empty one, or sometimes nil if the cluster may have nodes without.
func (c *cluster) someFolder() *folder {
	if !c.mustLoseNothing && c.random.IntN(6) == 0 {
		return nil
	}
	return newFolder(uint64(len(c.nodes) + 1))
}

// rollBack restarts a node on an earlier state of its folder. That must be older than the node last
// said it was: if a folder loses only what nobody else has heard of, nothing can show that.
func (c *cluster) rollBack(victim *node) {
	older := slices.DeleteFunc(slices.Clone(victim.snapshots), func(f *folder) bool { return f.changes >= c.reportedChanges[victim.id] })
	if len(older) == 0 {
		return
	}
	victim.lostData = true
	c.noteFolderLost(victim.store.folder)
	c.restart(victim, older[c.random.IntN(len(older))].clone())
}

func (c *cluster) takeSnapshots() {
	for _, n := range c.living() {
		if n.store.folder != nil {
			n.snapshots = append(n.snapshots, n.store.folder.clone())
		}
	}
}

func (c *cluster) damage(victim *node) {
	for i := 0; i < 6 && victim.store.folder != nil; i++ {
		key := c.keyName(c.random.IntN(keys))
		if v, spoiled := victim.store.damage(key); spoiled {
			c.noteDamage(victim.store.folder, key, v.number())
		}
	}
}

func (c *cluster) join(*node) { c.addNode(fmt.Sprint(len(c.nodes)), c.someFolder()) }

func (c *cluster) leave(victim *node) { victim.leaving = len(c.living()) > 3 }

func (c *cluster) setReplicas(*node) {
	count := 1 + c.random.IntN(3)
	c.adminCommand = func(lead *coordinator.Coordinator, d *clustermap.Draft) error { return lead.SetReplicas(d, count) }
}

// bringBack starts a node on each folder that one has left.
func (c *cluster) bringBack() {
	for _, n := range c.nodes {
		if n.dead && n.restartedAs == nil && n.store.folder != nil {
			n.restartedAs = c.addNode(n.address, n.store.folder)
		}
	}
}
