package coordinator

import (
	"cmp"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// The coordinator estimates beforehand whether a change fits, since one that does not would fill the
// nodes and so refuse their clients' writes. It takes the partitions of one node to be of equal size.

// noNode stands for the whole cluster in [Coordinator.hasFreshReports].
const noNode clustermap.NodeID = 0

// hasFreshReports reports whether all nodes have been heard since it was first called for a node's
// handover. Nodes fill fast, so an older report may be far off. Once it has said yes, it starts over.
func (c *Coordinator) hasFreshReports(m *clustermap.Map, id clustermap.NodeID) bool {
	asked, pending := c.weighing[id]
	if !pending || c.last-asked > 2*m.Lease {
		c.weighing[id] = c.last
		return false
	}
	isStale := func(member clustermap.Member) bool {
		return !member.Down && !c.ended[member.ID] && (c.latest[member.ID] == nil || c.heard[member.ID] <= asked)
	}
	if slices.ContainsFunc(m.Members, isStale) {
		return false
	}
	delete(c.weighing, id)
	return true
}

// drainShortfall returns about how many bytes the others would lack if a node drained, beside those that do already.
func (c *Coordinator) drainShortfall(m *clustermap.Map, id clustermap.NodeID) uint64 {
	staying, bytes := c.receivers(m, id), c.partitionBytes(m)
	for _, member := range m.Members {
		draining := member.ID == id || member.Draining
		if !draining || member.Down || c.ended[member.ID] {
			continue
		}
		for number := range m.Partitions {
			if p := &m.Partitions[number]; p.Has(member.ID) {
				staying.charge(p, min(staying.missing(p, m.Replicas), 1), bytes[member.ID])
			}
		}
	}
	return staying.shortfall()
}

// replicaShortfall returns about how many bytes the nodes would lack if each partition had so many replicas.
func (c *Coordinator) replicaShortfall(m *clustermap.Map, replicas int) uint64 {
	staying, bytes := c.receivers(m, noNode), c.partitionBytes(m)
	for number := range m.Partitions {
		p := &m.Partitions[number]
		staying.charge(p, staying.missing(p, replicas), bytes[p.Primary()])
	}
	return staying.shortfall()
}

// partitionBytes returns the mean size of each node's copies of partitions, the old ones included. The copies that
// have never been whole do not count, since most are empty so far.
func (c *Coordinator) partitionBytes(m *clustermap.Map) map[clustermap.NodeID]float64 {
	held := map[clustermap.NodeID]int{}
	for number := range m.Partitions {
		for _, id := range m.Partitions[number].Replicas {
			held[id]++
		}
	}
	bytes := map[clustermap.NodeID]float64{}
	for id, count := range held {
		report := c.latest[id]
		for _, old := range report.GetCopies() {
			if old.GetCompleteThrough() != nil {
				count++
			}
		}
		bytes[id] = float64(report.GetUsedBytes()) / float64(count)
	}
	return bytes
}

// meanPartitionBytes goes by what the primaries say. A node's backups would mislead it, since a full node still takes empty partitions.
func (c *Coordinator) meanPartitionBytes(m *clustermap.Map) float64 {
	var bytes, partitions uint64
	for _, member := range m.Members {
		if !member.Down {
			bytes += c.latest[member.ID].GetPrimaryBytes()
			partitions += uint64(c.latest[member.ID].GetPrimaryPartitions())
		}
	}
	return float64(bytes) / float64(max(partitions, 1))
}

// ReplicasFit reports whether the nodes could hold all replicas, if they kept no room for their clients' writes.
// It is false while no replica is missing.
func (c *Coordinator) ReplicasFit() bool { return c.repair.fits }

// repairEstimate is the answer of [Coordinator.ReplicasFit], with the version and the time that it is from.
type repairEstimate struct {
	fits    bool
	version uint64
	at      time.Duration
}

// helpRepair renews that answer, and has full nodes make room for a repair that fits. It does
// so for each new map, and about once for each round of reports.
func (c *Coordinator) helpRepair(d *clustermap.Draft) {
	if c.repair.version == d.Version && c.last-c.repair.at < d.Lease/5 {
		return
	}
	c.repair = repairEstimate{version: d.Version, at: c.last}
	if !slices.ContainsFunc(d.Partitions, func(p clustermap.Partition) bool { return d.Live(&p) < d.Replicas }) {
		return
	}
	// Whole capacities are compared with the size of all keys, since what is free changes with the copies under way.
	mean := c.meanPartitionBytes(d.Map)
	oneCopy := mean * float64(len(d.Partitions))
	var capacity float64
	rooms := map[clustermap.NodeID]placement.Room{}
	for id, report := range c.latest {
		rooms[id] = placement.Room{Capacity: float64(report.GetUsedBytes() + report.GetFreeBytes()), Free: float64(report.GetFreeBytes())}
	}
	staying := c.receivers(d.Map, noNode)
	for _, r := range staying {
		capacity += min(rooms[r.id].Capacity, oneCopy)
	}
	// A full cluster fits its replacement exactly, so an error of the estimate must not count against it.
	const tolerance = 1 + 1.0/32
	c.repair.fits = oneCopy*float64(min(d.Replicas, len(staying))) <= capacity*tolerance
	if c.repair.fits && !c.awaitsInheritance(d) {
		placement.MakeRoom(d, rooms, mean)
	}
}

// receiver is a node that stays, with the bytes that it has room for and those that it would get.
type receiver struct {
	id            clustermap.NodeID
	room, charged float64
}

// receivers has the one with the most room first.
type receivers []*receiver

// receivers returns the nodes that can take partitions, except one.
func (c *Coordinator) receivers(m *clustermap.Map, except clustermap.NodeID) (staying receivers) {
	for _, member := range m.Members {
		if member.Down || c.ended[member.ID] || member.Draining || member.Leaving || member.ID == except {
			continue
		}
		report := c.latest[member.ID]
		// Each keeps a part of its room for its clients' writes.
		reserve := (report.GetUsedBytes() + report.GetFreeBytes()) / 16
		staying = append(staying, &receiver{id: member.ID, room: max(float64(report.GetFreeBytes())-float64(reserve), 0)})
	}
	slices.SortStableFunc(staying, func(a, b *receiver) int { return cmp.Compare(b.room, a.room) })
	return staying
}

// lacking returns those that are no replica of a partition.
func (all receivers) lacking(p *clustermap.Partition) receivers {
	return slices.DeleteFunc(slices.Clone(all), func(r *receiver) bool { return p.Has(r.id) })
}

// missing returns how many more of the receivers would get a partition that should have so many replicas.
func (all receivers) missing(p *clustermap.Partition, replicas int) int {
	holders := len(all) - len(all.lacking(p))
	return max(min(replicas, len(all))-holders, 0)
}

// charge spreads new copies of a partition over those that lack it, by their room. What would
// exceed one copy on a node goes to the smaller ones after it.
func (all receivers) charge(p *clustermap.Partition, copies int, bytes float64) {
	lacking := all.lacking(p)
	var total float64
	for _, r := range lacking {
		total += r.room + 1
	}
	left := float64(copies)
	for _, r := range lacking {
		share := min(left*(r.room+1)/total, 1)
		r.charged += share * bytes
		left -= share
		total -= r.room + 1
	}
}

// shortfall returns the bytes that have been charged beyond the receivers' room.
func (all receivers) shortfall() (bytes uint64) {
	for _, r := range all {
		bytes += uint64(max(r.charged-r.room, 0))
	}
	return bytes
}
