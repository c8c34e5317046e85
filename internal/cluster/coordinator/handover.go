package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/partition"
)

// beginHandovers has the nodes that are told to stop give up their partitions, if the others have room for those.
// A node for which they have none is marked as cramped and serves on, since to try would only fill them.
func (c *Coordinator) beginHandovers(d *partition.Draft) {
	for _, member := range slices.Clone(d.Members) {
		if !member.Leaving || member.Draining || member.Down {
			continue
		}
		if needed, free, known := c.weighHandover(d.Map, member.ID); known {
			member.Cramped = needed > free
			member.Draining = !member.Cramped
			d.SetMember(member)
		}
	}
}

// weighHandover returns about how many bytes the others must take if a node drains beside those that do
// already, and how many they can take. It knows that only once it has heard from them all.
func (c *Coordinator) weighHandover(m *partition.Map, id partition.NodeID) (needed, free uint64, known bool) {
	staying := map[partition.NodeID]bool{}
	var draining []partition.NodeID
	for _, member := range m.Members {
		report := c.latest[member.ID]
		switch {
		case member.Down || c.ended[member.ID]:
		case report == nil:
			return 0, 0, false
		case member.ID == id || member.Draining:
			draining = append(draining, member.ID)
		case !member.Leaving:
			staying[member.ID] = true
			// Each keeps a part of its room for its clients' writes.
			reserve := (report.GetUsedBytes() + report.GetFreeBytes()) / 16
			free += report.GetFreeBytes() - min(reserve, report.GetFreeBytes())
		}
	}
	for _, from := range draining {
		var held, moving uint64
		for number := range m.Partitions {
			p := &m.Partitions[number]
			if !p.Has(from) {
				continue
			}
			held++
			var stay int
			for _, replica := range p.Replicas {
				if staying[replica] {
					stay++
				}
			}
			if stay < min(m.Replicas, len(staying)) {
				moving++
			}
		}
		if report := c.latest[from]; moving > 0 {
			needed += report.GetUsedBytes() / (held + uint64(len(report.GetCopies()))) * moving
		}
	}
	return needed, free, true
}

// autoReplicas is how many a partition has if nobody has chosen, and there are enough nodes.
const autoReplicas = 2

// adjustReplicas has their number follow the size of the cluster, unless somebody has chosen it.
func (c *Coordinator) adjustReplicas(d *partition.Draft) {
	if !d.AutoReplicas {
		return
	}
	var nodes int
	for _, member := range d.Members {
		gone := c.ended[member.ID] || member.Leaving && !d.Holds(member.ID)
		if !gone && nodes < autoReplicas {
			nodes++
		}
	}
	d.SetReplicas(max(nodes, 1), true)
}
