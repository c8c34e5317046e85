package coordinator

import (
	"cmp"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/proto/peer"
)

// latestReports has the latest report of each member that has reported in this term. Looking up any other node gives
// a nil report, whose getters return zeros.
type latestReports map[clustermap.NodeID]*peer.Report

// includeAll reports whether every member that is up has reported.
func (latest latestReports) includeAll(m *clustermap.Map) bool {
	return !anyUp(m, func(id clustermap.NodeID) bool { return latest[id] == nil })
}

func sender(report *peer.Report) clustermap.NodeID {
	return clustermap.NodeID(report.GetFrom().GetIncarnation())
}

// handleReport records one report, and makes the changes that it asks for. A report that it ignores does not count
// as a sign of life, and [Coordinator.Grants] refuses it a lease.
func (c *Coordinator) handleReport(d *clustermap.Draft, report *peer.Report) {
	id := sender(report)
	if c.ended[id] || duplicatesLiveFolder(d.Map, report) {
		return
	}
	c.recordHungDisk(d.Map, report)
	isNew := d.Member(id) == nil
	if c.ignoresForHungDisk(d.Map, report) || isNew && !mayJoin(d.Map, report) {
		return
	}
	c.upgrade.noteReport(d.Map, report, isNew, c.now)
	markUp(d, report)
	c.heardAt[id] = c.now
	c.inEra[id] = c.inEra[id] || report.GetVersion() != 0 && clustermap.EraOf(report.GetVersion()) == d.Era()
	if c.latest[id] == nil {
		c.recordRestart(d, report, isNew)
	}
	c.saved[id] = max(c.saved[id], report.GetSavedChanges())
	// Reports may overtake each other.
	if report.GetVersion() >= c.latest[id].GetVersion() {
		c.latest[id] = report
	}
	advanceMoves(d, id, report)
	for _, number := range report.GetDamaged() {
		dropDamagedReplica(d, int(number), id)
	}
	dropFailingBackups(d, id, report)
	c.updateLosses(d, id, report)
	c.quotas.set(id, report)
	c.dropStalledLearners(d, id, report)
	if report.GetDiskHung() {
		c.exclude(d, id)
	}
}

// mayJoin reports whether the sender of a report may become a member. An incarnation that was removed stays out, and so does
// a node that does not speak the active protocol.
func mayJoin(m *clustermap.Map, report *peer.Report) bool {
	id, speaks := sender(report), compat.RangeOf(report.GetFrom()).Has(m.Protocol)
	return id != 0 && speaks && !slices.Contains(m.Removed, id) && len(m.Members) != clustermap.MaxMembers
}

// markUp makes the sender of a report a member that is up, and adds it to the map if it is new.
func markUp(d *clustermap.Draft, report *peer.Report) {
	before := cmp.Or(d.Member(sender(report)), new(clustermap.Member))
	member := WithIdentity(*before, report.GetFrom())
	member.Down = false
	member.Leaving = member.Leaving || report.GetLeaving()
	d.SetMember(member)
}

// advanceMoves completes the steps of a move that the node id has finished as a primary. A learner that has been
// backfilled becomes a replica, and a partition that has been released passes to its successor.
func advanceMoves(d *clustermap.Draft, id clustermap.NodeID, report *peer.Report) {
	// current returns a nil partition unless the node is still its primary, in the epoch that was reported.
	current := func(reported *peer.PartitionEpoch) (int, *clustermap.Partition) {
		if number := int(reported.GetPartition()); number < len(d.Partitions) {
			if p := &d.Partitions[number]; p.Primary() == id && p.Epoch == reported.GetEpoch() {
				return number, p
			}
		}
		return 0, nil
	}
	for _, backfilled := range report.GetBackfilled() {
		if number, p := current(backfilled); p != nil && p.Learner != 0 && p.LearnerSince == backfilled.GetLearnerSince() {
			p = d.Edit(number)
			p.Replicas = append(p.Replicas, p.Learner)
			p.Learner, p.LearnerSince = 0, 0
		}
	}
	for _, released := range report.GetReleased() {
		// The node will never serve the released epoch again. So if the successor has gone, the node itself
		// needs a new epoch.
		if number, p := current(released); p != nil && d.Up(p.Successor) {
			d.Promote(number, p.Successor)
		} else if p != nil {
			d.Promote(number, id)
		}
	}
}

