package coordinator

import (
	"cmp"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// This file estimates whether a change fits in the cluster before the change is started. One that does not fit would
// fill the nodes, which would then refuse their clients' writes.
//
// Nodes do not report the size of each partition, so sizes are estimated, in two ways. A drain or an increase of the
// replicas copies partitions from known nodes, so it uses a mean for each node (bytesPerCopy). A repair needs the size
// of all keys while many copies are still being filled, so it uses one mean for the cluster (meanPartitionBytes).

// noNode stands in for a node's ID when a check is about the whole cluster.
const noNode clustermap.NodeID = 0

// pollFreshReports reports whether every node that is up has reported since the capacity check for id began. Nodes fill
// fast, so an estimate from older reports may be far off.
//
// The first call begins the check and returns false, and the caller polls from then on. The check ends when a call
// returns true. One that has been pending for two leases begins again.
func (c *Coordinator) pollFreshReports(m *clustermap.Map, id clustermap.NodeID) bool {
	asked, pending := c.askedAt[id]
	if !pending || c.now-asked > 2*m.Lease {
		c.askedAt[id] = c.now
		return false
	}
	isStale := func(id clustermap.NodeID) bool {
		return !c.ended[id] && (c.latest[id] == nil || c.heardAt[id] <= asked)
	}
	if anyUp(m, isStale) {
		return false
	}
	delete(c.askedAt, id)
	return true
}

// drainShortfall returns about how many bytes the other nodes would lack if the node id were drained, in addition to
// the nodes that are draining already.
func (c *Coordinator) drainShortfall(m *clustermap.Map, id clustermap.NodeID) uint64 {
	targets, bytes := c.receivers(m, id), c.latest.bytesPerCopy(m)
	isDraining := func(member *clustermap.Member) bool {
		return (member.ID == id || member.Draining) && !member.Down && !c.ended[member.ID]
	}
	for _, member := range m.MembersWhere(isDraining) {
		for number := range m.Partitions {
			if p := &m.Partitions[number]; p.Has(member.ID) {
				targets.charge(p, min(targets.missing(p, m.Replicas), 1), bytes[member.ID])
			}
		}
	}
	return targets.shortfall()
}

// replicaShortfall returns about how many bytes the nodes would lack if each partition had the given number of
// replicas.
func (c *Coordinator) replicaShortfall(m *clustermap.Map, replicas int) uint64 {
	targets, bytes := c.receivers(m, noNode), c.latest.bytesPerCopy(m)
	// A charge looks at every node, so the partitions that have the same replicas are charged together.
	type replicaSet [clustermap.MaxReplicas]clustermap.NodeID
	type group struct {
		first *clustermap.Partition
		bytes float64
	}
	var groups []*group
	groupOf := map[replicaSet]*group{}
	for number := range m.Partitions {
		p := &m.Partitions[number]
		var set replicaSet
		copy(set[:], p.Replicas)
		slices.Sort(set[:])
		if groupOf[set] == nil {
			groupOf[set] = &group{first: p}
			groups = append(groups, groupOf[set])
		}
		groupOf[set].bytes += bytes[p.Primary()]
	}
	for _, g := range groups {
		targets.charge(g.first, targets.missing(g.first, replicas), g.bytes)
	}
	return targets.shortfall()
}

// bytesPerCopy returns, for each node, the mean size of its copies. It counts the node's replicas and the old copies
// that the node still keeps. It leaves out copies that have never been complete, since most of those are still empty.
func (latest latestReports) bytesPerCopy(m *clustermap.Map) map[clustermap.NodeID]float64 {
	counts := map[clustermap.NodeID]int{}
	for number := range m.Partitions {
		for _, id := range m.Partitions[number].Replicas {
			counts[id]++
		}
	}
	bytes := map[clustermap.NodeID]float64{}
	for id, count := range counts {
		report := latest[id]
		for _, old := range report.GetCopies() {
			if wasComplete(old) {
				count++
			}
		}
		bytes[id] = float64(report.GetUsedBytes()) / float64(count)
	}
	return bytes
}

// meanPartitionBytes returns the mean size of a partition, from what the nodes have as primaries. Counting their other
// copies would mislead, since a full node still accepts partitions that are empty.
func (latest latestReports) meanPartitionBytes(m *clustermap.Map) float64 {
	var bytes, partitions uint64
	for _, member := range m.UpMembers() {
		bytes += latest[member.ID].GetPrimaryBytes()
		partitions += uint64(latest[member.ID].GetPrimaryPartitions())
	}
	return float64(bytes) / float64(max(partitions, 1))
}

// ReplicasFit reports whether some replica is missing, and the nodes could store all replicas if they reserved no room
// for their clients' writes. The answer goes to the nodes with their leases, and learners then give up that reserve.
func (c *Coordinator) ReplicasFit() bool { return c.repair.fits }

// repairEstimate caches the answer of [Coordinator.ReplicasFit], with the map version and the time that it is for.
type repairEstimate struct {
	fits    bool
	version uint64
	at      time.Duration
}

// helpRepair estimates whether the missing replicas fit and, if they do, has placement make room for them on full
// nodes. It runs once for each version of the map, and otherwise five times a lease, which is how often a node reports.
func (c *Coordinator) helpRepair(d *clustermap.Draft) {
	if c.repair.version == d.Version && c.now-c.repair.at < d.Lease/5 {
		return
	}
	c.repair = repairEstimate{version: d.Version, at: c.now}
	if !slices.ContainsFunc(d.Partitions, func(p clustermap.Partition) bool { return d.Live(&p) < d.Replicas }) {
		return
	}
	// This compares whole capacities with the size of all keys, since free space changes while backfills are under way.
	mean := c.latest.meanPartitionBytes(d.Map)
	oneCopy := mean * float64(len(d.Partitions))
	var capacity float64
	rooms := map[clustermap.NodeID]placement.Space{}
	for id, report := range c.latest {
		rooms[id] = placement.Space{Capacity: float64(report.GetUsedBytes() + report.GetFreeBytes()), Free: float64(report.GetFreeBytes())}
	}
	targets := c.receivers(d.Map, noNode)
	for _, r := range targets {
		// A node stores at most one copy of each partition, so any capacity beyond that is of no use.
		capacity += min(rooms[r.id].Capacity, oneCopy)
	}
	// A full cluster fits exactly once a dead node is replaced, so an error in the estimate must not count against it.
	const tolerance = 1 + 1.0/32
	c.repair.fits = oneCopy*float64(min(d.Replicas, len(targets))) <= capacity*tolerance
	if c.repair.fits && !c.restartPending(d.Map) {
		placement.MakeRoom(d, rooms, mean)
	}
}

// receiver is a node that could take partitions. room is the bytes that it can take, and charged is the bytes that it
// would get if the change were made.
type receiver struct {
	id            clustermap.NodeID
	room, charged float64
}

// receivers is sorted by room, the largest first.
type receivers []*receiver

// receivers returns the nodes that can take partitions, leaving out the node except.
func (c *Coordinator) receivers(m *clustermap.Map, except clustermap.NodeID) (targets receivers) {
	canReceive := func(member *clustermap.Member) bool {
		return member.Staying() && !c.ended[member.ID] && member.ID != except
	}
	for _, member := range m.MembersWhere(canReceive) {
		report := c.latest[member.ID]
		// Each node keeps part of its capacity free for its clients' writes.
		reserve := (report.GetUsedBytes() + report.GetFreeBytes()) / 16
		targets = append(targets, &receiver{id: member.ID, room: max(float64(report.GetFreeBytes())-float64(reserve), 0)})
	}
	slices.SortStableFunc(targets, func(a, b *receiver) int { return cmp.Compare(b.room, a.room) })
	return targets
}

// lacking returns the receivers that are not replicas of a partition.
func (all receivers) lacking(p *clustermap.Partition) receivers {
	return slices.DeleteFunc(slices.Clone(all), func(r *receiver) bool { return p.Has(r.id) })
}

// missing returns how many more receivers must get a partition for it to have the given number of replicas, or as many
// as there are receivers.
func (all receivers) missing(p *clustermap.Partition, replicas int) int {
	existing := len(all) - len(all.lacking(p))
	return max(min(replicas, len(all))-existing, 0)
}

// charge spreads new copies of a partition, each of the given size, over the receivers that lack it, in proportion to
// their room. No receiver gets more than one copy; the excess goes to the smaller ones after it.
func (all receivers) charge(p *clustermap.Partition, copies int, bytes float64) {
	lacking := all.lacking(p)
	var total float64
	for _, r := range lacking {
		// The extra byte avoids a division by zero when all are full.
		total += r.room + 1
	}
	left := float64(copies)
	for _, r := range lacking {
		fraction := min(left*(r.room+1)/total, 1)
		r.charged += fraction * bytes
		left -= fraction
		total -= r.room + 1
	}
}

// shortfall returns how many bytes have been charged beyond the receivers' room.
func (all receivers) shortfall() (bytes uint64) {
	for _, r := range all {
		bytes += uint64(max(r.charged-r.room, 0))
	}
	return bytes
}
