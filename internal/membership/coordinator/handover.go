package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// beginHandovers has the nodes that are told to stop give up their partitions, if the others have room for those.
// A node for which they have none is marked as cramped and serves on, since to try would only fill them.
func (c *Coordinator) beginHandovers(d *clustermap.Draft) {
	for _, member := range slices.Clone(d.Members) {
		if !member.Leaving || member.Draining || member.Down || !c.hasFreshReports(d.Map, member.ID) {
			continue
		}
		member.DrainBlocked = c.drainShortfall(d.Map, member.ID) > 0
		member.Draining = !member.DrainBlocked
		d.SetMember(member)
	}
}

// autoReplicas is how many a partition has if nobody has chosen, and there are enough nodes.
const autoReplicas = 2

// adjustReplicas has their number follow the size of the cluster, unless somebody has chosen it.
func (c *Coordinator) adjustReplicas(d *clustermap.Draft) {
	if !d.AutoReplicas {
		return
	}
	var nodes int
	for _, member := range d.Members {
		gone := c.ended[member.ID] || member.Leaving && !d.HasPartitionsOn(member.ID)
		if !gone && nodes < autoReplicas {
			nodes++
		}
	}
	d.SetReplicas(max(nodes, 1), true)
}