// dropDamagedReplica takes the node id out of a partition that is damaged on its disk, provided that another replica
// is up. Placement then replaces it. A primary is first asked to hand over, and is dropped at a later report.
func dropDamagedReplica(d *clustermap.Draft, number int, id clustermap.NodeID) {
	if number >= len(d.Partitions) || !d.Partitions[number].Has(id) {
		return
	}
	p := &d.Partitions[number]
	other := slices.IndexFunc(p.Replicas, func(other clustermap.NodeID) bool { return other != id && d.Up(other) })
	switch {
	case other < 0: // a damaged replica is better than none
	case p.Primary() != id:
		d.Drop(number, id)
	case p.Successor == 0:
		d.Edit(number).Successor = p.Replicas[other]
	}
}

// dropFailingBackups takes the backups that hold up a primary's writes out of that primary's partitions.
func dropFailingBackups(d *clustermap.Draft, primary clustermap.NodeID, report *peer.Report) {
	for _, id := range report.GetFailingBackups() {
		backup := clustermap.NodeID(id)
		for number := range d.Partitions {
			// If the partition has changed since the report, the backup may have been dropped and backfilled again.
			p := &d.Partitions[number]
			if p.Primary() == primary && p.ChangedVersion <= report.GetVersion() && backup != primary && backup != 0 {
				d.Drop(number, backup)
			}
		}
	}
}

// updateLosses makes [clustermap.Partition.Loss] agree with what the node id reports as a primary. It sets the field
// when the primary has lost keys, and clears it once the primary has recovered them or given them up.
func (c *Coordinator) updateLosses(d *clustermap.Draft, id clustermap.NodeID, report *peer.Report) {
	for _, number := range report.GetLossy() {
		if int(number) >= len(d.Partitions) {
			continue
		}
		if p := &d.Partitions[number]; p.Primary() == id && report.GetVersion() >= p.Epoch && p.Loss == clustermap.NoLoss {
			d.Edit(int(number)).Loss = clustermap.LossFound
		}
	}
	for _, number := range c.lossy {
		// A report lists partitions in ascending order.
		_, stillLossy := slices.BinarySearch(report.GetLossy(), uint32(number))
		if p := &d.Partitions[number]; p.Primary() == id && report.GetVersion() >= p.ChangedVersion && !stillLossy {
			d.Edit(number).Loss = clustermap.NoLoss
		}
	}
}

// findLossy refreshes c.lossy, which saves updateLosses a pass over all partitions for each report.
func (c *Coordinator) findLossy(m *clustermap.Map) {
	if c.lossyVersion != m.Version {
		c.lossy = partitionsWhere(m, func(p *clustermap.Partition) bool { return p.Loss != clustermap.NoLoss })
		c.lossyVersion = m.Version
	}
}

// dropStalledLearners takes the learners that a primary cannot backfill out of its partitions. It also excludes
// them, since placement would otherwise choose them again at once.
func (c *Coordinator) dropStalledLearners(d *clustermap.Draft, primary clustermap.NodeID, report *peer.Report) {
	for _, id := range report.GetStalledLearners() {
		learner := clustermap.NodeID(id)
		if d.Member(learner) == nil {
			continue
		}
		c.exclude(d, learner)
		for number := range d.Partitions {
			if p := &d.Partitions[number]; p.Primary() == primary && p.Learner == learner {
				d.Drop(number, learner)
			}
		}
	}
}

// excludeLeases is for how many lease lengths a member stays excluded.
const excludeLeases = 6

// exclude keeps placement from making a member a learner for a while. The member keeps the replicas that it has.
func (c *Coordinator) exclude(d *clustermap.Draft, id clustermap.NodeID) {
	member := *d.Member(id)
	member.Excluded = true
	d.SetMember(member)
	c.excludedAt[id] = c.now
}
