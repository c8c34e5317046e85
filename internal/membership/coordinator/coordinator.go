// Package coordinator makes the Raft leader's decisions: which nodes get a lease, and what the next cluster map is.
//
// It is a state machine with no I/O, no clock and no locks. One goroutine of the leader, in package membership,
// drives it in a loop:
//
//  1. It starts a [clustermap.Draft], and applies to it the admin commands that have arrived (admin.go).
//  2. It passes the nodes' reports and the time to [Coordinator.Step], which makes further changes to the draft.
//     A report is a node's request for a lease, and also carries all that the node has to tell the leader.
//  3. It commits the draft through Raft, if the draft has changed.
//  4. It has a majority of the voters confirm that it still leads.
//  5. Only then does it grant a lease to each report for which [Coordinator.Grants] is true.
//
// # Invariants
//
//   - A node is marked down only after every lease that it may have has run out. A lease runs from when its report
//     was sent. So it began no later than the step that handled the report, and no later than the election of the
//     next leader. It is therefore safe to count from those two moments, without comparing two nodes' clocks.
//   - A primary is replaced only once it is down, or has reported that it has released the partition.
//   - Every replica of a partition has every acknowledged write. A change that may break this sets
//     [clustermap.Map.LastLossVersion].
//   - Reports can arrive late, twice or out of order. What a report says about a partition is therefore checked
//     against the partition's present epoch or version before it is acted on.
//
// The list of places to change for a new field of a policy is at [clustermap.Policy].
package coordinator

