package simulation

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// Some runs put half their keys in a cache, whose policy changes between one replica and all. A value may vanish only through
// a failure or an eviction. For each such value the oracle adds to the history a delete that may or may not happen, and that
// only removes that value. The history must then be linearizable, which rules out older values and keys that come back.

const cachePrefix = "cache/"

// cacheOracle knows which values of the cache may vanish.
type cacheOracle struct {
	exists bool
	// Nobody writes the cache's keys until restsUntil. A key that is written all the time would hide its loss or its return.
	restsUntil time.Duration
	// generations has each value's. A value has several if an attempt at its write was taken back.
	generations map[uint64][]kvstore.Generation
	// unsaved has the writes that a crash has taken from some node, and refused those that a follower had no room for.
	// evicted has those that were evicted for the sake of such a follower.
	unsaved, refused, evicted map[kvstore.Generation]bool
	// failovers has when each partition got a primary that need not have the unreplicated values.
	failovers map[int][]time.Duration
	// successorLost has the last epoch in which each partition lost its successor. The primary may have stopped serving by then,
	// and so can no longer supply the next one.
	successorLost map[int]uint64
}

func newCacheOracle() cacheOracle {
	return cacheOracle{
		generations: map[uint64][]kvstore.Generation{}, unsaved: map[kvstore.Generation]bool{}, refused: map[kvstore.Generation]bool{},
		evicted: map[kvstore.Generation]bool{}, failovers: map[int][]time.Duration{}, successorLost: map[int]uint64{},
	}
}

func (c *cluster) keyName(i int) string {
	if c.cache.exists && i%2 == 0 {
		return fmt.Sprint(cachePrefix, i)
	}
	return fmt.Sprint(i)
}

func (c *cluster) isCached(key string) bool  { return strings.HasPrefix(key, cachePrefix) }
func (c *cluster) isResting(key string) bool { return c.isCached(key) && c.now < c.cache.restsUntil }

// addCache gives a new cluster the cache. From then on the cache's writers rest now and then, its policy changes, and
// partitions are handed over.
func (c *cluster) addCache() {
	c.cache.exists = true
	setReplicas := func(d *clustermap.Draft, count uint32) error {
		c.trace("the cache's replicas become %d", count)
		return coordinator.SetPolicy(d, &proto.PolicyChange{Prefix: []byte(cachePrefix), Mode: new(clustermap.ModeCache), Replicas: &count})
	}
	d := c.committed.Draft()
	if err := setReplicas(d, 1); err != nil {
		panic(err)
	}
	c.committed = d.Map
	operator := c.newHost()
	operator.start(func() {
		for {
			operator.wait(c.between(lease, 3*lease))
			if count := uint32(min(c.random.IntN(4), 1)); c.unreliable && c.adminCommand == nil {
				c.adminCommand = func(_ *coordinator.Coordinator, d *clustermap.Draft) error { return setReplicas(d, count) }
			}
			c.cache.restsUntil = c.now + c.between(0, 12*lease)
			operator.wait(lease / 2)
			if c.unreliable && c.adminCommand == nil && c.random.IntN(3) > 0 {
				c.handOver()
			}
			operator.wait(max(c.cache.restsUntil-c.now, 0))
		}
	})
}

// handOver has every partition change its primary, and placement then moves some back. The successors may have no room for
// unreplicated values, so that the former primaries are left with keys that clients are told are missing.
func (c *cluster) handOver() {
	c.trace("all partitions are handed over")
	for _, n := range c.living() {
		n.fullUntil = c.now + c.between(0, 4*lease)*time.Duration(c.random.IntN(2))
	}
	c.adminCommand = func(_ *coordinator.Coordinator, d *clustermap.Draft) error {
		for number, p := range d.Partitions {
			if d.Live(&p) == len(p.Replicas) && len(p.Replicas) > 1 && !p.Moving() {
				d.Edit(number).Successor = p.Replicas[1]
			}
		}
		return nil
	}
}

