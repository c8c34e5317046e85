package clustermap

import "slices"

// Raft guarantees a single history of the map only while the voters keep their logs. If data folders are rolled back,
// a majority can forget versions that were committed, and then reuse their numbers for other changes. A version number
// alone therefore does not identify a map. So each map also records which leader made which versions. That tells a
// node whose map is from the forgotten history apart from a node that is merely behind.

// LeaderRecord records that the leader ID made the versions from Since on, up to where the next record begins.
type LeaderRecord struct {
	ID    NodeID
	Since uint64
}

// maxLeaders is how many of the latest leaders a map remembers.
const maxLeaders = 32

// RecordLeader records which leader makes this version. The draft must have changed already.
func (d *Draft) RecordLeader(leader NodeID) {
	if d.Leader() == leader {
		return
	}
	kept := d.Leaders[max(len(d.Leaders)+1-maxLeaders, 0):]
	d.Leaders = append(slices.Clone(kept), LeaderRecord{ID: leader, Since: d.Version})
}

// Leader returns the leader that made this version, or 0 if the map records no leader.
func (m *Map) Leader() NodeID {
	if len(m.Leaders) == 0 {
		return 0
	}
	return m.Leaders[len(m.Leaders)-1].ID
}

// DivergesFrom reports whether the map with the given version, made by the given leader, is certainly neither m nor an
// ancestor of m. It is false for a map of an earlier era, since a forced quorum gives up that history on purpose.
func (m *Map) DivergesFrom(version uint64, leader NodeID) bool {
	if version > m.Version {
		return true
	}
	if version == 0 || EraOf(version) < m.Era() {
		return false
	}
	for _, record := range slices.Backward(m.Leaders) {
		if record.Since <= version {
			return record.ID != leader
		}
	}
	// The version is older than every record. If the list is full, its record may just have been dropped.
	return leader != 0 && len(m.Leaders) < maxLeaders
}
