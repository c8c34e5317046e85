package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// expire marks a member down once its last possible lease has run out, and ends the exclusions whose time is up.
func (c *Coordinator) expire(d *clustermap.Draft) {
	for _, member := range d.Members {
		wasDown := member.Down
		lastLease := max(c.heardAt[member.ID], c.renewedAt[member.ID], c.listeningSince)
		member.Down = wasDown || c.now-lastLease > clustermap.WithClockMargin(d.Lease)
		member.Excluded = member.Excluded && c.now-max(c.excludedAt[member.ID], c.listeningSince) < excludeLeases*d.Lease
		d.SetMember(member)
		if member.Down != wasDown || c.lastDownVersion == 0 {
			c.lastDownVersion = d.Version
		}
	}
}

// impairedPartitions finds the partitions that name a node that is down, or that have no replica. It looks at each committed map
// only once, since a dead member may stay in the map for days, and the leader takes hundreds of steps in a second.
type impairedPartitions struct {
	m       *clustermap.Map
	numbers []int
}

func (cache *impairedPartitions) in(d *clustermap.Draft) []int {
	if cache.m == d.Map {
		return cache.numbers
	}
	down := map[clustermap.NodeID]bool{}
	for _, member := range d.MembersWhere(func(member *clustermap.Member) bool { return member.Down }) {
		down[member.ID] = true
	}
	isDown := func(id clustermap.NodeID) bool { return down[id] }
	numbers := partitionsWhere(d.Map, func(p *clustermap.Partition) bool {
		return len(p.Replicas) == 0 || down[p.Learner] || slices.ContainsFunc(p.Replicas, isDown)
	})
	// A changed draft may change further.
	if !d.Changed() {
		cache.m, cache.numbers = d.Map, numbers
	}
	return numbers
}

// failOver drops the replicas that are down, and promotes a backup if the primary is among them.
//
// It does so only in partitions where another replica has reported within half a lease. Merely being up is not
// enough: nodes that die together are marked down at different steps, and the last of them would be left as the only
// replica. If no replica is healthy, all stay, since any of them may come back and each has every acknowledged write.
func (c *Coordinator) failOver(d *clustermap.Draft) {
	isHealthy := func(id clustermap.NodeID) bool {
		heardAt, heard := c.heardAt[id]
		return d.Up(id) && heard && c.now-heardAt < d.Lease/2
	}
	for _, number := range c.impaired.in(d) {
		p := d.Partitions[number]
		// With no replica up, nobody can backfill a learner.
		if p.Learner != 0 && (!d.Up(p.Learner) || d.Live(&p) == 0) {
			d.Drop(number, p.Learner)
		}
		survivor := slices.IndexFunc(p.Replicas, isHealthy)
		if survivor < 0 {
			continue
		}
		replicas := slices.Clone(p.Replicas) // Promote and Drop may change the slice in place
		if !d.Up(replicas[0]) {
			d.Promote(number, replicas[survivor])
		}
		for _, id := range replicas {
			if !d.Up(id) {
				d.Drop(number, id)
			}
		}
	}
}

// A node whose disk hangs still renews its lease, but it holds up every write to its partitions. If another replica
// could take over, the leader ignores the node's reports. Its lease then runs out, and it fails over like a dead node.

// hungLeases is for how many lease lengths, at least, the reports of such a node are ignored while its disk hangs.
// That is long enough for every client to see that the node is down, and to stop waiting for it.
const hungLeases = 3

// recordHungDisk decides whether to ignore the sender of a report because of its disk. It starts or restarts the
// period of hungLeases if the node has no partitions, or shares one with a replica that is up and not hung.
func (c *Coordinator) recordHungDisk(m *clustermap.Map, report *peer.Report) {
	id := sender(report)
	if !report.GetDiskHung() || m.Member(id) == nil {
		delete(c.hungAt, id)
		return
	}
	canTakeOver := func(other clustermap.NodeID) bool {
		_, hung := c.hungAt[other]
		return other != id && m.Up(other) && !hung
	}
	canFailOver := func(p clustermap.Partition) bool { return p.Has(id) && slices.ContainsFunc(p.Replicas, canTakeOver) }
	if !m.HasPartitionsOn(id) || slices.ContainsFunc(m.Partitions, canFailOver) {
		c.hungAt[id] = c.now
	}
}

// ignoresForHungDisk reports whether a report is to be ignored because its sender's disk hangs. If the node is left
// with partitions that no other replica can serve, the period runs out, and it gets a lease again to serve their reads.
func (c *Coordinator) ignoresForHungDisk(m *clustermap.Map, report *peer.Report) bool {
	at, hung := c.hungAt[sender(report)]
	return hung && report.GetDiskHung() && c.now-at < hungLeases*m.Lease
}
