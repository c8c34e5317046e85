package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/partition"
)

// MaxVoters bounds the nodes that run Raft.
const MaxVoters = 5

// MarkVoters makes the map say who votes.
func MarkVoters(d *partition.Draft, voters []partition.NodeID) {
	for _, member := range d.Members {
		member.Voter = slices.Contains(voters, member.ID)
		d.SetMember(member)
	}
}

// NextVoters returns one voter to add or one to remove, or neither.
func (c *Coordinator) NextVoters(m *partition.Map, voters []partition.NodeID) (add, remove partition.NodeID) {
	var sound []*partition.Member
	var down, draining, leaving partition.NodeID
	for _, id := range voters {
		switch member := m.Member(id); {
		case member == nil:
			return 0, id
		case member.Down:
			down = id
		case member.Leaving && !m.Holds(id):
			leaving = id
		case member.Draining:
			draining = id
		default:
			sound = append(sound, member)
		}
	}
	// A quorum of two tolerates no failure. So of three voters, one that is down or
	// draining is kept until it can be replaced, or must go.
	switch candidate := c.bestCandidate(m, voters, sound); {
	case down != 0 && (candidate != 0 || len(sound) >= 3 || leaving != 0):
		return 0, down
	case draining != 0 && len(sound) >= 3:
		return 0, draining
	case candidate != 0 && len(voters) < MaxVoters:
		return candidate, 0
	case leaving != 0 && len(sound) > 0:
		return 0, leaving
	case draining != 0 && candidate != 0:
		return 0, draining
	default:
		return 0, 0
	}
}

// bestCandidate prefers a zone, and then a host, that has few voters.
func (c *Coordinator) bestCandidate(m *partition.Map, voters []partition.NodeID, sound []*partition.Member) (best partition.NodeID) {
	silent := func(id partition.NodeID) bool {
		heard, ever := c.heard[id]
		return !ever || c.last-heard > m.Lease/3
	}
	// One more voter raises the quorum. Beside a dead one that is not yet known to be down, that leaves no margin.
	if slices.ContainsFunc(voters, func(id partition.NodeID) bool { return m.Up(id) && silent(id) }) {
		return 0
	}
	var least int
	for _, member := range m.Members {
		// A voter that is added but cannot answer may cost the quorum.
		if silent(member.ID) || !c.inEra[member.ID] || !member.Eligible() || slices.ContainsFunc(voters, func(id partition.NodeID) bool {
			return m.Member(id).Address == member.Address
		}) {
			continue
		}
		var shared int
		for _, voter := range sound {
			if voter.Zone == member.Zone {
				shared += MaxVoters + 1
			}
			if voter.Host == member.Host {
				shared++
			}
		}
		if best == 0 || shared < least {
			best, least = member.ID, shared
		}
	}
	return best
}
