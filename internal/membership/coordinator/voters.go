package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// This file decides which members vote in Raft. The voters change one at a time, and only if a majority of them stays
// alive. Throughout, a voter is named by its [clustermap.Member.VoterID], which may differ from its member's ID.

// maxVoters is the most members that vote in Raft.
const maxVoters = 5

// MarkVoters copies Raft's list of voters into the map, so that the other nodes know whom to ask for the leader.
func MarkVoters(d *clustermap.Draft, voters []clustermap.NodeID) {
	for _, member := range d.Members {
		// After a restart two members share a voter ID for a while. Only the one that Voter prefers is marked.
		member.Voter = slices.Contains(voters, member.VoterID()) && d.Voter(member.VoterID()).ID == member.ID
		d.SetMember(member)
	}
}

// NextVoters returns the next change to Raft's voters: one to add, or one to remove, or 0 for both.
func (c *Coordinator) NextVoters(m *clustermap.Map, voters []clustermap.NodeID) (add, remove clustermap.NodeID) {
	v := c.voterSet(m, voters)
	return v.next(v.bestCandidate(c.inEra))
}

// RemovedVoter returns a voter that an operator has removed and that the quorum can spare, or 0.
//
// The map shows such a voter as leaving, just like a node that is stopping and may keep its vote. Only the node's own
// report tells the two apart, since a removed node does not report that it is leaving.
func (c *Coordinator) RemovedVoter(m *clustermap.Map, voters []clustermap.NodeID, reports []*peer.Report) clustermap.NodeID {
	v := c.voterSet(m, voters)
	for _, report := range reports {
		member := m.Member(sender(report))
		if member != nil && member.Voter && !report.GetLeaving() && hasLeft(m, member) && v.canSpare(member.VoterID()) {
			return member.VoterID()
		}
	}
	return 0
}

// KeepsVote reports whether a member that is stopping, and has no partitions any more, will not be relieved of its
// vote. The node calls it to learn that it need not wait for that before it exits.
func KeepsVote(m *clustermap.Map, id clustermap.NodeID) bool {
	v := voterSet{m: m, silent: func(clustermap.NodeID) bool { return false }}
	for _, member := range m.Members {
		if member.Voter {
			v.voters = append(v.voters, member.VoterID())
		} else if member.Staying() {
			return false // this member can take over the vote
		}
	}
	member := m.Member(id)
	if member == nil || !member.Voter || !hasLeft(m, member) {
		return false
	}
	_, remove := v.next(0)
	return remove == 0
}

// voterSet is Raft's voters, together with the map that describes them.
type voterSet struct {
	m      *clustermap.Map
	voters []clustermap.NodeID
	// silent reports whether a member has not reported lately, and so may be dead although it is not marked down yet.
	silent func(member clustermap.NodeID) bool
}

// healthy returns the voters that are up, and neither draining nor leaving.
func (v voterSet) healthy() (healthy []*clustermap.Member) {
	for _, id := range v.voters {
		if member := v.m.Voter(id); member != nil && member.Staying() {
			healthy = append(healthy, member)
		}
	}
	return healthy
}

// canSpare reports whether a majority of the other voters is alive, so that the voter spared can be removed.
func (v voterSet) canSpare(spared clustermap.NodeID) bool {
	var alive int
	for _, id := range v.voters {
		member := v.m.Voter(id)
		if id == spared || member == nil || member.Down || v.silent(member.ID) {
			continue
		}
		// A node with a data folder may exit at any moment once it has handed over its partitions.
		if !member.Durable || !hasLeft(v.m, member) {
			alive++
		}
	}
	return alive > (len(v.voters)-1)/2
}

// next is [Coordinator.NextVoters], given the best member to add, or 0 if there is none.
//
// Two voters tolerate no failure. So among three voters, one that is down or draining is kept until it can be replaced,
// or until a voter leaves. A voter with a data folder is kept even then, because any two of the three folders can
// restart the cluster.
func (v voterSet) next(candidate clustermap.NodeID) (add, remove clustermap.NodeID) {
	var down, draining, left clustermap.NodeID
	var anyLeft bool
	for _, id := range v.voters {
		member := v.m.Voter(id)
		anyLeft = anyLeft || member != nil && !member.Down && hasLeft(v.m, member)
		switch {
		case !v.canSpare(id): // the majority needs it
		case member == nil:
			return 0, id
		case member.Durable && len(v.voters) == 3 && candidate == 0: // its data folder keeps the vote
		case member.Down:
			down = id
		case hasLeft(v.m, member):
			left = id
		case !member.Staying():
			draining = id
		}
	}
	healthy := len(v.healthy())
	switch {
	case down != 0 && (candidate != 0 || healthy >= 3 || anyLeft):
		return 0, down
	case draining != 0 && healthy >= 3:
		return 0, draining
	case candidate != 0 && len(v.voters) < maxVoters:
		return candidate, 0
	case left != 0 && healthy > 0:
		return 0, left
	case draining != 0 && candidate != 0:
		return 0, draining
	default:
		return 0, 0
	}
}

// voterSet returns the voters as this leader sees them.
func (c *Coordinator) voterSet(m *clustermap.Map, voters []clustermap.NodeID) voterSet {
	return voterSet{m: m, voters: voters, silent: func(id clustermap.NodeID) bool {
		heardAt, heard := c.heardAt[id]
		return !heard || c.now-heardAt > m.Lease/3
	}}
}

// bestCandidate returns the best member to make a voter, or 0. It prefers a zone with few voters, and then a host with
// few. inEra has the members that run the current era's Raft server.
func (v voterSet) bestCandidate(inEra map[clustermap.NodeID]bool) (best clustermap.NodeID) {
	var addresses []string
	for _, id := range v.voters {
		voter := v.m.Voter(id)
		if voter == nil || voter.Down {
			continue
		}
		// One more voter raises the quorum, which leaves no margin if this voter turns out to be dead.
		if v.silent(voter.ID) {
			return 0
		}
		addresses = append(addresses, voter.Address)
	}
	var least int
	healthy := v.healthy()
	for _, member := range v.m.Members {
		// A new voter that cannot answer may cost the quorum.
		if v.silent(member.ID) || !inEra[member.ID] || !member.Staying() {
			continue
		}
		if slices.Contains(v.voters, member.VoterID()) || slices.Contains(addresses, member.Address) {
			continue
		}
		var shared int
		for _, voter := range healthy {
			if voter.Zone == member.Zone {
				shared += maxVoters + 1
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
