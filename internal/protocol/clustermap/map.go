// Package clustermap is the map that says which nodes hold which keys.
//
// Keys hash to a fixed number of partitions. A [Map] never changes once it is
// shared; a [Draft] makes the next one. Every counter in a map is the version at
// which something happened, so none repeats.
package clustermap

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"github.com/zeebo/xxh3"
)

// Limits of a map.
const (
	MaxPartitions = 1 << 16
	MaxMembers    = 1 << 12
	MaxReplicas   = 8
	// maxRemoved is how many of the nodes that left are remembered, to keep them out.
	maxRemoved = 1 << 10
)

// hashName is in every encoded map, so that a reader with another hash refuses it.
const hashName = "xxh3-64"

// NodeID names one run of a node. A restarted node is another, though it may inherit what the last one held.
type NodeID uint64

func (id NodeID) String() string { return fmt.Sprintf("%016x", uint64(id)) }

// Member is a node of the cluster.
type Member struct {
	ID                  NodeID
	Address, Zone, Host string
	Capacity            uint64
	// Down means that its lease has been waited out.
	Down bool
	// Draining means that it is to hold nothing, and Leaving that it then leaves the map.
	Draining, Leaving bool
	Voter             bool
	// Excluded means that it lately could not take partitions, for lack of room or of a path.
	Excluded bool
	// Durable means that it has a data folder, which may outlive it.
	Durable bool
	// Folder identifies that data folder through restarts. It is 0 without one, and in a map of format 1.
	Folder uint64
	// RolledBack means that its data folder has come back older than the node left it.
	RolledBack bool
	// DrainBlocked means that it is leaving, and that the others have no room for its keys.
	DrainBlocked bool
}

// VoterID returns the member's name in Raft. A vote lasts as long as the place that remembers it:
// the data folder if there is one, and otherwise the process.
func (m *Member) VoterID() NodeID { return cmp.Or(NodeID(m.Folder), m.ID) }

// Eligible reports whether the member may be given partitions.
func (m *Member) Eligible() bool { return !m.Down && !m.Draining }

// Loss says whether a partition that is served has single keys whose latest values are lost.
type Loss uint8

// The states of a loss. The stored map has their numbers.
const (
	NoLoss Loss = iota
	// LossFound keeps every older copy of the partition, since one may have those values.
	LossFound
	// LossAccepted has the primary give the values up.
	LossAccepted
)

// Partition says who holds one share of the keys.
type Partition struct {
	// Epoch changes whenever the primary may have. Born changes when the partition
	// starts empty, and Changed at any change.
	Epoch, CreatedVersion, ChangedVersion uint64
	// Replicas have every acknowledged write. The first is the primary.
	Replicas []NodeID
	// Learner has been catching up since version Since. It is no replica yet.
	Learner      NodeID
	LearnerSince uint64
	// Outgoing is a replica to drop, once there is no learner and it is not the primary.
	Outgoing NodeID
	// Successor is the replica that the primary is asked to hand over to.
	Successor NodeID
	Loss      Loss
}

// Primary returns 0 if the partition has no replica.
func (p *Partition) Primary() NodeID {
	if len(p.Replicas) == 0 {
		return 0
	}
	return p.Replicas[0]
}

// Has reports whether a node is a replica.
func (p *Partition) Has(id NodeID) bool { return slices.Contains(p.Replicas, id) }

// Involves reports whether a node is a replica or the learner.
func (p *Partition) Involves(id NodeID) bool { return p.Learner == id || p.Has(id) }

// Moving reports whether a change of its nodes is under way.
func (p *Partition) Moving() bool { return p.Learner != 0 || p.Outgoing != 0 || p.Successor != 0 }

// Map is one version of a cluster's agreed state.
type Map struct {
	Name string
	// Cluster tells apart clusters of one name.
	Cluster uint64
	Version uint64
	// Replicas is how many each partition should have. With AutoReplicas nobody has chosen
	// the number, and it follows the size of the cluster.
	Replicas     int
	AutoReplicas bool
	Lease        time.Duration
	// Members are in the order of their IDs.
	Members    []Member
	Removed    []NodeID
	Partitions []Partition
	Policies   Policies
	// LastLossVersion is the latest version in which a partition may have lost acknowledged writes.
	LastLossVersion uint64
	// Authors are the latest leaders that have changed the map, in order.
	Authors []Author
}

// eraShift leaves the high bits of a version to count the times that agreement was started afresh.
const eraShift = 40

// Era rises when a lost quorum is replaced. A later era fences all earlier ones.
func (m *Map) Era() uint64 { return EraOf(m.Version) }

// EraOf returns the era of a map's version.
func EraOf(version uint64) uint64 { return version >> eraShift }

// WithClockMargin returns how long after a lease was granted it has surely ended, on clocks that differ by up to 4% in rate.
func WithClockMargin(lease time.Duration) time.Duration { return lease + lease/10 }

// PartitionOf returns the number of a key's partition.
func (m *Map) PartitionOf(key string) int {
	number, _ := bits.Mul64(xxh3.HashString(key), uint64(len(m.Partitions)))
	return int(number)
}

// Index returns where a node is in Members, or would be.
func (m *Map) Index(id NodeID) (int, bool) {
	return slices.BinarySearchFunc(m.Members, id, func(member Member, id NodeID) int { return cmp.Compare(member.ID, id) })
}

// Member returns nil for a node that is not one.
func (m *Map) Member(id NodeID) *Member {
	if i, found := m.Index(id); found {
		return &m.Members[i]
	}
	return nil
}

// Voter returns the member that has a name in Raft, or nil. For a while after a restart two
// members have the name of one data folder, and the one that is more alive counts.
func (m *Map) Voter(id NodeID) (found *Member) {
	for i := range m.Members {
		member := &m.Members[i]
		if member.VoterID() == id && (found == nil || found.Down || found.Leaving && !member.Down) {
			found = member
		}
	}
	return found
}

// Up reports whether a node is a member that may hold a lease.
func (m *Map) Up(id NodeID) bool {
	member := m.Member(id)
	return member != nil && !member.Down
}

// Live returns how many of a partition's replicas are up. With none it is lost, unless one returns.
func (m *Map) Live(p *Partition) (live int) {
	for _, id := range p.Replicas {
		if m.Up(id) {
			live++
		}
	}
	return live
}

// FullyReplicated reports whether a partition has all its replicas and all its keys, so that no other copy of it is needed.
func (m *Map) FullyReplicated(p *Partition) bool { return m.Live(p) >= m.Replicas && p.Loss == NoLoss }

// HasPartitionsOn reports whether any partition involves a node.
func (m *Map) HasPartitionsOn(id NodeID) bool {
	return slices.ContainsFunc(m.Partitions, func(p Partition) bool { return p.Involves(id) })
}

// Eligible returns how many members may be given partitions.
func (m *Map) Eligible() (count int) {
	for i := range m.Members {
		if m.Members[i].Eligible() {
			count++
		}
	}
	return count
}

// Staying returns how many members are eligible and have not been told to stop.
func (m *Map) Staying() (count int) {
	for i := range m.Members {
		if m.Members[i].Eligible() && !m.Members[i].Leaving {
			count++
		}
	}
	return count
}
