package clustermap

import "slices"

// Draft is the next version of a map, in the making. It copies the map at its first change.
type Draft struct {
	*Map
	base *Map
}

// Draft starts the next version.
func (m *Map) Draft() *Draft { return &Draft{m, m} }

// NewEra starts a version that is later than any that a lost quorum can have agreed on. The founder's
// place among the members is part of the era, so that of two that are forced from one map, one is later.
func (m *Map) NewEra(founder NodeID) *Draft {
	place, _ := m.Index(founder)
	d := m.Draft()
	d.own()
	d.Version = (m.Era() + 1 + uint64(place)) << eraShift
	return d
}

// Changed reports whether the draft is a new version.
func (d *Draft) Changed() bool { return d.Map != d.base }

func (d *Draft) own() {
	if !d.Changed() {
		next := *d.base
		next.Version++
		next.Members, next.Removed, next.Partitions = slices.Clone(next.Members), slices.Clone(next.Removed), slices.Clone(next.Partitions)
		d.Map = &next
	}
}

// Edit returns a partition to change.
func (d *Draft) Edit(number int) *Partition {
	d.own()
	p := &d.Partitions[number]
	if p.ChangedVersion != d.Version {
		p.ChangedVersion, p.Replicas = d.Version, slices.Clone(p.Replicas)
	}
	return p
}

// SetMember adds a member, or replaces the one of its ID.
func (d *Draft) SetMember(member Member) {
	i, found := d.Index(member.ID)
	if found && d.Members[i] == member {
		return
	}
	if d.own(); found {
		d.Members[i] = member
	} else {
		d.Members = slices.Insert(d.Members, i, member)
	}
}

// RemoveMember takes a node out for good. If it is a primary, it must be down.
func (d *Draft) RemoveMember(id NodeID) {
	for number := range d.Partitions {
		d.Drop(number, id)
	}
	d.own()
	d.Members = slices.DeleteFunc(d.Members, func(m Member) bool { return m.ID == id })
	d.Removed = append(d.Removed[max(0, len(d.Removed)+1-maxRemoved):], id)
}

// Drop takes a node out of a partition. If it is the primary, it must be down.
func (d *Draft) Drop(number int, id NodeID) {
	if !d.Partitions[number].Involves(id) {
		return
	}
	p := d.Edit(number)
	if p.Primary() == id {
		p.Epoch, p.Successor = d.Version, 0
	}
	p.Replicas = slices.DeleteFunc(p.Replicas, func(other NodeID) bool { return other == id })
	// With a copy fewer, the leaver may be needed after all.
	p.Outgoing = 0
	if p.Learner == id || len(p.Replicas) == 0 {
		p.Learner, p.LearnerSince = 0, 0
	}
	if p.Successor == id {
		p.Successor = 0
	}
}

// Promote starts an epoch with a replica as primary. The last one must be down, or have let go.
func (d *Draft) Promote(number int, id NodeID) {
	p := d.Edit(number)
	i := slices.Index(p.Replicas, id)
	p.Replicas[0], p.Replicas[i] = id, p.Replicas[0]
	p.Epoch, p.Successor = d.Version, 0
}

// SetPolicies replaces all of them.
func (d *Draft) SetPolicies(policies Policies) {
	if !slices.Equal(d.Policies, policies) {
		d.own()
		d.Policies = policies
	}
}

// SetReplicas changes how many each partition should have.
func (d *Draft) SetReplicas(count int, auto bool) {
	if d.Replicas != count || d.AutoReplicas != auto {
		d.own()
		d.Replicas, d.AutoReplicas = count, auto
	}
}

// Rewind notes that this version may have lost acknowledged writes.
func (d *Draft) Rewind() {
	d.own()
	d.LastLossVersion = d.Version
}

// Replace gives the place of a replica, which must be down, to a node that has its keys. Any move starts over.
func (d *Draft) Replace(number int, old, id NodeID) {
	p := d.Edit(number)
	i := slices.Index(p.Replicas, old)
	if p.Replicas[i], p.Learner, p.LearnerSince, p.Outgoing = id, 0, 0, 0; i == 0 {
		p.Epoch = d.Version
	}
	if i == 0 || p.Successor == old {
		p.Successor = 0
	}
}
