package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// MaxVoters bounds the nodes that run Raft.
const MaxVoters = 5

// MarkVoters makes the map say who votes. Voters are named as by [clustermap.Member.VoterID], here and below.
func MarkVoters(d *clustermap.Draft, voters []clustermap.NodeID) {
	var voting []clustermap.NodeID
	for _, id := range voters {
		if member := d.Voter(id); member != nil {
			voting = append(voting, member.ID)
		}
	}
	for _, member := range d.Members {
		member.Voter = slices.Contains(voting, member.ID)
		d.SetMember(member)
	}
}

// NextVoters returns one voter to add or one to remove, or neither.
func (c *Coordinator) NextVoters(m *clustermap.Map, voters []clustermap.NodeID) (add, remove clustermap.NodeID) {
	e := electorate{m: m, voters: voters, silent: func(id clustermap.NodeID) bool { return c.silent(m, id) }}
	return e.next(c.bestCandidate(m, voters, e.sound()))
}

// RemovedVoter returns a voter that an operator has removed and that can be spared, or 0. The map shows it
// as leaving, like one that stops and may keep its vote. Only its report tells the two apart.
func (c *Coordinator) RemovedVoter(m *clustermap.Map, voters []clustermap.NodeID, reports []*peer.Report) clustermap.NodeID {
	e := electorate{m: m, voters: voters, silent: func(id clustermap.NodeID) bool { return c.silent(m, id) }}
	for _, report := range reports {
		member := m.Member(clustermap.NodeID(report.GetFrom().GetIncarnation()))
		if member != nil && member.Voter && !report.GetLeaving() && e.hasLeft(member) && e.canSpare(member.VoterID()) {
			return member.VoterID()
		}
	}
	return 0
}

// KeepsVote reports whether a member that stops, and holds nothing any more, would wait in vain to lose its vote.
func KeepsVote(m *clustermap.Map, id clustermap.NodeID) bool {
	e := electorate{m: m, silent: func(clustermap.NodeID) bool { return false }}
	for _, member := range m.Members {
		if member.Voter {
			e.voters = append(e.voters, member.VoterID())
		} else if stays(&member) {
			return false // that one can take its place
		}
	}
	member := m.Member(id)
	if member == nil || !member.Voter || !e.hasLeft(member) {
		return false
	}
	_, remove := e.next(0)
	return remove == 0
}

func stays(member *clustermap.Member) bool { return member.Eligible() && !member.Leaving }

// electorate is the voters, as a map describes them.
type electorate struct {
	m      *clustermap.Map
	voters []clustermap.NodeID
	// silent reports whether a member that counts as up may have died.
	silent func(member clustermap.NodeID) bool
}

// sound returns the voters that are up and will stay.
func (e electorate) sound() (sound []*clustermap.Member) {
	for _, id := range e.voters {
		if member := e.m.Voter(id); member != nil && stays(member) {
			sound = append(sound, member)
		}
	}
	return sound
}

func (e electorate) hasLeft(member *clustermap.Member) bool {
	return member.Leaving && !e.m.HasPartitionsOn(member.ID)
}

// canSpare reports whether the voters without one have a majority that is alive.
func (e electorate) canSpare(spared clustermap.NodeID) bool {
	var alive int
	for _, id := range e.voters {
		member := e.m.Voter(id)
		if id == spared || member == nil || member.Down || e.silent(member.ID) {
			continue
		}
		// One with a data folder may exit at any moment after its handover.
		if !member.Durable || !e.hasLeft(member) {
			alive++
		}
	}
	return alive > (len(e.voters)-1)/2
}

// next is [Coordinator.NextVoters], given the best member to add, or 0.
//
// A quorum of two tolerates no failure. So of three voters, one that is down or draining is kept until it can
// be replaced, or must go. One with a data folder never must: any two of the three folders can then restart the cluster.
func (e electorate) next(candidate clustermap.NodeID) (add, remove clustermap.NodeID) {
	var down, draining, left clustermap.NodeID
	var anyLeft bool
	for _, id := range e.voters {
		member := e.m.Voter(id)
		anyLeft = anyLeft || member != nil && !member.Down && e.hasLeft(member)
		switch {
		case !e.canSpare(id):
		case member == nil:
			return 0, id
		case member.Durable && len(e.voters) == 3 && candidate == 0:
		case member.Down:
			down = id
		case e.hasLeft(member):
			left = id
		case !stays(member):
			draining = id
		}
	}
	sound := len(e.sound())
	switch {
	case down != 0 && (candidate != 0 || sound >= 3 || anyLeft):
		return 0, down
	case draining != 0 && sound >= 3:
		return 0, draining
	case candidate != 0 && len(e.voters) < MaxVoters:
		return candidate, 0
	case left != 0 && sound > 0:
		return 0, left
	case draining != 0 && candidate != 0:
		return 0, draining
	default:
		return 0, 0
	}
}

func (c *Coordinator) silent(m *clustermap.Map, id clustermap.NodeID) bool {
	heard, ever := c.heard[id]
	return !ever || c.last-heard > m.Lease/3
}

// bestCandidate prefers a zone, and then a host, that has few voters.
func (c *Coordinator) bestCandidate(m *clustermap.Map, voters []clustermap.NodeID, sound []*clustermap.Member) (best clustermap.NodeID) {
	var addresses []string
	for _, id := range voters {
		voter := m.Voter(id)
		if voter == nil || voter.Down {
			continue
		}
		// One more voter raises the quorum. Beside a dead one that is not yet known to be down, that leaves no margin.
		if c.silent(m, voter.ID) {
			return 0
		}
		addresses = append(addresses, voter.Address)
	}
	var least int
	for _, member := range m.Members {
		// A voter that is added but cannot answer may cost the quorum.
		if c.silent(m, member.ID) || !c.inEra[member.ID] || !stays(&member) {
			continue
		}
		if slices.Contains(voters, member.VoterID()) || slices.Contains(addresses, member.Address) {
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
			best, least = member.VoterID(), shared
		}
	}
	return best
}