import (
	"maps"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// Coordinator is what one leader knows, beyond the map, during one Raft term. It assumes that each draft that it has
// changed gets committed, so the caller must discard it when a commit fails. It is not safe for concurrent use.
//
// All times are readings of the leader's clock.
type Coordinator struct {
	// now is the time of the latest step.
	now time.Duration
	// listeningSince is when this leader was elected, or last resumed after a stall. It cannot know who asked for
	// a lease before then, so it assumes that every node did.
	listeningSince time.Duration

	// latest has each member's latest report, and heardAt the time of the last step that accepted one from it.
	latest  latestReports
	heardAt map[clustermap.NodeID]time.Duration
	// renewedAt is when each node last got a lease between two steps.
	renewedAt map[clustermap.NodeID]time.Duration
	// inEra is true for the nodes that have a map of the current era, and therefore run this era's Raft server.
	inEra map[clustermap.NodeID]bool
	// excludedAt is when each node was last found unable to take a partition.
	excludedAt map[clustermap.NodeID]time.Duration
	// hungAt has the nodes that are being failed over because of a hung disk, and when that was last decided.
	hungAt map[clustermap.NodeID]time.Duration
	// askedAt has when each pending capacity check began. See pollFreshReports.
	askedAt map[clustermap.NodeID]time.Duration

	// plannedVersion is the last version of the map in which placement found nothing to do.
	plannedVersion uint64
	// lastDownVersion is the version of the draft when a member was last marked down, or at the term's first step.
	// A node that has this version knows of every partition that is without a live replica.
	lastDownVersion uint64
	// lossy caches the numbers of the partitions that have lost keys in version lossyVersion of the map.
	lossy        []int
	lossyVersion uint64

	impaired impairedPartitions

	restarts
	repair  repairEstimate
	quotas  quotas
	upgrade upgrade
}

// New returns the coordinator for a new term. now must have been read after the election. saved is what the voters
// remember of each incarnation's data folder: the number of changes that the folder is known to have reached.
func New(now time.Duration, saved map[clustermap.NodeID]uint64) *Coordinator {
	c := &Coordinator{
		now: now, listeningSince: now, latest: latestReports{}, inEra: map[clustermap.NodeID]bool{},
		heardAt: map[clustermap.NodeID]time.Duration{}, renewedAt: map[clustermap.NodeID]time.Duration{},
		excludedAt: map[clustermap.NodeID]time.Duration{}, hungAt: map[clustermap.NodeID]time.Duration{},
		askedAt:  map[clustermap.NodeID]time.Duration{},
		restarts: restarts{restartedAs: map[clustermap.NodeID]restart{}, ended: map[clustermap.NodeID]bool{}, saved: map[clustermap.NodeID]uint64{}},
		upgrade:  upgrade{olderSeenAt: now},
		quotas:   quotas{reports: map[clustermap.NodeID]*peer.Report{}, totals: map[string]quotaTotal{}},
	}
	maps.Copy(c.saved, saved)
	return c
}

// Step changes the draft as the reports and the passing of time require. All the reports must have arrived before
// now. The leader calls Step regularly even when it has no reports, since that is how silent nodes are noticed.
//
// The order matters. Reports come first, so that a node that has just reported is not marked down. The partitions of
// the nodes that are down are reassigned next, which may leave those nodes with nothing, so that they can be removed.
// Placement runs last, on the final list of members.
func (c *Coordinator) Step(d *clustermap.Draft, now time.Duration, reports []*peer.Report) {
	// A leader that was itself stalled cannot tell which nodes were silent meanwhile.
	if now-c.now > d.Lease/2 {
		c.listeningSince = now
	}
	c.now = now
	c.findLossy(d.Map)
	skipRetiredProtocols(d)
	for _, report := range reports {
		c.handleReport(d, report)
	}
	c.expire(d)
	c.recoverPartitions(d)
	c.failOver(d)
	c.removeRestarted(d)
	c.removeDeparted(d)
	c.beginDrains(d)
	c.adjustReplicas(d)
	c.upgrade.raiseProtocol(d, now)
	if d.Version != c.plannedVersion && !c.restartPending(d.Map) && !replacementPending(d.Map) {
		c.resetLostCache(d)
		placement.Plan(d, c.latest.fallbacks(d.Map))
		if !d.Changed() {
			c.plannedVersion = d.Version
		}
	}
	c.helpRepair(d)
}

// Grants reports whether the sender of a report may have a lease under the map m. Either a step must have handled
// the report, or the caller must record the lease with [Coordinator.NoteRenewal].
func (c *Coordinator) Grants(m *clustermap.Map, report *peer.Report) bool {
	id := sender(report)
	return m.Up(id) && !c.ended[id] && !c.ignoresForHungDisk(m, report)
}

// NoteRenewal records a lease that is granted between two steps, to a report that arrived before now. The node is
// then not marked down until that lease has run out, even if no step ever sees the report.
func (c *Coordinator) NoteRenewal(id clustermap.NodeID, now time.Duration) { c.renewedAt[id] = now }

// AnnouncePause returns the least time between two announcements of a new map. Every member answers one with a report, so the
// pause keeps those to 5,000 a second, however quickly the map changes.
func AnnouncePause(m *clustermap.Map) time.Duration {
	return time.Duration(len(m.Members)) * 200 * time.Microsecond
}

// remove takes a member out of the map for good, and forgets it. Its entry in ended stays, so that its late reports
// are still ignored.
func (c *Coordinator) remove(d *clustermap.Draft, id clustermap.NodeID) {
	d.RemoveMember(id)
	delete(c.latest, id)
	delete(c.heardAt, id)
	delete(c.renewedAt, id)
	delete(c.inEra, id)
	delete(c.excludedAt, id)
	delete(c.hungAt, id)
	delete(c.askedAt, id)
	delete(c.restartedAs, id)
	delete(c.saved, id)
}

// anyUp reports whether test is true for some member that is up.
func anyUp(m *clustermap.Map, test func(clustermap.NodeID) bool) bool {
	return slices.ContainsFunc(m.Members, func(member clustermap.Member) bool { return !member.Down && test(member.ID) })
}

// partitionsWhere returns the numbers of the partitions for which test is true, in ascending order.
func partitionsWhere(m *clustermap.Map, test func(*clustermap.Partition) bool) (numbers []int) {
	for number := range m.Partitions {
		if test(&m.Partitions[number]) {
			numbers = append(numbers, number)
		}
	}
	return numbers
}
