package simulation

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/kvstore"
)

// oracle knows what must survive. It looks at the disks and the committed maps, never at what the nodes believe.
type oracle struct {
	ops []history.Op
	// mustLoseNothing is set if the cluster has the default durability, and meets one failure at a time.
	mustLoseNothing bool
	// lastReplicas has the last replicas that each partition had.
	lastReplicas map[int][]clustermap.NodeID
	// flushed has each key's latest write that was acknowledged before a flush.
	flushed map[string]history.Op
	// had has the flushed values that each disk has had as a replica. A disk is excused once the partition is whole without it.
	had map[*folder]map[string]uint64
	// damaged has the values of each key that some disk has damaged.
	damaged map[string][]uint64
}

func newOracle() oracle {
	return oracle{lastReplicas: map[int][]clustermap.NodeID{}, flushed: map[string]history.Op{}, had: map[*folder]map[string]uint64{}, damaged: map[string][]uint64{}}
}

func (o *oracle) noteFolderLost(f *folder) { delete(o.had, f) }

func (o *oracle) noteDamage(f *folder, key string, value uint64) {
	delete(o.had[f], key)
	o.damaged[key] = append(o.damaged[key], value)
}

// flush has every member sync, as a client's flush does.
func (c *cluster) flush(from *host) {
	acknowledged, m := len(c.ops), c.committed
	if slices.ContainsFunc(m.Partitions, func(p clustermap.Partition) bool { return !m.Up(p.Primary()) }) {
		return
	}
	for _, member := range m.Members {
		n := c.nodes[member.ID-1]
		if _, answered := ask(from, n.host, lease/2, false, func() error { return n.store.Flush(ctx) }); !answered && !member.Down {
			return
		}
	}
	for _, op := range c.ops[:acknowledged] {
		if op.Kind != history.Read && !op.Unknown && !op.Conflict && op.Call >= c.flushed[op.Key].Call {
			c.flushed[op.Key] = op
		}
	}
	c.noteMap()
}

// noteMap follows each change of the map, and each flush.
func (c *cluster) noteMap() {
	m := c.committed
	for number, p := range m.Partitions {
		if len(p.Replicas) > 0 {
			c.lastReplicas[number] = p.Replicas
		}
	}
	for key, op := range c.flushed {
		p := &m.Partitions[m.PartitionOf(key)]
		var replicas []*folder
		for _, id := range p.Replicas {
			n := c.nodes[id-1]
			f := n.store.folder
			replicas = append(replicas, f)
			if f == nil || n.dead {
				continue
			}
			if v, found := f.values[key]; found && !v.damaged && v.number() == op.Value {
				if c.had[f] == nil {
					c.had[f] = map[string]uint64{}
				}
				c.had[f][key] = op.Value
			}
		}
		for f, values := range c.had {
			if m.FullyReplicated(p) && !slices.Contains(replicas, f) {
				delete(values, key)
			}
		}
	}
}

// checkServed comes before an operator has accepted any loss. It ends the history with a read of every key.
func (c *cluster) checkServed(k *client) error {
	m := c.committed
	for number, p := range m.Partitions {
		intact := func(id clustermap.NodeID) bool { return !c.nodes[id-1].hasLostData() }
		if m.Live(&p) == 0 && (c.mustLoseNothing || slices.ContainsFunc(c.lastReplicas[number], intact)) {
			return fmt.Errorf("partition %d is not served, though %v need not have lost it", number, c.lastReplicas[number])
		}
	}
	for key, v := range k.readAll() {
		if v.err != nil && (c.mustLoseNothing || !errors.Is(v.err, kvstore.ErrDataLost)) {
			return fmt.Errorf("key %s is not served: %w", key, v.err)
		}
	}
	if i := slices.IndexFunc(c.ops, func(op history.Op) bool { return op.Unknown }); i >= 0 && c.mustLoseNothing {
		return fmt.Errorf("a write's outcome is unknown: %+v", c.ops[i])
	}
	return nil
}

// hasLostData reports whether the node, or a later incarnation of it, has lost keys that it had.
func (n *node) hasLostData() bool {
	return n.lostData || n.restartedAs != nil && n.restartedAs.hasLostData()
}

// checkFlushed comes after an operator has accepted the loss. A flushed write that a surviving disk ever had must be there, or a later one.
func (c *cluster) checkFlushed(k *client, ops []history.Op) error {
	final := k.readAll()
	for _, key := range slices.Sorted(maps.Keys(final)) {
		v, flushed := final[key], c.flushed[key]
		if v.err != nil {
			return fmt.Errorf("key %s is not served, though all loss is accepted: %w", key, v.err)
		}
		var survives bool
		for _, values := range c.had {
			survives = survives || values[key] == flushed.Value && flushed.Value > history.Absent
		}
		// The write that replaced it may be the one that was lost.
		explains := func(op history.Op) bool {
			mayBeLater := op.Key == key && op.Kind != history.Read && !op.Conflict && (op.Unknown || op.Return >= flushed.Call)
			replacedByDamaged := v.value == history.Absent && op.Value != flushed.Value && slices.Contains(c.damaged[key], op.Value)
			return mayBeLater && (op.Value == v.value || replacedByDamaged)
		}
		forgotten := c.isCached(key) && v.value == history.Absent
		if survives && !forgotten && !slices.ContainsFunc(ops, explains) {
			return fmt.Errorf("key %s has %x, though a surviving disk has had the flushed write %+v", key, v.value, flushed)
		}
	}
	return nil
}

// isSettled reports whether every partition is whole and at rest, on nodes that are all well.
func (c *cluster) isSettled() bool {
	// An unreliable link can fail for so long that a backup is dropped. That is a failure like any other, though none was injected.
	if slices.ContainsFunc(c.complaints, c.isPending) {
		return false
	}
	m, living := c.committed, c.living()
	unhealthy := func(n *node) bool {
		member := m.Member(n.id)
		return member == nil || member.Down || n.thawedAt > c.now || n.store.hungUntil > c.now || len(n.store.damaged) > 0
	}
	unfinished := func(p clustermap.Partition) bool { return p.Moving() || !m.FullyReplicated(&p) }
	return len(c.cut) == 0 && len(m.Members) == len(living) && !slices.ContainsFunc(living, unhealthy) && !slices.ContainsFunc(m.Partitions, unfinished)
}

// checkSettled wants every partition whole and the same on its replicas, and nowhere else. Only the primary may have
// unreplicated values.
func (c *cluster) checkSettled() error {
	m := c.committed
	for number, p := range m.Partitions {
		if p.Moving() || p.Loss != clustermap.NoLoss || m.Live(&p) != min(m.Replicas, len(c.living())) || len(p.Replicas) != m.Live(&p) {
			return fmt.Errorf("partition %d has not settled: %+v", number, p)
		}
		for _, n := range c.living() {
			var want string
			if p.Has(n.id) {
				want = c.nodes[p.Primary()-1].contents(m, number, n.id == p.Primary())
			}
			if got := n.contents(m, number, true); got != want {
				return fmt.Errorf("of partition %d, %+v, node %d has %q, want %q", number, p, n.id, got, want)
			}
		}
	}
	for _, n := range c.nodes {
		if pinned := n.table.Stats().Pool.Pinned; !n.dead && (n.leaving || pinned > 0) {
			return fmt.Errorf("node %d has not left, or holds %d bytes", n.id, pinned)
		}
	}
	return nil
}
