package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// A node whose disk hangs still renews its lease, but holds up every write of its partitions. If another
// replica could take over, the leader stops hearing the node, so that it fails over like one that has died.

// hungLeases is how long such a node stays down at least, so that every client sees that and gives up on it.
const hungLeases = 3

func (c *Coordinator) noteHungDisk(m *clustermap.Map, report *peer.Report) {
	id := sender(report)
	if !report.GetDiskHung() || m.Member(id) == nil {
		delete(c.hungAt, id)
		return
	}
	isSound := func(other clustermap.NodeID) bool {
		_, hung := c.hungAt[other]
		return other != id && m.Up(other) && !hung
	}
	if !m.HasPartitionsOn(id) || slices.ContainsFunc(m.Partitions, func(p clustermap.Partition) bool { return p.Has(id) && slices.ContainsFunc(p.Replicas, isSound) }) {
		c.hungAt[id] = c.last
	}
}

// withholds reports whether a report goes unheard. A node that has the only copy of some partitions is heard again after a while, to serve their reads.
func (c *Coordinator) withholds(m *clustermap.Map, report *peer.Report) bool {
	at, hung := c.hungAt[sender(report)]
	return hung && report.GetDiskHung() && c.last-at < hungLeases*m.Lease
}
