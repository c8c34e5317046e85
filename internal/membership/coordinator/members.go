package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// A node that is told to stop reports that it is Leaving. beginDrains then marks it as Draining, placement moves its
// partitions away, NextVoters takes its vote if it can be spared, and removeDeparted takes it out of the map.

// beginDrains starts to drain each member that is leaving, if the other nodes have room for its partitions. If they
// have not, the member is marked DrainBlocked and goes on serving, since the attempt would only fill them up.
func (c *Coordinator) beginDrains(d *clustermap.Draft) {
	for _, member := range d.MembersWhere(func(member *clustermap.Member) bool { return member.Leaving && member.Eligible() }) {
		if fresh := c.pollFreshReports(d.Map, member.ID); fresh {
			member.DrainBlocked = c.drainShortfall(d.Map, member.ID) > 0
			member.Draining = !member.DrainBlocked
			d.SetMember(member)
		}
	}
}

// removeDeparted removes the members that have finished leaving, and those that are down and have been replaced by
// a new node at the same address.
func (c *Coordinator) removeDeparted(d *clustermap.Draft) {
	for _, member := range slices.Clone(d.Members) {
		// While a restart is pending, a member that is up may be about to get partitions back from its data folder.
		left := member.Leaving && (member.Down || !member.Voter && !c.restartPending(d.Map)) && !d.HasPartitionsOn(member.ID)
		// A voter with a data folder stays. The folder has its vote, which a restart of the cluster may need.
		left = left && (!member.Voter || member.Folder == 0)
		replaced := member.Down && slices.ContainsFunc(d.Members, func(other clustermap.Member) bool {
			return other.Address == member.Address && c.heardAt[other.ID] > c.heardAt[member.ID] && !other.Down
		})
		// A replaced member stays while its data folder has partitions, since the folder may come back at any address.
		if left || replaced && (!member.Durable || !d.HasPartitionsOn(member.ID)) {
			c.remove(d, member.ID)
		}
	}
}

// replacementPending reports whether two members that are up have one address. The earlier one has then ended, and its lease is
// running out. Placement waits for that, or it would count the dead member's replicas and drop live ones as surplus.
func replacementPending(m *clustermap.Map) bool {
	taken := map[string]bool{}
	for _, member := range m.Members {
		if member.Down {
			continue
		}
		if taken[member.Address] {
			return true
		}
		taken[member.Address] = true
	}
	return false
}

// autoReplicas is the number of replicas of each partition if the operator has chosen none and there are enough nodes.
const autoReplicas = 2

// adjustReplicas sets the number of replicas from the size of the cluster, unless the operator has chosen it. A member
// that is merely down still counts, so a failure does not lower the number.
func (c *Coordinator) adjustReplicas(d *clustermap.Draft) {
	if !d.AutoReplicas {
		return
	}
	nodes := d.MembersWhere(func(member *clustermap.Member) bool { return !c.ended[member.ID] && !hasLeft(d.Map, member) })
	d.SetReplicas(max(min(len(nodes), autoReplicas), 1), true)
}

// hasLeft reports whether a member is leaving and has no partitions any more.
func hasLeft(m *clustermap.Map, member *clustermap.Member) bool {
	return member.Leaving && !m.HasPartitionsOn(member.ID)
}
