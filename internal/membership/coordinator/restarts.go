package coordinator

import (
	"cmp"
	"slices"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// A member is one incarnation of a node, so a node that restarts on its data folder joins as a new member. This file
// decides when the copies in that folder may serve again.
//
//  1. The restarted node's reports list the folder's previous incarnations. The folder's lock proves that those have
//     ended. recordRestart links each of them to the new member, and checks whether the folder was rolled back.
//  2. The leader waits until the old member's lease has run out, since its clients may still be reading its memory.
//  3. If a partition still has a live replica, the old member is dropped from it as after any failure. The restarted
//     node is then only a good choice of learner, because it has most of the keys already (see fallbacks).
//  4. If a partition has no live replica, recoverPartitions compares the copies of its restarted replicas. A copy
//     is proven if it has every acknowledged write, or knows the keys of the writes that it lacks. The best proven
//     copy takes its old member's place. If none is proven, the partition waits for another replica to return, or
//     for the operator to call AcceptLoss.
//  5. removeRestarted removes the old member once no partition waits for it.

// restarts is what the leader knows about the nodes that have restarted.
type restarts struct {
	// restartedAs maps an old member to the incarnation that has its data folder now.
	restartedAs map[clustermap.NodeID]restart
	// ended has the incarnations whose data folder a later one has taken over. Any report from them is a late one.
	ended map[clustermap.NodeID]bool
	// saved is the highest count of changes that each member has reported for its data folder. A folder that comes
	// back with a lower count has been rolled back.
	saved map[clustermap.NodeID]uint64
}

// restart is the incarnation that has taken over an old member's data folder.
type restart struct {
	id clustermap.NodeID
	// kept says which of the old member's acknowledged writes the folder can account for.
	kept peer.PreviousIncarnation_Kept
}

// duplicatesLiveFolder reports whether a node that wants to join has the same folder identity as a member that is up,
// without listing that member as a previous incarnation. The folder was either copied or rolled back. Only that
// member's silence can show that the two are not both running, so the new node must wait until the member is down.
func duplicatesLiveFolder(m *clustermap.Map, report *peer.Report) bool {
	folder := report.GetFrom().GetFolder()
	return folder != 0 && m.Member(sender(report)) == nil && slices.ContainsFunc(m.Members, func(other clustermap.Member) bool {
		return other.Folder == folder && !other.Down && !remembers(report, other.ID)
	})
}

// remembers reports whether a report lists id among the previous incarnations of its sender's data folder.
func remembers(report *peer.Report, id clustermap.NodeID) bool {
	return slices.ContainsFunc(report.GetPreviousIncarnations(), func(previous *peer.PreviousIncarnation) bool {
		return previous.GetIncarnation() == uint64(id)
	})
}

// recordRestart finds the members that are previous incarnations of a report's sender. It runs for each node's first
// report in a term. isNew says that the sender was not a member before this report.
//
// It also detects a folder that was rolled back. Such a folder either does not remember a member that used it, or has
// fewer changes than a member reported. That member is marked RolledBack, and so are the incarnations before it, whose
// last writes may be gone too.
func (r *restarts) recordRestart(d *clustermap.Draft, report *peer.Report, isNew bool) {
	id, folder := sender(report), report.GetFrom().GetFolder()
	var rolledBack bool
	link := func(old clustermap.Member, kept peer.PreviousIncarnation_Kept) {
		r.restartedAs[old.ID] = restart{id, kept}
		r.ended[old.ID] = true
		old.RolledBack = old.RolledBack || rolledBack
		d.SetMember(old)
	}
	for _, member := range d.Members {
		forgotten := folder != 0 && member.Folder == folder && member.Down && !remembers(report, member.ID)
		// A late report from an earlier incarnation does not list the later ones either, but its sender is not new.
		if forgotten && (isNew || member.RolledBack) {
			// A member that is marked already shows an older rollback, which casts no doubt on the incarnations since.
			rolledBack = rolledBack || !member.RolledBack
			member.RolledBack = true
			link(member, peer.PreviousIncarnation_KEPT_PREFIX)
		}
	}
	// The newest comes first, so that a rollback also marks all that are older.
	for _, previous := range slices.Backward(report.GetPreviousIncarnations()) {
		if member := d.Member(clustermap.NodeID(previous.GetIncarnation())); member != nil && member.ID != id {
			rolledBack = rolledBack || report.GetResumedChanges() < r.saved[member.ID]
			link(*member, previous.GetKept())
		}
	}
	// Nothing else removes entries, so this bounds the table.
	if len(r.ended) > 2*clustermap.MaxMembers {
		clear(r.ended)
	}
	for _, previous := range report.GetPreviousIncarnations() {
		if old := clustermap.NodeID(previous.GetIncarnation()); old != id {
			r.ended[old] = true
		}
	}
}

// restartOf returns the incarnation that has taken over an old member's data folder, and whether it may take the
// member's place. It may once the old member is down, provided that it is up and has not itself ended.
func (r *restarts) restartOf(m *clustermap.Map, old clustermap.NodeID) (restart, bool) {
	next, known := r.restartedAs[old]
	return next, known && !m.Up(old) && m.Up(next.id) && !r.ended[next.id]
}

// restartPending reports whether some member is known to have restarted, but is not marked down yet. The map will
// change within a lease, so moves that were planned now would be wasted.
func (r *restarts) restartPending(m *clustermap.Map) bool {
	return anyUp(m, func(id clustermap.NodeID) bool { return r.restartedAs[id].id != 0 })
}

// candidate is the copy of a partition that a restarted replica has.
type candidate struct {
	// old is the replica that the map names, and id is the incarnation that has its data folder now.
	old, id clustermap.NodeID
	*peer.Copy
	// proven means that the copy has every acknowledged write, or knows the keys of the writes that it lacks.
	proven bool
}

// candidates returns the candidates for a partition, the best copy first. It returns none while one of the restarted
// replicas has yet to report with a map, since until then its list of copies may be incomplete.
func (c *Coordinator) candidates(m *clustermap.Map, number int) (all []candidate) {
	for _, old := range m.Partitions[number].Replicas {
		next, ready := c.restartOf(m, old)
		if !ready {
			continue
		}
		if c.latest[next.id].GetVersion() == 0 {
			return nil
		}
		reported := c.latest.copyOf(m, next.id, number)
		isListed := slices.ContainsFunc(all, func(other candidate) bool { return other.id == next.id })
		if reported == nil || next.kept == peer.PreviousIncarnation_KEPT_NONE || isListed {
			continue
		}
		complete := wasComplete(reported) && comparePositions(reported.GetCompleteThrough(), reported.GetApplied()) == 0
		proven := complete && !m.Member(old).RolledBack && (next.kept == peer.PreviousIncarnation_KEPT_ALL || reported.GetSynced())
		all = append(all, candidate{old, next.id, reported, proven})
	}
	slices.SortStableFunc(all, func(a, b candidate) int { return compareCopies(b.Copy, a.Copy) })
	return all
}

// recoverPartitions gives each partition that has no live replica to the restarted node with the best proven copy.
// Other proven copies that equal it become replicas too. The old replicas are dropped.
func (c *Coordinator) recoverPartitions(d *clustermap.Draft) {
	if len(c.restartedAs) == 0 {
		return
	}
	for _, number := range c.impaired.in(d) {
		if d.Live(&d.Partitions[number]) > 0 {
			continue
		}
		all := c.candidates(d.Map, number)
		first := slices.IndexFunc(all, func(c candidate) bool { return c.proven })
		if first < 0 {
			continue
		}
		best := all[first]
		// An unproven copy that is complete through a later round has all that the proven one has, so it wins.
		// Either its extra writes were never acknowledged, or the proven copy was rolled back unnoticed. In the
		// second case still later writes may be lost, so the map records a possible loss.
		if best.GetLostKeys() == 0 && all[0].GetLostKeys() == 0 && comparePositions(all[0].GetCompleteThrough(), best.GetCompleteThrough()) > 0 {
			best = all[0]
			d.RecordLoss()
		}
		replicas := slices.Clone(d.Partitions[number].Replicas)
		for _, other := range all {
			// Two copies with lost keys may have lost different ones, so they never count as equal.
			equal := other.proven && best.GetLostKeys() == 0 && compareCopies(other.Copy, best.Copy) == 0
			if other.id == best.id || equal {
				d.Replace(number, other.old, other.id)
			}
		}
		for _, old := range replicas {
			d.Drop(number, old)
		}
		if best.GetLostKeys() > 0 {
			// The recorded results of the lost writes are gone too.
			d.RecordLoss()
			p := d.Edit(number)
			p.Loss = max(p.Loss, clustermap.LossFound)
		}
	}
}

// removeRestarted removes each old member that has restarted, once it has no partitions or its folder kept nothing.
func (c *Coordinator) removeRestarted(d *clustermap.Draft) {
	for _, member := range slices.Clone(d.Members) {
		next, ready := c.restartOf(d.Map, member.ID)
		if ready && (next.kept == peer.PreviousIncarnation_KEPT_NONE || !d.HasPartitionsOn(member.ID)) {
			c.remove(d, member.ID)
		}
	}
}

// resetLostCache starts lost partitions again empty, if every key of the cluster may be evicted anyway. It spares a
// partition that a data folder may still bring back.
func (c *Coordinator) resetLostCache(d *clustermap.Draft) {
	if !d.Policies.OnlyCache() || d.Eligible() == 0 {
		return
	}
	mayServe := func(id clustermap.NodeID) bool {
		next, ready := c.restartOf(d.Map, id)
		return d.Up(id) || d.Member(id).Durable && (!ready || c.latest[next.id].GetVersion() == 0)
	}
	lost := partitionsWhere(d.Map, func(p *clustermap.Partition) bool { return !slices.ContainsFunc(p.Replicas, mayServe) })
	if len(lost) > 0 {
		placement.InitEmpty(d, lost)
	}
}

// copyOf returns the copy of a partition that a member last reported, or nil. A copy from before the partition was
// last started empty does not count.
func (latest latestReports) copyOf(m *clustermap.Map, id clustermap.NodeID, number int) *peer.Copy {
	copies := latest[id].GetCopies() // in ascending order of partition
	i, found := slices.BinarySearchFunc(copies, uint32(number), func(c *peer.Copy, number uint32) int { return cmp.Compare(c.GetPartition(), number) })
	if !found || copies[i].GetCreatedVersion() != m.Partitions[number].CreatedVersion {
		return nil
	}
	return copies[i]
}

// bestCopy returns the member that is up and has the best copy of a partition, proven or not, or 0 if none has a copy.
func (latest latestReports) bestCopy(m *clustermap.Map, number int) (owner clustermap.NodeID) {
	var best *peer.Copy
	for _, member := range m.Members {
		reported := latest.copyOf(m, member.ID, number)
		if !member.Down && reported != nil && (best == nil || compareCopies(reported, best) > 0) {
			owner, best = member.ID, reported
		}
	}
	return owner
}

// fallbacks returns, for each partition, the members that are up and are not its replicas, but have a copy of it that
// was once complete. The best copy comes first.
func (latest latestReports) fallbacks(m *clustermap.Map) placement.Fallbacks {
	fallbacks := placement.Fallbacks{}
	for _, member := range m.UpMembers() {
		for _, reported := range latest[member.ID].GetCopies() {
			number := int(reported.GetPartition())
			if number < len(m.Partitions) && wasComplete(reported) && latest.copyOf(m, member.ID, number) != nil && !m.Partitions[number].Has(member.ID) {
				fallbacks[number] = append(fallbacks[number], member.ID)
			}
		}
	}
	for number, ids := range fallbacks {
		slices.SortStableFunc(ids, func(a, b clustermap.NodeID) int {
			return compareCopies(latest.copyOf(m, b, number), latest.copyOf(m, a, number))
		})
	}
	return fallbacks
}

// wasComplete reports whether a copy has ever had all the writes of its partition up to some round.
func wasComplete(c *peer.Copy) bool { return c.GetCompleteThrough() != nil }

func comparePositions(a, b *peer.Position) int {
	return cmp.Or(cmp.Compare(a.GetEpoch(), b.GetEpoch()), cmp.Compare(a.GetSequence(), b.GetSequence()))
}

// compareCopies is positive if a is the better copy. In order of weight, the better copy has ever been complete, is
// complete through a later round, has applied a later round, and has lost fewer keys.
func compareCopies(a, b *peer.Copy) int {
	rank := func(c *peer.Copy) int {
		if wasComplete(c) {
			return 1
		}
		return 0
	}
	return cmp.Or(cmp.Compare(rank(a), rank(b)), comparePositions(a.GetCompleteThrough(), b.GetCompleteThrough()),
		comparePositions(a.GetApplied(), b.GetApplied()), cmp.Compare(b.GetLostKeys(), a.GetLostKeys()))
}
