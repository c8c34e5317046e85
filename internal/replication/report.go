package replication

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// A report is the node's request for a lease, and its only way to have the map changed. Reports can be lost, so each one
// repeats all that the map does not show yet.

// A disk counts as hung once it has finished nothing for so many leases, and for at least so long.
const hungLeases, minHungTime = 4, 3 * time.Second

// Report fills in what the leader must hear of this node's store and partitions. The caller has already said in the
// report whether the node is leaving. Only one goroutine may call it.
func (r *Replicator) Report(report *peer.Report) {
	r.StaleCopies.leaving.Store(report.GetLeaving())
	// In this order, the map is at least as new as whatever has set the flag.
	dirty := r.reportDirty.Swap(false)
	m := r.Map()
	report.PreviousIncarnations = r.PreviousIncarnations()
	report.ResumedChanges, report.SavedChanges = r.recovered.Changes, r.store.SavedChanges()
	used, free := r.store.SpaceUsage()
	report.UsedBytes, report.FreeBytes = uint64(used), uint64(free)
	if known := cmp.Or(m, r.recovered.Map); known != nil {
		report.KnownVersion, report.KnownLeader = known.Version, uint64(known.Leader())
	}
	if m == nil {
		if r.recovered.Map != nil {
			report.Copies = r.describeCopies(r.recovered.Map, false)
		}
		return
	}
	report.Version = m.Version
	primaries, fraction := r.counts.PrimaryFraction()
	report.PrimaryPartitions, report.PrimaryBytes = uint32(primaries), uint64(fraction*float64(used))
	report.DiskHung = r.store.Stuck() > max(hungLeases*m.Lease, minHungTime)
	for _, use := range r.counts.PrefixUsage() {
		if use.Quota > 0 && use.Usable {
			report.QuotaUsage = append(report.QuotaUsage, &peer.QuotaUsage{Prefix: []byte(use.Prefix), Bytes: use.Bytes})
		}
	}
	// Without a lease the node may have been dropped from any partition, whatever its map says.
	if leased := r.LeaseLeft() > 0; dirty || !leased {
		report.Copies = r.describeCopies(m, leased)
		r.reportPartitions(m, report)
	}
	// This report may be lost, so the next one must look again.
	if len(report.GetBackfilled())+len(report.GetReleased())+len(report.GetDamaged())+len(report.GetLossy())+len(report.GetCopies()) > 0 {
		r.reportDirty.Store(true)
	}
	// A complaint is repeated for half a lease. It goes on only while the other node goes on failing.
	recent := r.env.Now() - m.Lease/2
	report.FailingBackups, report.StalledLearners = r.sender.failingBackups.since(recent), r.Backfiller.stalledLearners.since(recent)
}

// reportPartitions adds the replicas that are damaged, and what the node has to say as a primary.
func (r *Replicator) reportPartitions(m *clustermap.Map, report *peer.Report) {
	for number := range m.Partitions {
		p, s := &m.Partitions[number], &r.partitions[number]
		if s.damaged.Load() && p.Has(r.id) {
			report.Damaged = append(report.Damaged, uint32(number))
		}
		if p.Primary() != r.id {
			continue
		}
		if progress := s.progressOf(p); progress != nil && progress.complete {
			report.Backfilled = append(report.Backfilled, newTarget(number, p.Epoch, p.LearnerSince))
		}
		if s.released.Load() == p.Epoch {
			report.Released = append(report.Released, newTarget(number, p.Epoch, 0))
		}
		if s.hasLost.Load() {
			report.Lossy = append(report.Lossy, uint32(number))
		}
	}
}

// describeCopies describes the node's copies, for the leader to pick learners and to compare after a restart. If the map
// is current, it leaves out the copies that are replicas.
func (r *Replicator) describeCopies(m *clustermap.Map, mapIsCurrent bool) (copies []*peer.Copy) {
	for number := range m.Partitions {
		p, s := &m.Partitions[number], &r.partitions[number]
		if mapIsCurrent && p.Has(r.id) {
			continue
		}
		s.mu.Lock()
		state, lost := s.persisted, uint32(len(s.lost))
		s.mu.Unlock()
		if (state.CreatedVersion != p.CreatedVersion || state.AwaitsEmpty) && r.wasReplica(m, p) {
			// A replica syncs the start of a partition before it takes any write. So there has been none, and an empty copy is complete.
			state, lost = persistedState{CreatedVersion: p.CreatedVersion, HasCopy: true, WasComplete: true, Synced: true}, 0
		}
		if !state.HasCopy {
			continue
		}
		c := &peer.Copy{Partition: uint32(number), CreatedVersion: state.CreatedVersion, LostKeys: lost, Synced: state.Synced}
		c.Applied = state.Applied.proto()
		if state.WasComplete {
			c.CompleteThrough = state.CompleteThrough.proto()
		}
		copies = append(copies, c)
	}
	return copies
}

// PreviousIncarnations returns those that have used the node's data folder, oldest first, and what it has kept of their writes.
func (r *Replicator) PreviousIncarnations() (previous []*peer.PreviousIncarnation) {
	kept := map[store.Kept]peer.PreviousIncarnation_Kept{
		store.KeptPrefix: peer.PreviousIncarnation_KEPT_PREFIX, store.KeptAll: peer.PreviousIncarnation_KEPT_ALL,
	}
	for _, i := range r.recovered.Incarnations {
		previous = append(previous, &peer.PreviousIncarnation{Incarnation: uint64(i.ID), Kept: kept[i.Kept]})
	}
	return previous
}

// ReportSoon asks for a report, if the node has other nodes to tell how far its data folder has come.
func (r *Replicator) ReportSoon() {
	if m := r.Map(); m != nil && len(m.Members) > 1 && r.recovered.Folder != 0 {
		r.env.RenewLeaseSoon()
	}
}

// newTarget names what a claim or a report is about: an epoch of a partition, and with learnerSince one of its learners.
func newTarget(number int, epoch, learnerSince uint64) *peer.PartitionEpoch {
	return &peer.PartitionEpoch{Partition: uint32(number), Epoch: epoch, LearnerSince: learnerSince}
}

// complaints has the nodes that go on failing this one's requests, although the map says that they are up.
type complaints struct {
	// mu guards latest, which has the time of the latest complaint about each node.
	mu     sync.Mutex
	latest nodeTimes
}

// nodeTimes has a reading of [Env.Now] for each of some nodes.
type nodeTimes map[clustermap.NodeID]time.Duration

// since returns the nodes with complaints from that moment on, and forgets the others.
func (c *complaints) since(moment time.Duration) (ids []uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.latest, func(_ clustermap.NodeID, at time.Duration) bool { return at < moment })
	for _, id := range slices.Sorted(maps.Keys(c.latest)) {
		ids = append(ids, uint64(id))
	}
	return ids
}

// complainIfFailing is called each time that another node fails a request. Once that has gone on for two leases, it adds
// a complaint. since is 0 for the first failure, and after that what the previous call returned.
func (n *nodeState) complainIfFailing(c *complaints, id clustermap.NodeID, since time.Duration) time.Duration {
	now := n.env.Now()
	// Without a lease, this node may be the one that is cut off, so the count starts again.
	if since == 0 || n.LeaseLeft() <= 0 {
		return now
	}
	if now-since > 2*n.Map().Lease {
		c.mu.Lock()
		c.latest[id] = now
		c.mu.Unlock()
		n.env.RenewLeaseSoon()
	}
	return since
}
