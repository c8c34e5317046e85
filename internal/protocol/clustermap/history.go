package clustermap

import "slices"

// Raft keeps one history of the map only while its voters keep their logs. If data folders are rolled back, a majority
// can lack versions that were agreed, and give their numbers to other changes. So the map says who made its
// versions, and a node that has a map from the lost history can be told from one that is only behind.

// Author is the leader that made the versions from Since on, up to those of the next author.
type Author struct {
	ID    NodeID
	Since uint64
}

// maxAuthors is how many of the latest a map remembers.
const maxAuthors = 32

// Sign names the leader that makes this version. The draft must have changed.
func (d *Draft) Sign(leader NodeID) {
	if d.Author() == leader {
		return
	}
	kept := d.Authors[max(len(d.Authors)+1-maxAuthors, 0):]
	d.Authors = append(slices.Clone(kept), Author{ID: leader, Since: d.Version})
}

// Author returns the leader that last signed the map, or 0 if none has.
func (m *Map) Author() NodeID {
	if len(m.Authors) == 0 {
		return 0
	}
	return m.Authors[len(m.Authors)-1].ID
}

// Lacks reports whether a map of that version and author is certainly neither m nor one that m was made from.
// Maps of earlier eras do not count, since a forced quorum gives their history up on purpose.
func (m *Map) Lacks(version uint64, author NodeID) bool {
	if version > m.Version {
		return true
	}
	if version == 0 || EraOf(version) < m.Era() {
		return false
	}
	for _, a := range slices.Backward(m.Authors) {
		if a.Since <= version {
			return a.ID != author
		}
	}
	// A full list may have forgotten the author.
	return author != 0 && len(m.Authors) < maxAuthors
}
