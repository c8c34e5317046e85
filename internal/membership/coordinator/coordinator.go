// Package coordinator is what the leader decides: who holds a lease, and the next map.
//
// It has no I/O and no clock. The leader gives it the reports that have arrived, commits the map
// that it returns through Raft, proves that it still leads, and only then grants those reports
// their leases. A lease runs from when its report was sent, so no later than the step that
// heard it, and no later than the next leader's first step.
package coordinator

import (
	"maps"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// Coordinator serves one term of one leader. Drop it once a commit fails.
type Coordinator struct {
	heard map[clustermap.NodeID]time.Duration
	// renewed is when each node last got a lease between two steps.
	renewed map[clustermap.NodeID]time.Duration
	// inEra has the nodes whose maps are of this era, and which therefore run its Raft.
	inEra map[clustermap.NodeID]bool
	// shunned is when each node was last reported as unable to learn.
	shunned map[clustermap.NodeID]time.Duration
	// Any node may have been granted a lease up to listening.
	listening, last time.Duration
	// planned is the version that placement last found nothing to do in.
	planned uint64
	// unservedSince is a version of the map that has every change by which a partition has lost its last live replica.
	unservedSince uint64
	// lossy has the partitions with lost keys, as of version lossyIn.
	lossy   []int
	lossyIn uint64
	// latest has each member's latest report, and hungAt when its hung disk last cost it its lease.
	latest map[clustermap.NodeID]*peer.Report
	hungAt map[clustermap.NodeID]time.Duration
	// weighing has when the room for each node's handover, or for more replicas, was first asked about.
	weighing map[clustermap.NodeID]time.Duration
	repair   repairEstimate
	succession
	quotas quotas
}

// New starts a term. now is after the election. saved has the least number of changes that the data folder of each incarnation is known to have had.
func New(now time.Duration, saved map[clustermap.NodeID]uint64) *Coordinator {
	c := &Coordinator{
		heard: map[clustermap.NodeID]time.Duration{}, inEra: map[clustermap.NodeID]bool{}, shunned: map[clustermap.NodeID]time.Duration{},
		renewed:   map[clustermap.NodeID]time.Duration{},
		listening: now, last: now, latest: map[clustermap.NodeID]*peer.Report{}, hungAt: map[clustermap.NodeID]time.Duration{},
		weighing:   map[clustermap.NodeID]time.Duration{},
		succession: succession{heirs: map[clustermap.NodeID]heir{}, ended: map[clustermap.NodeID]bool{}, saved: map[clustermap.NodeID]uint64{}},
		quotas:     quotas{reports: map[clustermap.NodeID]*peer.Report{}, totals: map[string]total{}},
	}
	maps.Copy(c.saved, saved)
	return c
}

// Found returns the first map of a cluster, from settings and members in an empty one.
func Found(settings clustermap.Map, members []clustermap.Member, partitions int) *clustermap.Map {
	settings.Partitions = make([]clustermap.Partition, partitions)
	d := settings.Draft()
	for _, member := range members {
		d.SetMember(member)
	}
	all := make([]int, partitions)
	for number := range all {
		all[number] = number
	}
	placement.Bear(d, all)
	return d.Map
}

// Step changes the draft as the reports, which all arrived before now, and the time require.
func (c *Coordinator) Step(d *clustermap.Draft, now time.Duration, reports []*peer.Report) {
	// A leader that was itself held up cannot tell who was silent.
	if now-c.last > d.Lease/2 {
		c.listening = now
	}
	c.last = now
	c.findLossy(d.Map)
	for _, report := range reports {
		c.hear(d, report)
	}
	c.expire(d, now)
	c.inherit(d)
	c.failOver(d, now)
	c.bury(d)
	c.dismiss(d)
	c.beginHandovers(d)
	c.adjustReplicas(d)
	if d.Version != c.planned && !c.awaitsInheritance(d) {
		c.refill(d)
		if placement.Plan(d, c.fallbacks(d.Map)); !d.Changed() {
			c.planned = d.Version
		}
	}
	c.helpRepair(d)
}

// Grants reports whether a report gets a lease, once the step that heard it has led to a map.
func (c *Coordinator) Grants(m *clustermap.Map, report *peer.Report) bool {
	id := sender(report)
	return m.Up(id) && !c.ended[id] && !c.withholds(m, report)
}

// NoteRenewal is for a lease that is granted between two steps, to a report that arrived before now.
// That lease is waited out even if the next step does not hear the report.
func (c *Coordinator) NoteRenewal(id clustermap.NodeID, now time.Duration) { c.renewed[id] = now }

func sender(report *peer.Report) clustermap.NodeID {
	return clustermap.NodeID(report.GetFrom().GetIncarnation())
}

func (c *Coordinator) hear(d *clustermap.Draft, report *peer.Report) {
	id := sender(report)
	if c.ended[id] || isTwin(d.Map, report) {
		return
	}
	c.noteHungDisk(d.Map, report)
	newcomer := d.Member(id) == nil
	if c.withholds(d.Map, report) || !admit(d, report) {
		return
	}
	c.heard[id] = c.last
	c.inEra[id] = c.inEra[id] || report.GetVersion() != 0 && clustermap.EraOf(report.GetVersion()) == d.Era()
	if c.latest[id] == nil {
		c.notePast(d, report, newcomer)
	}
	c.saved[id] = max(c.saved[id], report.GetSavedChanges())
	// Reports may overtake each other.
	if report.GetVersion() >= c.latest[id].GetVersion() {
		c.latest[id] = report
	}
	follow(d, id, report)
	c.followLosses(d, id, report)
	c.quotas.set(id, report)
	c.shun(d, id, report.GetStalledLearners())
	if report.GetDiskHung() {
		c.shunMember(d, id)
	}
}

// Described returns member with what its node says of itself.
func Described(member clustermap.Member, node *peer.Identity) clustermap.Member {
	member.ID, member.Capacity = clustermap.NodeID(node.GetIncarnation()), max(node.GetCapacity(), 1)
	member.Address, member.Zone, member.Host = node.GetAddress(), node.GetZone(), node.GetHost()
	member.Durable, member.Folder = node.GetDurable(), node.GetFolder()
	return member
}

// admit reports whether a report's sender is a member, or has become one.
func admit(d *clustermap.Draft, report *peer.Report) bool {
	member := clustermap.Member{ID: sender(report)}
	if known := d.Member(member.ID); known != nil {
		member = *known
	} else if member.ID == 0 || slices.Contains(d.Removed, member.ID) || len(d.Members) == clustermap.MaxMembers {
		return false
	}
	member = Described(member, report.GetFrom())
	member.Down, member.Leaving = false, member.Leaving || report.GetLeaving()
	d.SetMember(member)
	return true
}

// follow acts on what a primary says of its partitions. Reports may be late, so each mark is checked.
func follow(d *clustermap.Draft, id clustermap.NodeID, report *peer.Report) {
	current := func(mark *peer.PartitionEpoch) (int, *clustermap.Partition) {
		if number := int(mark.GetPartition()); number < len(d.Partitions) {
			if p := &d.Partitions[number]; p.Primary() == id && p.Epoch == mark.GetEpoch() {
				return number, p
			}
		}
		return 0, nil
	}
	for _, mark := range report.GetBackfilled() {
		if number, p := current(mark); p != nil && p.Learner != 0 && p.LearnerSince == mark.GetLearnerSince() {
			p = d.Edit(number)
			p.Replicas, p.Learner, p.LearnerSince = append(p.Replicas, p.Learner), 0, 0
		}
	}
	for _, mark := range report.GetReleased() {
		// It never serves that epoch again, so there must be a new one, if only for itself.
		if number, p := current(mark); p != nil && d.Up(p.Successor) {
			d.Promote(number, p.Successor)
		} else if p != nil {
			d.Promote(number, id)
		}
	}
	for _, number := range report.GetDamaged() {
		retire(d, int(number), id)
	}
	for _, accused := range report.GetFailingBackups() {
		for number := range d.Partitions {
			// A late report may be about a backup that has since been dropped, and has caught up again.
			p := &d.Partitions[number]
			if p.Primary() == id && p.ChangedVersion <= report.GetVersion() && clustermap.NodeID(accused) != id && accused != 0 {
				d.Drop(number, clustermap.NodeID(accused))
			}
		}
	}
}

// retire takes a damaged replica out of a partition, if another is up. Placement then has that one copied.
func retire(d *clustermap.Draft, number int, id clustermap.NodeID) {
	if number >= len(d.Partitions) || !d.Partitions[number].Has(id) {
		return
	}
	p := &d.Partitions[number]
	switch other := slices.IndexFunc(p.Replicas, func(other clustermap.NodeID) bool { return other != id && d.Up(other) }); {
	case other < 0:
	case p.Primary() != id:
		d.Drop(number, id)
	case p.Successor == 0:
		d.Edit(number).Successor = p.Replicas[other]
	}
}

// followLosses keeps the map's word on lost keys in step with a primary's.
func (c *Coordinator) followLosses(d *clustermap.Draft, id clustermap.NodeID, report *peer.Report) {
	for _, number := range report.GetLossy() {
		if int(number) >= len(d.Partitions) {
			continue
		}
		if p := &d.Partitions[number]; p.Primary() == id && report.GetVersion() >= p.Epoch && p.Loss == clustermap.NoLoss {
			d.Edit(int(number)).Loss = clustermap.LossFound
		}
	}
	for _, number := range c.lossy {
		// A report has its partitions in order.
		_, stillLossy := slices.BinarySearch(report.GetLossy(), uint32(number))
		if p := &d.Partitions[number]; p.Primary() == id && report.GetVersion() >= p.ChangedVersion && !stillLossy {
			d.Edit(number).Loss = clustermap.NoLoss
		}
	}
}

// findLossy brings the list of partitions with lost keys up to date.
func (c *Coordinator) findLossy(m *clustermap.Map) {
	if c.lossyIn == m.Version {
		return
	}
	c.lossy, c.lossyIn = nil, m.Version
	for number := range m.Partitions {
		if m.Partitions[number].Loss != clustermap.NoLoss {
			c.lossy = append(c.lossy, number)
		}
	}
}

// shun takes from a primary the learners that it cannot teach, and gives them nothing new for a while.
func (c *Coordinator) shun(d *clustermap.Draft, primary clustermap.NodeID, stalled []uint64) {
	for _, id := range stalled {
		learner := clustermap.NodeID(id)
		if d.Member(learner) == nil {
			continue
		}
		c.shunMember(d, learner)
		for number := range d.Partitions {
			if p := &d.Partitions[number]; p.Primary() == primary && p.Learner == learner {
				d.Drop(number, learner)
			}
		}
	}
}

func (c *Coordinator) shunMember(d *clustermap.Draft, id clustermap.NodeID) {
	member := *d.Member(id)
	member.Excluded, c.shunned[id] = true, c.last
	d.SetMember(member)
}

// shunLeases is how many leases a node stays shunned for.
const shunLeases = 6

func (c *Coordinator) expire(d *clustermap.Draft, now time.Duration) {
	for _, member := range d.Members {
		wasDown := member.Down
		member.Down = wasDown || now-max(c.heard[member.ID], c.renewed[member.ID], c.listening) > clustermap.WithClockMargin(d.Lease)
		member.Excluded = member.Excluded && now-max(c.shunned[member.ID], c.listening) < shunLeases*d.Lease
		d.SetMember(member)
		if member.Down != wasDown || c.unservedSince == 0 {
			c.unservedSince = d.Version
		}
	}
}

// failOver drops the replicas that are down, wherever another is known to be well.
// If none is, all stay: any may come back, and each has every acknowledged write.
func (c *Coordinator) failOver(d *clustermap.Draft, now time.Duration) {
	var down, well = map[clustermap.NodeID]bool{}, map[clustermap.NodeID]bool{}
	for _, member := range d.Members {
		if heard, ever := c.heard[member.ID]; member.Down {
			down[member.ID] = true
		} else {
			well[member.ID] = ever && now-heard < d.Lease/2
		}
	}
	for number := 0; number < len(d.Partitions) && len(down) > 0; number++ {
		p := d.Partitions[number]
		// With no replica up, nobody can teach a learner.
		if down[p.Learner] || p.Learner != 0 && d.Live(&p) == 0 {
			d.Drop(number, p.Learner)
		}
		survivor := slices.IndexFunc(p.Replicas, func(id clustermap.NodeID) bool { return well[id] })
		if survivor < 0 {
			continue
		}
		replicas := slices.Clone(p.Replicas)
		if down[replicas[0]] {
			d.Promote(number, replicas[survivor])
		}
		for _, id := range replicas {
			if down[id] {
				d.Drop(number, id)
			}
		}
	}
}

// dismiss removes the nodes that have left, and those whose address another has taken.
func (c *Coordinator) dismiss(d *clustermap.Draft) {
	for _, member := range slices.Clone(d.Members) {
		// It may be about to inherit.
		left := member.Leaving && (member.Down || !member.Voter && !c.awaitsInheritance(d)) && !d.HasPartitionsOn(member.ID)
		// Its data folder has its vote, which a restart of the cluster may need.
		left = left && (!member.Voter || member.Folder == 0)
		replaced := member.Down && slices.ContainsFunc(d.Members, func(other clustermap.Member) bool {
			return other.Address == member.Address && c.heard[other.ID] > c.heard[member.ID] && !other.Down
		})
		// Its data folder may yet come back, at any address.
		if left || replaced && (!member.Durable || !d.HasPartitionsOn(member.ID)) {
			c.remove(d, member.ID)
		}
	}
}

func (c *Coordinator) remove(d *clustermap.Draft, id clustermap.NodeID) {
	d.RemoveMember(id)
	delete(c.heard, id)
	delete(c.renewed, id)
	delete(c.inEra, id)
	delete(c.shunned, id)
	delete(c.heirs, id)
	delete(c.saved, id)
	delete(c.latest, id)
	delete(c.hungAt, id)
	delete(c.weighing, id)
}
