package coordinator

import (
	"slices"

	"github.com/remotedram/remotedram/internal/cluster/placement"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/proto/peer"
)

// heir is the node that now has the data folder of a member.
type heir struct {
	id   partition.NodeID
	kept peer.Run_Kept
}

func (c *Coordinator) notePast(d *partition.Draft, id partition.NodeID, past []*peer.Run) {
	if _, succeeded := c.heirs[id]; succeeded {
		return // the report is late
	}
	for _, run := range past {
		if old := partition.NodeID(run.GetIncarnation()); old != id && d.Member(old) != nil {
			c.heirs[old] = heir{id, run.GetKept()}
		}
	}
}

// heirOf returns none until the member's lease has been waited out, since its clients may still read its memory.
func (c *Coordinator) heirOf(d *partition.Draft, id partition.NodeID) (heir, bool) {
	h, known := c.heirs[id]
	return h, known && !d.Up(id) && d.Up(h.id)
}

// inherit puts heirs in the places of the members that they succeed. One that may lack acknowledged writes gets a
// place only if no replica that could have them is left; or, with impatient, if none is up.
func (c *Coordinator) inherit(d *partition.Draft, impatient bool) {
	for number := 0; number < len(d.Partitions) && len(c.heirs) > 0; number++ {
		var partial partition.NodeID
		replicas, allEnded := slices.Clone(d.Partitions[number].Replicas), true
		for _, id := range replicas {
			switch h, ended := c.heirOf(d, id); {
			case !ended:
				allEnded = false
			case slices.Contains(d.Partitions[number].Replicas, h.id):
			case h.kept == peer.Run_KEPT_ALL:
				d.Replace(number, id, h.id)
			case h.kept == peer.Run_KEPT_PREFIX && partial == 0:
				partial = id
			}
		}
		if partial != 0 && (allEnded || impatient) && d.Live(&d.Partitions[number]) == 0 {
			d.Replace(number, partial, c.heirs[partial].id)
			d.Rewound = d.Version
			for _, id := range replicas {
				d.Drop(number, id)
			}
		}
	}
}

// bury removes the members that have an heir, and nothing more to leave to it.
func (c *Coordinator) bury(d *partition.Draft) {
	for _, member := range slices.Clone(d.Members) {
		h, ended := c.heirOf(d, member.ID)
		if !ended || h.kept != peer.Run_KEPT_NONE && d.Holds(member.ID) {
			continue
		}
		var sole []int
		for number := range d.Partitions {
			if slices.Equal(d.Partitions[number].Replicas, []partition.NodeID{member.ID}) {
				sole = append(sole, number)
			}
		}
		single := !slices.ContainsFunc(d.Members, func(other partition.Member) bool { return other.ID != h.id && c.heirs[other.ID].id != h.id })
		// A single node that has kept nothing is expected to be empty.
		if c.remove(d, member.ID); single && d.Eligible() > 0 {
			placement.Bear(d, sole)
		}
	}
}

// awaitsInheritance reports whether a member that counts as up is known to have ended. To plan around it would be in vain.
func (c *Coordinator) awaitsInheritance(d *partition.Draft) bool {
	return slices.ContainsFunc(d.Members, func(member partition.Member) bool { return !member.Down && c.heirs[member.ID].id != 0 })
}

// refill starts the lost partitions of a cluster that is only a cache afresh, unless a data folder may yet bring them back.
func refill(d *partition.Draft) {
	if !d.Policies.OnlyCache() || d.Eligible() == 0 {
		return
	}
	var lost []int
	for number := range d.Partitions {
		if !slices.ContainsFunc(d.Partitions[number].Replicas, func(id partition.NodeID) bool { return d.Up(id) || d.Member(id).Durable }) {
			lost = append(lost, number)
		}
	}
	if len(lost) > 0 {
		placement.Bear(d, lost)
	}
}

// Restore is [Refound] by a restarted node, which becomes the only voter.
func Restore(newest *partition.Map, founder *peer.Identity) *partition.Map {
	d := newEra(newest, partition.NodeID(founder.GetIncarnation()))
	member := Described(partition.Member{}, founder)
	d.SetMember(member)
	MarkVoters(d, []partition.NodeID{member.VoterID()})
	return d.Map
}
