package simulation

import (
	"fmt"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/testutil/history"
)

// writeAll runs puts and deletes on their primaries, many to a round, until each has succeeded.
func (c *cluster) writeAll(values map[int]uint64, name func(int) string, keys int) bool {
	left := len(values)
	for _, n := range c.living() {
		n.start(func() {
			for from := 0; from < keys; from += 200 {
				var writes []*replication.Write
				var round []uint64
				for i := from; i < from+200; i++ {
					value, wanted := values[i]
					if m := c.committed; wanted && m.Partitions[m.PartitionOf(name(i))].Primary() == n.id {
						writes, round = append(writes, &replication.Write{Change: store.Change{Mutation: request.Mutation{Key: name(i)}}}), append(round, value)
					}
				}
				n.write(writes, round)
				for _, w := range writes {
					if w.Err == nil {
						left--
					}
				}
			}
		})
	}
	return c.runUntil(100*lease, func() bool { return left == 0 })
}

// Long keys make the comparison take several requests, and have some listings cut short.
func TestANodeThatReturnsIsSentOnlyTheDifference(t *testing.T) {
	const keys = 6000
	name := func(i int) string { return fmt.Sprintf("%0900d", i) }
	for changedOneIn, mostCopied := range map[int]float64{400: 0.2, 3: 2} {
		c := newCluster(seeds(1)[0])
		c.memory, c.mustLoseNothing = 16<<20, true
		c.bootstrap(2, 2)
		c.runFor(2 * lease)
		first, changed := map[int]uint64{}, map[int]uint64{}
		for i := range keys {
			if c.random.IntN(20) > 0 {
				first[i] = 1 << 32
			}
			if c.random.IntN(changedOneIn) == 0 {
				changed[i] = []uint64{history.Absent, 2 << 32}[c.random.IntN(2)]
			}
		}
		if !c.writeAll(first, name, keys) {
			t.Fatal("the first writes failed")
		}
		c.runFor(lease)
		away := c.nodes[1]
		away.dead = true
		c.runFor(3 * lease)
		if !c.writeAll(changed, name, keys) {
			t.Fatal("the later writes failed")
		}
		c.bringBack()
		c.runUntil(100*lease, c.isSettled)
		if err := c.checkSettled(); err != nil {
			t.Errorf("%.200v", err)
		}
		if fraction := float64(c.copied) / (keys * 908); fraction > mostCopied {
			t.Errorf("with one key in %d changed, %.2f of all bytes were moved", changedOneIn, fraction)
		}
		c.stopAll()
	}
}
