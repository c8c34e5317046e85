package coordinator

import (
	"cmp"
	"slices"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// A node that restarts on a data folder is a new member, and the heir of the one that had the folder. While a
// partition has a live replica, an heir just catches up from that. Once it has none, the heirs' copies are
// compared, and one that proves that it can account for every acknowledged write takes its member's place.

// succession is what the leader knows of restarts.
type succession struct {
	// heirs is by the members that they succeed.
	heirs map[clustermap.NodeID]heir
	// ended has the incarnations whose data folders a later one has, so that their reports are late ones.
	ended map[clustermap.NodeID]bool
	// saved is the least number of changes that each member's data folder has had.
	saved map[clustermap.NodeID]uint64
}

// heir is the node that now has the data folder of a member.
type heir struct {
	id   clustermap.NodeID
	kept peer.PreviousIncarnation_Kept
}

// isTwin reports whether a newcomer has a copy of the data folder of a member that is up. It may be
// a folder that was rolled back, but only that member's silence shows that the two do not both run.
func isTwin(m *clustermap.Map, report *peer.Report) bool {
	folder := report.GetFrom().GetFolder()
	return folder != 0 && m.Member(sender(report)) == nil && slices.ContainsFunc(m.Members, func(other clustermap.Member) bool {
		return other.Folder == folder && !other.Down && runOf(report, other.ID) == nil
	})
}

// runOf returns nil unless a report's data folder remembers an incarnation.
func runOf(report *peer.Report, id clustermap.NodeID) *peer.PreviousIncarnation {
	for _, run := range report.GetPreviousIncarnations() {
		if run.GetIncarnation() == uint64(id) {
			return run
		}
	}
	return nil
}

// notePast finds the members that a report's sender succeeds. If the folder has come back older than one of
// them left it, that one is marked, and so are those before it, whose last writes may be gone too.
func (c *Coordinator) notePast(d *clustermap.Draft, report *peer.Report, newcomer bool) {
	id, folder := sender(report), report.GetFrom().GetFolder()
	var rolledBack bool
	succeed := func(member clustermap.Member, kept peer.PreviousIncarnation_Kept) {
		c.heirs[member.ID], c.ended[member.ID] = heir{id, kept}, true
		member.RolledBack = member.RolledBack || rolledBack
		d.SetMember(member)
	}
	for _, member := range d.Members {
		forgotten := folder != 0 && member.Folder == folder && member.Down && runOf(report, member.ID) == nil
		// A late report of an earlier run does not name the later ones either. But that run is no newcomer.
		if forgotten && (newcomer || member.RolledBack) {
			// One that is marked already says nothing of the runs since then.
			rolledBack = rolledBack || !member.RolledBack
			member.RolledBack = true
			succeed(member, peer.PreviousIncarnation_KEPT_PREFIX)
		}
	}
	for _, run := range slices.Backward(report.GetPreviousIncarnations()) {
		if member := d.Member(clustermap.NodeID(run.GetIncarnation())); member != nil && member.ID != id {
			rolledBack = rolledBack || report.GetResumedChanges() < c.saved[member.ID]
			succeed(*member, run.GetKept())
		}
	}
	if len(c.ended) > 2*clustermap.MaxMembers {
		clear(c.ended)
	}
	for _, run := range report.GetPreviousIncarnations() {
		if old := clustermap.NodeID(run.GetIncarnation()); old != id {
			c.ended[old] = true
		}
	}
}

// heirOf returns none until the member's lease has been waited out, since its clients may still read its memory.
func (c *Coordinator) heirOf(d *clustermap.Draft, id clustermap.NodeID) (heir, bool) {
	h, known := c.heirs[id]
	return h, known && !d.Up(id) && d.Up(h.id) && !c.ended[h.id]
}

// copyOf returns what a member has last reported of a partition as it now is, or nil. A report has its copies in order.
func (c *Coordinator) copyOf(m *clustermap.Map, id clustermap.NodeID, number int) *peer.Copy {
	copies := c.latest[id].GetCopies()
	i, found := slices.BinarySearchFunc(copies, uint32(number), func(c *peer.Copy, number uint32) int { return cmp.Compare(c.GetPartition(), number) })
	if !found || copies[i].GetCreatedVersion() != m.Partitions[number].CreatedVersion {
		return nil
	}
	return copies[i]
}

func comparePositions(a, b *peer.Position) int {
	return cmp.Or(cmp.Compare(a.GetEpoch(), b.GetEpoch()), cmp.Compare(a.GetSequence(), b.GetSequence()))
}

// compareCopies is positive if a is the better: it has been whole, up to a later round, and has lost fewer keys.
func compareCopies(a, b *peer.Copy) int {
	wasWhole := func(c *peer.Copy) int {
		if c.GetCompleteThrough() == nil {
			return 0
		}
		return 1
	}
	return cmp.Or(cmp.Compare(wasWhole(a), wasWhole(b)), comparePositions(a.GetCompleteThrough(), b.GetCompleteThrough()),
		comparePositions(a.GetApplied(), b.GetApplied()), cmp.Compare(b.GetLostKeys(), a.GetLostKeys()))
}

// candidate is the heir of a replica, with its copy.
type candidate struct {
	old, id clustermap.NodeID
	*peer.Copy
	// proven means that the copy has every acknowledged write, or knows the keys of those that it lacks.
	proven bool
}

// candidates returns those of a partition, the best first. It returns none while an heir has yet to describe its copies.
func (c *Coordinator) candidates(d *clustermap.Draft, number int) (all []candidate) {
	for _, old := range d.Partitions[number].Replicas {
		h, ended := c.heirOf(d, old)
		if !ended {
			continue
		}
		if c.latest[h.id].GetVersion() == 0 {
			return nil
		}
		held := c.copyOf(d.Map, h.id, number)
		if held == nil || h.kept == peer.PreviousIncarnation_KEPT_NONE || slices.ContainsFunc(all, func(other candidate) bool { return other.id == h.id }) {
			continue
		}
		complete := held.GetCompleteThrough() != nil && comparePositions(held.GetCompleteThrough(), held.GetApplied()) == 0
		proven := complete && !d.Member(old).RolledBack && (h.kept == peer.PreviousIncarnation_KEPT_ALL || held.GetSynced())
		all = append(all, candidate{old, h.id, held, proven})
	}
	slices.SortStableFunc(all, func(a, b candidate) int { return compareCopies(b.Copy, a.Copy) })
	return all
}

// inherit gives each partition that has no live replica to the best of the heirs whose copies are proven, and to those that equal it.
func (c *Coordinator) inherit(d *clustermap.Draft) {
	for number := 0; number < len(d.Partitions) && len(c.heirs) > 0; number++ {
		if d.Live(&d.Partitions[number]) > 0 {
			continue
		}
		all := c.candidates(d, number)
		first := slices.IndexFunc(all, func(c candidate) bool { return c.proven })
		if first < 0 {
			continue
		}
		best := all[first]
		// A copy that has come further than a complete one has all that that has. Either it has a write
		// that was never acknowledged, or the other was rolled back and nobody has noticed.
		if best.GetLostKeys() == 0 && all[0].GetLostKeys() == 0 && comparePositions(all[0].GetCompleteThrough(), best.GetCompleteThrough()) > 0 {
			best = all[0]
			d.Rewind()
		}
		replicas := slices.Clone(d.Partitions[number].Replicas)
		for _, other := range all {
			equal := other.proven && best.GetLostKeys() == 0 && compareCopies(other.Copy, best.Copy) == 0
			if other.id == best.id || equal {
				d.Replace(number, other.old, other.id)
			}
		}
		for _, old := range replicas {
			d.Drop(number, old)
		}
		if best.GetLostKeys() > 0 {
			// The results of those writes are lost too.
			d.Rewind()
			p := d.Edit(number)
			p.Loss = max(p.Loss, clustermap.LossFound)
		}
	}
}

// bury removes the members that have an heir, and nothing more to leave to it.
func (c *Coordinator) bury(d *clustermap.Draft) {
	for _, member := range slices.Clone(d.Members) {
		if h, ended := c.heirOf(d, member.ID); ended && (h.kept == peer.PreviousIncarnation_KEPT_NONE || !d.HasPartitionsOn(member.ID)) {
			c.remove(d, member.ID)
		}
	}
}

// awaitsInheritance reports whether a member that counts as up is known to have ended. To plan around it would be in vain.
func (c *Coordinator) awaitsInheritance(d *clustermap.Draft) bool {
	return slices.ContainsFunc(d.Members, func(member clustermap.Member) bool { return !member.Down && c.heirs[member.ID].id != 0 })
}

// fallbacks returns, for each partition, the members that have a copy of it that was once whole, the best first.
func (c *Coordinator) fallbacks(m *clustermap.Map) placement.Fallbacks {
	fallbacks := placement.Fallbacks{}
	for _, member := range m.Members {
		if member.Down {
			continue
		}
		for _, held := range c.latest[member.ID].GetCopies() {
			number := int(held.GetPartition())
			if number < len(m.Partitions) && held.GetCompleteThrough() != nil && c.copyOf(m, member.ID, number) != nil && !m.Partitions[number].Has(member.ID) {
				fallbacks[number] = append(fallbacks[number], member.ID)
			}
		}
	}
	for number, ids := range fallbacks {
		slices.SortStableFunc(ids, func(a, b clustermap.NodeID) int { return compareCopies(c.copyOf(m, b, number), c.copyOf(m, a, number)) })
	}
	return fallbacks
}

// refill starts the lost partitions of a cluster that is only a cache afresh, unless a data folder may yet bring them back.
func (c *Coordinator) refill(d *clustermap.Draft) {
	if !d.Policies.OnlyCache() || d.Eligible() == 0 {
		return
	}
	mayServe := func(id clustermap.NodeID) bool {
		h, back := c.heirOf(d, id)
		return d.Up(id) || d.Member(id).Durable && (!back || c.latest[h.id].GetVersion() == 0)
	}
	var lost []int
	for number := range d.Partitions {
		if !slices.ContainsFunc(d.Partitions[number].Replicas, mayServe) {
			lost = append(lost, number)
		}
	}
	if len(lost) > 0 {
		placement.Bear(d, lost)
	}
}

// Restore is [Refound] by a restarted node, which becomes the only voter.
func Restore(newest *clustermap.Map, founder *peer.Identity) *clustermap.Map {
	member := Described(clustermap.Member{}, founder)
	// No other node has the place of its folder's earlier run, so no other can start the same era from this map.
	d := newEra(newest, cmp.Or(newest.Voter(member.VoterID()), &member).ID)
	d.SetMember(member)
	MarkVoters(d, []clustermap.NodeID{member.VoterID()})
	return d.Map
}
