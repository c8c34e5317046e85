// Package clustermap defines the cluster map, which says which nodes store which keys, and under which policies.
//
// Keys hash to a fixed number of partitions, and the map lists each partition's replicas. The Raft leader makes each
// version of the map. Nodes get it with their leases, and clients get it from any node.
//
// # Invariants
//
//   - A [Map] never changes once it is shared, so it is read without locks. A [Draft] makes
//     the next version.
//   - Every counter in a map, such as a partition's epoch, is the version of the map in which something happened. So
//     counters only rise, and any two can be compared.
//   - Every node that a partition names is a member.
package clustermap

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"sort"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/protocol/compat"
)

// Limits of a map.
const (
	MaxPartitions = 1 << 16
	MaxMembers    = 1 << 12
	MaxReplicas   = 8
	// maxRemoved is how many removed nodes a map remembers, to keep them from joining again.
	maxRemoved = 1 << 10
)

// hashName is in every encoded map, so that a reader with another hash refuses it.
const hashName = "xxh3-64"

// NodeID identifies one incarnation of a node: one process, from its start to its end. It is random, and 0 means no
// node. A restarted node has a new ID, though it may take over the copies in its data folder.
type NodeID uint64

func (id NodeID) String() string { return fmt.Sprintf("%016x", uint64(id)) }

// Member is a node of the cluster.
type Member struct {
	ID NodeID
	// Address is where other nodes and clients reach it. Replicas are spread over zones, and then over hosts.
	Address, Zone, Host string
	// Capacity is its size in bytes. Placement gives it replicas in proportion to that.
	Capacity uint64
	// Down means that the leader has not heard from it for so long that its lease has surely ended.
	Down bool
	// Draining means that its partitions are being moved away. Leaving means that it is stopping or was removed by an
	// operator, and is to go from the map once it has been drained.
	Draining, Leaving bool
	// Voter means that it votes in Raft.
	Voter bool
	// Excluded means that it is not made a learner for a while, because a backfill to it has stalled or its disk hangs.
	Excluded bool
	// Durable means that it has a data folder, which may outlive it.
	Durable bool
	// Folder identifies that data folder across restarts. It is 0 without a folder, and in a map of stored format 1.
	Folder uint64
	// RolledBack means that its data folder has come back in an older state than this incarnation left it in.
	RolledBack bool
	// DrainBlocked means that it is leaving, but the other nodes have no room for its keys.
	DrainBlocked bool
	// Protocols is the versions of the protocol that it speaks. It is zero in a map of format 4 or earlier.
	Protocols compat.Range
}

// VoterID returns the member's server ID in Raft. A Raft server must remember its votes, so the ID belongs to the place
// that remembers them: the data folder if there is one, and otherwise the process.
func (m *Member) VoterID() NodeID { return cmp.Or(NodeID(m.Folder), m.ID) }

// Eligible reports whether the member may be given partitions.
func (m *Member) Eligible() bool { return !m.Down && !m.Draining }

// Staying reports whether the member is eligible and is not leaving, so that the cluster can count on it.
func (m *Member) Staying() bool { return m.Eligible() && !m.Leaving }

// Loss says whether a partition that is being served has single keys whose latest values are lost.
type Loss uint8

// The values of Loss. Their numbers are stored in data folders, so they must not change.
const (
	NoLoss Loss = iota
	// LossFound makes the nodes keep every older copy of the partition, since one of them may have the lost values.
	LossFound
	// LossAccepted tells the primary to give the lost values up, as an operator has asked.
	LossAccepted
)

// Partition says which nodes store the keys that hash to one partition. Package placement describes how Learner,
// Outgoing and Successor carry a move from step to step.
type Partition struct {
	// These three are versions of the map. Epoch is the last in which the primary may have changed; backups refuse
	// writes from other epochs. CreatedVersion is the last in which the partition started empty, which voids all older
	// copies. ChangedVersion is the last in which any field changed.
	Epoch, CreatedVersion, ChangedVersion uint64
	// Replicas all have every acknowledged write. The first is the primary, and the others are its backups.
	Replicas []NodeID
	// Learner is a node that is being backfilled and is not a replica yet, or 0. LearnerSince is the version that named
	// it, which tells two attempts with the same node apart.
	Learner      NodeID
	LearnerSince uint64
	// Outgoing is a replica to drop once there is no learner and it is not the primary, or 0.
	Outgoing NodeID
	// Successor is the replica that the primary is asked to hand over to, or 0.
	Successor NodeID
	Loss      Loss
}

// Primary returns the partition's primary, or 0 if it has no replica.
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

// Moving reports whether a change of the partition's replicas or primary is under way.
func (p *Partition) Moving() bool { return p.Learner != 0 || p.Outgoing != 0 || p.Successor != 0 }

