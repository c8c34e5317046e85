package clustermap

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/compat"
)

// Draft is the next version of a map, while it is being made. It is for one goroutine.
//
// The embedded Map is for reading, and all changes must go through the draft's methods. It starts out as the shared
// base map. The first change replaces it by a copy with the next Version, so a pointer to a member or a partition that
// was taken earlier still shows the base. A draft that is never changed costs no copy, and needs no commit.
type Draft struct {
	*Map
	base *Map
}

// Draft starts the next version of m.
func (m *Map) Draft() *Draft { return &Draft{m, m} }

// NewEra starts a draft in a later era, whose version is above any that the lost quorum can have committed. The era
// depends on the bootstrapper's index among the members. So if two members force a quorum from the same map, their eras
// differ, and the later one fences the other.
func (m *Map) NewEra(bootstrapper NodeID) *Draft {
	index, _ := m.Index(bootstrapper)
	d := m.Draft()
	d.copyOnWrite()
	d.Version = (m.Era() + 1 + uint64(index)) << eraShift
	d.MembersVersion = d.Version // A receiver may have later members of the old era.
	return d
}

// Changed reports whether the draft has become a new version, which needs to be committed.
func (d *Draft) Changed() bool { return d.Map != d.base }

// copyOnWrite gives the draft its own map, unless it has one. Each partition's Replicas stay shared until Edit, and
// Policies and [Map.Leaders] are only ever replaced whole.
func (d *Draft) copyOnWrite() {
	if !d.Changed() {
		next := *d.base
		next.Version++
		next.Members, next.Removed, next.Partitions = slices.Clone(next.Members), slices.Clone(next.Removed), slices.Clone(next.Partitions)
		d.Map = &next
	}
}

// Edit returns a partition for the caller to change, and marks it as changed in this version.
func (d *Draft) Edit(number int) *Partition {
	d.copyOnWrite()
	p := &d.Partitions[number]
	if p.ChangedVersion != d.Version {
		p.ChangedVersion, p.Replicas = d.Version, slices.Clone(p.Replicas)
	}
	return p
}

// SetMember adds a member, or replaces the one with the same ID. If nothing differs, the draft stays unchanged.
func (d *Draft) SetMember(member Member) {
	i, found := d.Index(member.ID)
	if found && d.Members[i] == member {
		return
	}
	d.copyOnWrite()
	d.MembersVersion = d.Version
	if found {
		d.Members[i] = member
	} else {
		d.Members = slices.Insert(d.Members, i, member)
	}
}

// RemoveMember drops a node from all partitions and takes it out of the cluster for good. If it is the primary of any
// partition, it must be down.
func (d *Draft) RemoveMember(id NodeID) {
	for number := range d.Partitions {
		d.Drop(number, id)
	}
	d.copyOnWrite()
	d.MembersVersion = d.Version
	d.Members = slices.DeleteFunc(d.Members, func(m Member) bool { return m.ID == id })
	d.Removed = append(d.Removed[max(0, len(d.Removed)+1-maxRemoved):], id)
}

// Drop takes a replica or the learner out of a partition, and does nothing for any other node. id must not be 0. If the
// node is the primary it must be down, and the next replica becomes the primary in a new epoch.
func (d *Draft) Drop(number int, id NodeID) {
	if !d.Partitions[number].Involves(id) {
		return
	}
	p := d.Edit(number)
	if p.Primary() == id {
		p.Epoch, p.Successor = d.Version, 0
	}
	p.Replicas = slices.DeleteFunc(p.Replicas, func(other NodeID) bool { return other == id })
	// With one copy fewer, the outgoing replica may be needed after all.
	p.Outgoing = 0
	if p.Learner == id || len(p.Replicas) == 0 {
		p.Learner, p.LearnerSince = 0, 0
	}
	if p.Successor == id {
		p.Successor = 0
	}
}

// Promote starts a new epoch with the replica id as the primary. The previous primary must be down, or have released
// the partition.
func (d *Draft) Promote(number int, id NodeID) {
	p := d.Edit(number)
	i := slices.Index(p.Replicas, id)
	p.Replicas[0], p.Replicas[i] = id, p.Replicas[0]
	p.Epoch, p.Successor = d.Version, 0
}

// SetPolicies replaces all the policies. The caller must not change the slice afterwards.
func (d *Draft) SetPolicies(policies Policies) {
	if !slices.Equal(d.Policies, policies) {
		d.copyOnWrite()
		d.Policies = policies
	}
}

// SetReplicas sets [Map.Replicas] and [Map.AutoReplicas].
func (d *Draft) SetReplicas(count int, auto bool) {
	if d.Replicas != count || d.AutoReplicas != auto {
		d.copyOnWrite()
		d.Replicas, d.AutoReplicas = count, auto
	}
}

// SetProtocol sets [Map.Protocol] and [Map.FixedProtocol].
func (d *Draft) SetProtocol(v compat.Version, fixed bool) {
	if d.Protocol != v || d.FixedProtocol != fixed {
		d.copyOnWrite()
		d.Protocol, d.FixedProtocol = v, fixed
	}
}

// RecordLoss records that this version may have lost acknowledged writes, by setting [Map.LastLossVersion].
func (d *Draft) RecordLoss() {
	d.copyOnWrite()
	d.LastLossVersion = d.Version
}

// Replace puts the node id, which has the partition's keys, in the place of the replica old, which must be down. It
// cancels any learner and outgoing replica, and starts a new epoch if old was the primary.
func (d *Draft) Replace(number int, old, id NodeID) {
	p := d.Edit(number)
	i := slices.Index(p.Replicas, old)
	p.Replicas[i] = id
	p.Learner, p.LearnerSince, p.Outgoing = 0, 0, 0
	if i == 0 {
		p.Epoch = d.Version
	}
	if i == 0 || p.Successor == old {
		p.Successor = 0
	}
}
