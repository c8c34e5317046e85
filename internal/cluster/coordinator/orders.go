package coordinator

import (
	"errors"
	"fmt"
	"slices"

	"github.com/remotedram/remotedram/internal/cluster/placement"
	"github.com/remotedram/remotedram/internal/partition"
)

// Drain has a node give up its partitions, or lets it have some again.
func Drain(d *partition.Draft, id partition.NodeID, draining bool) error {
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
	member := *known
	member.Draining = draining
	d.SetMember(member)
	return nil
}

// Remove takes out a node that is drained or down. It never loses data.
func Remove(d *partition.Draft, id partition.NodeID) error {
	known := d.Member(id)
	switch {
	case known == nil:
		return nil
	case known.Down && slices.ContainsFunc(d.Partitions, func(p partition.Partition) bool { return p.Has(id) }):
		return fmt.Errorf("%s may have the last copy of some keys; if it is gone for good, use `rdram accept-loss`", known.Address)
	case known.Down:
		d.RemoveMember(id)
	case !known.Draining || d.Holds(id):
		return fmt.Errorf("%s is in use; first run `rdram drain` on it", known.Address)
	default:
		// It leaves once it has given up its vote.
		member := *known
		member.Leaving = true
		d.SetMember(member)
	}
	return nil
}

// ErrTooSoon is an order that a new leader can carry out only once it has heard from every node.
var ErrTooSoon = errors.New("the leader has not heard from every node yet")

// AcceptLoss starts every partition that has no live replica afresh, removes the
// nodes that held them, and returns how many partitions those were. What a data folder has of one is kept instead.
func (c *Coordinator) AcceptLoss(d *partition.Draft) (Accepted, error) {
	if d.Eligible() == 0 {
		return Accepted{}, errors.New("no node can take partitions")
	}
	for _, member := range d.Members {
		if _, heard := c.heard[member.ID]; !heard && !member.Down {
			return Accepted{}, ErrTooSoon
		}
	}
	c.inherit(d, true)
	var lost []int
	for number := range d.Partitions {
		if d.Live(&d.Partitions[number]) == 0 {
			lost = append(lost, number)
			for _, id := range slices.Clone(d.Partitions[number].Replicas) {
				d.RemoveMember(id)
			}
		}
	}
	placement.Bear(d, lost)
	return Accepted{Emptied: len(lost)}, nil
}

// Refound returns a map for a new quorum to start from, made of the newest that survives the old one.
func Refound(newest *partition.Map, founder partition.NodeID) *partition.Map {
	return newEra(newest, founder).Map
}

func newEra(newest *partition.Map, founder partition.NodeID) *partition.Draft {
	d := newest.NewEra(founder)
	for number := range d.Partitions {
		// Versions that were lost may have had other epochs and learners.
		p := d.Edit(number)
		p.Epoch, p.Learner, p.Since, p.Leaver, p.Successor = d.Version, 0, 0, 0, 0
	}
	return d
}

// Accepted is what accepting a loss has done.
type Accepted struct {
	// Emptied counts the partitions of which no node had a copy.
	Emptied int
	// Fallbacks has the partitions that now are as one node had them, by that node.
	Fallbacks map[partition.NodeID][]uint32
}

// SetReplicas changes how many replicas each partition should have.
func SetReplicas(d *partition.Draft, count int) error {
	if count < 1 || count > partition.MaxReplicas {
		return fmt.Errorf("a partition can have 1 to %d replicas, not %d", partition.MaxReplicas, count)
	}
	d.SetReplicas(count, false)
	return nil
}