// Map is one version of a cluster's agreed state.
type Map struct {
	Name string
	// Cluster identifies the cluster, and tells apart clusters with the same name.
	Cluster uint64
	// Version rises with each change. Its high bits are the era; see [Map.Era].
	Version uint64
	// Replicas is how many replicas each partition should have. AutoReplicas means that the operator has not chosen the
	// number, so it follows the size of the cluster.
	Replicas     int
	AutoReplicas bool
	// Protocol is the active version of the protocol: no node uses a later one, and only a node that speaks it may join.
	// FixedProtocol means that an operator has chosen it, so it does not rise when the nodes are upgraded. Protocol is zero in a
	// map of format 4 or earlier, until a leader has changed that map.
	Protocol      compat.Version
	FixedProtocol bool
	// Lease is the length of a node's lease.
	Lease time.Duration
	// Members is sorted by ID.
	Members []Member
	// Removed has the latest nodes that were taken out, oldest first. They may not join again.
	Removed []NodeID
	// MembersVersion is the latest version in which Members or Removed may have changed.
	MembersVersion uint64
	Partitions     []Partition
	Policies       Policies
	// LastLossVersion is the latest version in which a partition may have lost acknowledged writes.
	LastLossVersion uint64
	// Leaders has the latest leaders that have changed the map, oldest first. See history.go.
	Leaders []LeaderRecord
}

// eraShift is the number of low bits of a version that count changes. The bits above them are the era.
const eraShift = 40

// Era identifies the Raft group that made the map. It rises when a lost quorum is replaced by force, and a later era
// fences all earlier ones.
func (m *Map) Era() uint64 { return EraOf(m.Version) }

// EraOf returns the era of a map's version.
func EraOf(version uint64) uint64 { return version >> eraShift }

// WithClockMargin returns how long to wait until a lease of the given length has surely ended on another node's clock.
// The margin covers two clocks that are each off by up to 4% in rate.
func WithClockMargin(lease time.Duration) time.Duration { return lease + lease/10 }

// PartitionOf returns the number of a key's partition.
func (m *Map) PartitionOf(key string) int {
	number, _ := bits.Mul64(xxh3.HashString(key), uint64(len(m.Partitions)))
	return int(number)
}

// PartitionOfBytes is [Map.PartitionOf] for a key that is not a string.
func (m *Map) PartitionOfBytes(key []byte) int {
	number, _ := bits.Mul64(xxh3.Hash(key), uint64(len(m.Partitions)))
	return int(number)
}

// Index returns where a node is in Members, or where it would be inserted, and whether it is there.
func (m *Map) Index(id NodeID) (int, bool) {
	// slices.BinarySearchFunc would copy each member that it looks at.
	i := sort.Search(len(m.Members), func(i int) bool { return m.Members[i].ID >= id })
	return i, i < len(m.Members) && m.Members[i].ID == id
}

// Member returns the member with an ID, or nil. The caller must not change it.
func (m *Map) Member(id NodeID) *Member {
	if i, found := m.Index(id); found {
		return &m.Members[i]
	}
	return nil
}

// Voter returns the member whose [Member.VoterID] is id, whether or not it votes, or nil. For a while after a restart
// two members share one data folder, and so one voter ID. A member that is up is then preferred, and next one that is
// not leaving.
func (m *Map) Voter(id NodeID) (found *Member) {
	for i := range m.Members {
		member := &m.Members[i]
		if member.VoterID() == id && (found == nil || found.Down || found.Leaving && !member.Down) {
			found = member
		}
	}
	return found
}

// Up reports whether a node is a member that is not marked down, and so may have a lease.
func (m *Map) Up(id NodeID) bool {
	member := m.Member(id)
	return member != nil && !member.Down
}

// Live returns how many of a partition's replicas are up. With none, it cannot be served until one returns.
func (m *Map) Live(p *Partition) (live int) {
	for _, id := range p.Replicas {
		if m.Up(id) {
			live++
		}
	}
	return live
}

// FullyReplicated reports whether a partition has all its replicas up and no lost keys, so that no other copy is
// needed.
func (m *Map) FullyReplicated(p *Partition) bool { return m.Live(p) >= m.Replicas && p.Loss == NoLoss }

// HasPartitionsOn reports whether a node is a replica or the learner of any partition.
func (m *Map) HasPartitionsOn(id NodeID) bool {
	return slices.ContainsFunc(m.Partitions, func(p Partition) bool { return p.Involves(id) })
}

// MembersWhere returns copies of the members for which test is true, in the order of their IDs. A nil map has none.
func (m *Map) MembersWhere(test func(*Member) bool) (members []Member) {
	if m == nil {
		return nil
	}
	for i := range m.Members {
		if test(&m.Members[i]) {
			members = append(members, m.Members[i])
		}
	}
	return members
}

// UpMembers returns copies of the members that are not marked down.
func (m *Map) UpMembers() []Member { return m.MembersWhere(func(m *Member) bool { return !m.Down }) }

// Eligible returns how many members may be given partitions.
func (m *Map) Eligible() int { return len(m.MembersWhere((*Member).Eligible)) }
