package replication

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// A disk counts as hung once it has finished nothing for so many leases, and for so long.
const hungLeases, minHungTime = 4, 3 * time.Second

// Report sets what the leader must hear of this node's partitions, and notes whether
// the report says that the node is leaving. It is for one goroutine.
func (n *Replicator) Report(report *peer.Report) {
	n.leaving.Store(report.GetLeaving())
	// In this order, the map is at least as new as every mark.
	marked := n.marked.Swap(false)
	m := n.Map()
	report.PreviousIncarnations = n.PreviousIncarnations()
	report.ResumedChanges, report.SavedChanges = n.past.Changes, n.store.SavedChanges()
	used, free := n.store.SpaceUsage()
	report.UsedBytes, report.FreeBytes = uint64(used), uint64(free)
	if known := cmp.Or(m, n.past.Map); known != nil {
		report.KnownVersion, report.KnownLeader = known.Version, uint64(known.Leader())
	}
	if m == nil {
		if n.past.Map != nil {
			report.Copies = n.copies(n.past.Map, false)
		}
		return
	}
	report.Version = m.Version
	primaries, share := n.store.Counts().PrimaryFraction()
	report.PrimaryPartitions, report.PrimaryBytes = uint32(primaries), uint64(share*float64(used))
	report.DiskHung = n.store.Stuck() > max(hungLeases*m.Lease, minHungTime)
	for _, use := range n.store.Counts().PrefixUsage() {
		if use.Quota > 0 && use.Usable {
			report.QuotaUsage = append(report.QuotaUsage, &peer.QuotaUsage{Prefix: []byte(use.Prefix), Bytes: use.Bytes})
		}
	}
	// Without a lease the node may have been dropped from any partition, whatever its map says.
	if leased := n.LeaseLeft() > 0; marked || !leased {
		report.Copies = n.copies(m, leased)
		n.addMarks(m, report)
	}
	if len(report.GetBackfilled())+len(report.GetReleased())+len(report.GetDamaged())+len(report.GetLossy())+len(report.GetCopies()) > 0 {
		n.marked.Store(true)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	recent := n.env.Now() - m.Lease/2
	report.FailingBackups, report.StalledLearners = n.accused.since(recent), n.stalled.since(recent)
}

func (n *Replicator) addMarks(m *clustermap.Map, report *peer.Report) {
	for number := range m.Partitions {
		p, s := &m.Partitions[number], &n.shares[number]
		if s.damaged.Load() && p.Has(n.id) {
			report.Damaged = append(report.Damaged, uint32(number))
		}
		if p.Primary() != n.id {
			continue
		}
		if l := s.lessonFor(p); l != nil && l.taught {
			report.Backfilled = append(report.Backfilled, markOf(number, p.Epoch, p.LearnerSince))
		}
		if s.released.Load() == p.Epoch {
			report.Released = append(report.Released, markOf(number, p.Epoch, 0))
		}
		if s.hasLost.Load() {
			report.Lossy = append(report.Lossy, uint32(number))
		}
	}
}

// copies describes those that the node has. If its map is current, it leaves out the ones that are replicas.
func (n *Replicator) copies(m *clustermap.Map, current bool) (copies []*peer.Copy) {
	for number := range m.Partitions {
		p, s := &m.Partitions[number], &n.shares[number]
		if current && p.Has(n.id) {
			continue
		}
		s.mu.Lock()
		state, lost := s.copy, len(s.lost)
		s.mu.Unlock()
		if (state.Born != p.CreatedVersion || state.Newborn) && n.wasReplica(m, p) {
			// A replica syncs the start of a partition before it takes any write, so there has been none.
			state, lost = copyState{Born: p.CreatedVersion, Holding: true, WasWhole: true, Synced: true}, 0
		}
		if !state.Holding {
			continue
		}
		c := &peer.Copy{Partition: uint32(number), CreatedVersion: state.Born, Applied: state.Applied.message(), LostKeys: uint32(lost), Synced: state.Synced}
		if state.WasWhole {
			c.CompleteThrough = state.Whole.message()
		}
		copies = append(copies, c)
	}
	return copies
}

// PreviousIncarnations returns the earlier runs on the node's data folder.
func (n *Replicator) PreviousIncarnations() (runs []*peer.PreviousIncarnation) {
	kept := map[store.Kept]peer.PreviousIncarnation_Kept{store.KeptPrefix: peer.PreviousIncarnation_KEPT_PREFIX, store.KeptAll: peer.PreviousIncarnation_KEPT_ALL}
	for _, run := range n.past.Incarnations {
		runs = append(runs, &peer.PreviousIncarnation{Incarnation: uint64(run.ID), Kept: kept[run.Kept]})
	}
	return runs
}

type complaints map[clustermap.NodeID]time.Duration

// since returns the nodes of later complaints, and forgets the others.
func (c complaints) since(moment time.Duration) (ids []uint64) {
	maps.DeleteFunc(c, func(_ clustermap.NodeID, at time.Duration) bool { return at < moment })
	for _, id := range slices.Sorted(maps.Keys(c)) {
		ids = append(ids, uint64(id))
	}
	return ids
}

func markOf(number int, epoch, since uint64) *peer.PartitionEpoch {
	return &peer.PartitionEpoch{Partition: uint32(number), Epoch: epoch, LearnerSince: since}
}

// noteFailure complains of a node that has failed for long, though both should be well.
// It returns the since to pass next time.
func (n *Replicator) noteFailure(of complaints, id clustermap.NodeID, since time.Duration) time.Duration {
	now := n.env.Now()
	// Without a lease, this node may be the one that is cut off.
	if since == 0 || n.LeaseLeft() <= 0 {
		return now
	}
	if now-since > 2*n.Map().Lease {
		n.mu.Lock()
		of[id] = now
		n.mu.Unlock()
		n.env.RenewLeaseSoon()
	}
	return since
}

// ReportSoon asks for a report, if the node has other nodes to tell how far its data folder has come.
func (n *Replicator) ReportSoon() {
	if m := n.Map(); m != nil && len(m.Members) > 1 && n.past.Folder != 0 {
		n.env.RenewLeaseSoon()
	}
}
