package simulation

import (
	"fmt"
	"os"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// tracing prints the faults and the maps of a run that was asked for by its seed.
var tracing = os.Getenv("RDRAM_TEST_SEED") != ""

func (c *cluster) trace(format string, args ...any) {
	if tracing {
		fmt.Printf("%8.3f %s\n", c.now.Seconds(), fmt.Sprintf(format, args...))
	}
}

func (c *cluster) traceMap(before, after *clustermap.Map) {
	if !tracing {
		return
	}
	for _, m := range after.Members {
		if !slices.Contains(before.Members, m) {
			c.trace("map %d: node %d down=%v leaving=%v excluded=%v rolled back=%v", after.Version, m.ID, m.Down, m.Leaving, m.Excluded, m.RolledBack)
		}
	}
	for number, p := range after.Partitions {
		if p.ChangedVersion == after.Version {
			c.trace("map %d: partition %d on %d learner=%d outgoing=%d successor=%d loss=%d", after.Version, number, p.Replicas, p.Learner, p.Outgoing, p.Successor, p.Loss)
		}
	}
}

// traceKeys prints the partition of each key, so that a key's history can be read beside the maps.
func (c *cluster) traceKeys() {
	byPartition := map[int][]string{}
	for i := range keys {
		number := c.committed.PartitionOf(c.keyName(i))
		byPartition[number] = append(byPartition[number], c.keyName(i))
	}
	c.trace("the keys by partition are %v", byPartition)
}
