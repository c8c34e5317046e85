package coordinator

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// Drain has a node give up its partitions, if the others have room for them, or lets it have some again.
func (c *Coordinator) Drain(d *clustermap.Draft, id clustermap.NodeID, draining bool) error {
	known := d.Member(id)
	switch {
	case known == nil:
		return fmt.Errorf("node %v is not a member", id)
	case draining && known.Down:
		return fmt.Errorf("%s is down, so it cannot hand anything over; remove it instead", known.Address)
	case draining && known.Eligible() && d.Eligible() == 1:
		return fmt.Errorf("no other node could take the partitions of %s", known.Address)
	case !draining && known.Leaving:
		return fmt.Errorf("%s is stopping", known.Address)
	}
	if draining && !known.Draining {
		if !c.hasFreshReports(d.Map, id) {
			return ErrTooSoon
		}
		if short := c.drainShortfall(d.Map, id); short > 0 {
			return fmt.Errorf("the keys of %s cannot fit: the other nodes lack about %s for them; add a node, or delete keys", known.Address, humanize.IBytes(short))
		}
	}
	member := *known
	member.Draining = draining
	d.SetMember(member)
	return nil
}

// Remove takes out a node that is drained or down. It never loses data.
func Remove(d *clustermap.Draft, id clustermap.NodeID) error {
	known := d.Member(id)
	switch {
	case known == nil:
		return nil
	case known.Down && slices.ContainsFunc(d.Partitions, func(p clustermap.Partition) bool { return p.Has(id) }):
		return fmt.Errorf("%s may have the last copy of some keys; if it is gone for good, use `rdram accept-loss`", known.Address)
	case known.Down:
		d.RemoveMember(id)
	case !known.Draining || d.HasPartitionsOn(id):
		return fmt.Errorf("%s is in use; first run `rdram drain` on it", known.Address)
	default:
		// It leaves once it has given up its vote.
		member := *known
		member.Leaving = true
		d.SetMember(member)
	}
	return nil
}

// ErrTooSoon is an order that the leader can carry out only once it has heard from every node.
var ErrTooSoon = errors.New("the leader has not heard from every node yet")

// AcceptLoss gives every partition that has no live replica to the node that has the newest copy of it, or starts it
// afresh if none has one, and removes the nodes that held it. Single lost keys stay so until [Coordinator.GiveUpKeys].
func (c *Coordinator) AcceptLoss(d *clustermap.Draft) (Accepted, error) {
	if d.Eligible() == 0 {
		return Accepted{}, errors.New("no node can take partitions")
	}
	var unserved []int
	for number := range d.Partitions {
		if d.Live(&d.Partitions[number]) == 0 {
			unserved = append(unserved, number)
		}
	}
	// A node with an older map may yet drop or change a copy that it has reported.
	for _, member := range d.Members {
		report := c.latest[member.ID]
		if !member.Down && (report == nil || c.ended[member.ID] || len(unserved) > 0 && report.GetVersion() < c.unservedSince) {
			return Accepted{}, ErrTooSoon
		}
	}
	c.inherit(d)
	accepted := Accepted{Fallbacks: map[clustermap.NodeID][]uint32{}}
	var empty []int
	var gone []clustermap.NodeID
	for _, number := range unserved {
		if d.Live(&d.Partitions[number]) > 0 {
			continue
		}
		gone = append(gone, d.Partitions[number].Replicas...)
		holder := c.newestCopy(d.Map, number)
		if holder == 0 {
			empty = append(empty, number)
			continue
		}
		p := d.Edit(number)
		*p = clustermap.Partition{Epoch: d.Version, CreatedVersion: p.CreatedVersion, ChangedVersion: d.Version, Replicas: []clustermap.NodeID{holder}, Loss: clustermap.LossFound}
		d.Rewind()
		accepted.Fallbacks[holder] = append(accepted.Fallbacks[holder], uint32(number))
	}
	slices.Sort(gone)
	for _, id := range slices.Compact(gone) {
		c.remove(d, id)
	}
	placement.Bear(d, empty)
	accepted.Emptied = len(empty)
	return accepted, nil
}

// GiveUpKeys has the primaries give up their lost keys.
func (c *Coordinator) GiveUpKeys(d *clustermap.Draft) error {
	// The map may not have every loss yet, but the reports do.
	if slices.ContainsFunc(d.Members, func(member clustermap.Member) bool { return !member.Down && c.latest[member.ID] == nil }) {
		return ErrTooSoon
	}
	for number := range d.Partitions {
		if p := &d.Partitions[number]; p.Loss == clustermap.LossFound || slices.Contains(c.latest[p.Primary()].GetLossy(), uint32(number)) {
			d.Edit(number).Loss = clustermap.LossAccepted
		}
	}
	return nil
}

// newestCopy returns the member that is up and has the best copy of a partition, or 0.
func (c *Coordinator) newestCopy(m *clustermap.Map, number int) (holder clustermap.NodeID) {
	var best *peer.Copy
	for _, member := range m.Members {
		held := c.copyOf(m, member.ID, number)
		if !member.Down && held != nil && (best == nil || compareCopies(held, best) > 0) {
			holder, best = member.ID, held
		}
	}
	return holder
}

// Refound returns a map for a new quorum to start from, made of the newest that survives the old one.
func Refound(newest *clustermap.Map, founder clustermap.NodeID) *clustermap.Map {
	return newEra(newest, founder).Map
}

func newEra(newest *clustermap.Map, founder clustermap.NodeID) *clustermap.Draft {
	d := newest.NewEra(founder)
	d.Rewind() // the nodes that are gone may have acknowledged writes among themselves
	for number := range d.Partitions {
		// Versions that were lost may have had other epochs and learners.
		p := d.Edit(number)
		p.Epoch, p.Learner, p.LearnerSince, p.Outgoing, p.Successor = d.Version, 0, 0, 0, 0
	}
	return d
}

// Accepted is what accepting a loss has done.
type Accepted struct {
	// Emptied counts the partitions of which no node had a copy.
	Emptied int
	// Fallbacks has the partitions that now are as one node had them, by that node.
	Fallbacks map[clustermap.NodeID][]uint32
}

// SetReplicas changes how many replicas each partition should have. It refuses more than the nodes have room for.
func (c *Coordinator) SetReplicas(d *clustermap.Draft, count int) error {
	if count < 1 || count > clustermap.MaxReplicas {
		return fmt.Errorf("a partition can have 1 to %d replicas, not %d", clustermap.MaxReplicas, count)
	}
	if count > d.Replicas {
		if !c.hasFreshReports(d.Map, noNode) {
			return ErrTooSoon
		}
		if short := c.replicaShortfall(d.Map, count); short > 0 {
			return fmt.Errorf("%d replicas cannot fit: the nodes lack about %s for them; add a node, or delete keys", count, humanize.IBytes(short))
		}
	}
	d.SetReplicas(count, false)
	return nil
}
