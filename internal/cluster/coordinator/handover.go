package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/partition"
)

// beginHandovers has the nodes that are told to stop give up their partitions, if the others have room for those.
// A node for which they have none is marked as cramped and serves on, since to try would only fill them.
func (c *Coordinator) beginHandovers(d *partition.Draft) {
	for _, member := range slices.Clone(d.Members) {
		if !member.Leaving || member.Draining || member.Down || !c.hasFreshReports(d.Map, member.ID) {
			continue
		}
		member.Cramped = c.shortfall(d.Map, member.ID) > 0
		member.Draining = !member.Cramped
		d.SetMember(member)
	}
}

// hasFreshReports reports whether all other nodes have been heard since it was first called for a node's
// handover. Nodes fill fast, so an older report may be far off. Once it has said yes, it starts over.
func (c *Coordinator) hasFreshReports(m *partition.Map, id partition.NodeID) bool {
	asked, pending := c.weighing[id]
	if !pending || c.last-asked > 2*m.Lease {
		c.weighing[id] = c.last
		return false
	}
	isStale := func(member partition.Member) bool {
		return !member.Down && !c.ended[member.ID] && (c.latest[member.ID] == nil || c.heard[member.ID] <= asked)
	}
	if slices.ContainsFunc(m.Members, isStale) {
		return false
	}
	delete(c.weighing, id)
	return true
}

// shortfall returns about how many bytes the others would lack if a node drained, beside those that do already.
func (c *Coordinator) shortfall(m *partition.Map, id partition.NodeID) (bytes uint64) {
	var staying []*receiver
	var draining []partition.NodeID
	for _, member := range m.Members {
		switch report := c.latest[member.ID]; {
		case member.Down || c.ended[member.ID]:
		case member.ID == id || member.Draining:
			draining = append(draining, member.ID)
		case !member.Leaving:
			// Each keeps a part of its room for its clients' writes.
			reserve := (report.GetUsedBytes() + report.GetFreeBytes()) / 16
			staying = append(staying, &receiver{id: member.ID, room: max(float64(report.GetFreeBytes())-float64(reserve), 0)})
		}
	}
	for _, from := range draining {
		var held []*partition.Partition
		for number := range m.Partitions {
			if p := &m.Partitions[number]; p.Has(from) {
				held = append(held, p)
			}
		}
		report := c.latest[from]
		for _, p := range held {
			charge(staying, p, m.Replicas, float64(report.GetUsedBytes())/float64(len(held)+len(report.GetCopies())))
		}
	}
	for _, r := range staying {
		bytes += uint64(max(r.charged-r.room, 0))
	}
	return bytes
}

// receiver is a node that stays, with the bytes that it has room for and those that it would get.
type receiver struct {
	id            partition.NodeID
	room, charged float64
}

// charge spreads a replica of so many bytes over the nodes that could take it, by their room, if the partition would need it.
func charge(staying []*receiver, p *partition.Partition, replicas int, bytes float64) {
	lacking := slices.DeleteFunc(slices.Clone(staying), func(r *receiver) bool { return p.Has(r.id) })
	if len(staying)-len(lacking) >= replicas {
		return
	}
	var total float64
	for _, r := range lacking {
		total += r.room + 1
	}
	for _, r := range lacking {
		r.charged += bytes * (r.room + 1) / total
	}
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
