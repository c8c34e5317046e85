package coordinator

import (
	"cmp"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/proto/peer"
)

// This file makes the maps that a Raft group starts from. There is no leader yet, so it needs no Coordinator.

// Bootstrap returns the first map of a new cluster, with empty partitions spread over the members. settings is a map that
// has only the cluster's settings: its name, lease, policies and so on.
func Bootstrap(settings clustermap.Map, members []clustermap.Member, partitions int) *clustermap.Map {
	settings.Partitions = make([]clustermap.Partition, partitions)
	d := settings.Draft()
	for _, member := range members {
		d.SetMember(member)
	}
	d.SetProtocol(commonProtocol(d.Map), false)
	all := partitionsWhere(d.Map, func(*clustermap.Partition) bool { return true })
	placement.InitEmpty(d, all)
	return d.Map
}

// WithIdentity returns member with the fields that a node reports about itself taken from its identity.
func WithIdentity(member clustermap.Member, node *peer.Identity) clustermap.Member {
	member.ID, member.Capacity = clustermap.NodeID(node.GetIncarnation()), max(node.GetCapacity(), 1)
	member.Address, member.Zone, member.Host = node.GetAddress(), node.GetZone(), node.GetHost()
	member.Durable, member.Folder = node.GetDurable(), node.GetFolder()
	member.Protocols = compat.RangeOf(node)
	return member
}

// ForceQuorum returns the first map of a new era, for a member that forces a new quorum because the old one is gone.
// newest is the newest map that any surviving node has.
func ForceQuorum(newest *clustermap.Map, bootstrapper clustermap.NodeID) *clustermap.Map {
	return newEra(newest, bootstrapper).Map
}

// ForceQuorumAfterRestart is [ForceQuorum] for a restarted node, which is not a member of newest yet. It adds the node
// as the only voter.
func ForceQuorumAfterRestart(newest *clustermap.Map, bootstrapper *peer.Identity) *clustermap.Map {
	member := WithIdentity(clustermap.Member{}, bootstrapper)
	// The era is derived from the position of the folder's previous incarnation among the members. No other node
	// has that position, so no other can start the same era from this map.
	d := newEra(newest, cmp.Or(newest.Voter(member.VoterID()), &member).ID)
	d.SetMember(member)
	MarkVoters(d, []clustermap.NodeID{member.VoterID()})
	return d.Map
}

// newEra starts a draft in a later era. The old quorum may have committed versions after newest, with other epochs
// and learners. So every partition gets a new epoch, and every move is cancelled.
func newEra(newest *clustermap.Map, bootstrapper clustermap.NodeID) *clustermap.Draft {
	d := newest.NewEra(bootstrapper)
	d.RecordLoss() // the nodes that are gone may have acknowledged writes among themselves
	for number := range d.Partitions {
		p := d.Edit(number)
		p.Epoch = d.Version
		p.Learner, p.LearnerSince, p.Outgoing, p.Successor = 0, 0, 0, 0
	}
	return d
}