// dawdle stands for a pass over millions of keys. Without it, a backup would drop its unreplicated values before they could do harm.
func (n *node) dawdle() {
	if n.cluster.cache.exists && n.unreliable {
		n.wait(n.between(0, 5*lease))
	}
}

func (c *cluster) noteValue(generation kvstore.Generation, bytes []byte) {
	value := binary.LittleEndian.Uint64(bytes)
	if known := c.cache.generations[value]; c.cache.exists && !slices.Contains(known, generation) {
		c.cache.generations[value] = append(known, generation)
	}
}

// notePrimaries follows each change of the map. A new primary must have the unreplicated values after a handover, and if it is
// the old one restarted with all its keys.
func (c *cluster) notePrimaries(before, after *clustermap.Map) {
	for number, p := range after.Partitions {
		old := before.Partitions[number]
		if p.Epoch == old.Epoch && old.Successor != 0 && p.Successor != old.Successor {
			c.cache.successorLost[number] = p.Epoch
		}
		if p.Primary() == old.Primary() || old.Primary() == 0 {
			continue
		}
		from := c.nodes[old.Primary()-1]
		handedOver := old.Successor != 0 && p.Primary() == old.Successor && after.Up(from.id) && c.cache.successorLost[number] != old.Epoch
		if !handedOver && !from.resumesAs(p.Primary()) {
			c.cache.failovers[number] = append(c.cache.failovers[number], c.now)
		}
	}
}

// resumesAs reports whether id is a later incarnation of the node, with all the keys that it had.
func (n *node) resumesAs(id clustermap.NodeID) bool {
	return !n.lostData && n.restartedAs != nil && (n.restartedAs.id == id || n.restartedAs.resumesAs(id))
}

// allowedLosses returns a delete for each value of the cache that a failure may have taken.
func (c *cluster) allowedLosses(ops []history.Op) (deletes []history.Op) {
	writes := map[string][]history.Op{}
	for _, op := range ops {
		if c.isCached(op.Key) && op.Kind != history.Read && !op.Conflict {
			writes[op.Key] = append(writes[op.Key], op)
		}
	}
	for i := range keys {
		ofKey := writes[c.keyName(i)]
		for _, write := range ofKey {
			if from, may := c.mayVanish(write, ofKey); may {
				deletes = append(deletes, history.Op{Kind: history.WriteIf, Key: write.Key, If: write.Value, Value: history.Absent, Unknown: true, Call: from})
			}
		}
	}
	return deletes
}

// mayVanish reports whether the value of one of a key's writes may vanish, and from when on.
func (c *cluster) mayVanish(write history.Op, writes []history.Op) (from int64, may bool) {
	generations := c.cache.generations[write.Value]
	unreplicated := slices.ContainsFunc(generations, request.IsUnreplicated)
	unsaved := slices.ContainsFunc(generations, func(g kvstore.Generation) bool { return c.cache.unsaved[g] })
	refused := slices.ContainsFunc(generations, func(g kvstore.Generation) bool { return c.cache.refused[g] })
	evicted := slices.ContainsFunc(generations, func(g kvstore.Generation) bool { return c.cache.evicted[g] })
	// A cache forgets a replicated value too once every copy is lost, which takes more than one failure.
	lost := (unsaved || slices.Contains(c.damaged[write.Key], write.Value)) && (unreplicated || !c.mustLoseNothing)
	if lost || evicted || unreplicated && refused {
		return write.Call, true
	}
	// A value that no node was seen to get has died with its primary, after the followers had got a delete.
	if write.Value == history.Absent || len(generations) > 0 && !unreplicated {
		return 0, false
	}
	for _, at := range c.cache.failovers[c.committed.PartitionOf(write.Key)] {
		replaces := func(later history.Op) bool {
			return !later.Unknown && later.Call > write.Return && later.Return < int64(at)
		}
		if write.Call <= int64(at) && (write.Unknown || !slices.ContainsFunc(writes, replaces)) {
			return int64(at), true
		}
	}
	return 0, false
}
