package coordinator

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// This file has one function for each admin command. The leader calls them between steps, and several commands may
// share a draft. So each makes all its checks first, and leaves the draft unchanged if it returns an error.

// ErrTooSoon means that the leader cannot decide on a command until every node that is up has reported again. The
// caller should repeat the command.
var ErrTooSoon = errors.New("the leader has not heard from every node yet")

// Drain starts moving all partitions off a node, if the other nodes have room for them. With draining false it
// cancels that, and the node may be given partitions again.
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
		if fresh := c.pollFreshReports(d.Map, id); !fresh {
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

// Remove takes a node that is drained or down out of the cluster. It refuses if that could lose data.
func (c *Coordinator) Remove(d *clustermap.Draft, id clustermap.NodeID) error {
	known := d.Member(id)
	switch {
	case known == nil:
		return nil
	case known.Down && slices.ContainsFunc(d.Partitions, func(p clustermap.Partition) bool { return p.Has(id) }):
		return fmt.Errorf("%s may have the last copy of some keys; if it is gone for good, use `rdram accept-loss`", known.Address)
	case known.Down:
		c.remove(d, id)
	case !known.Draining || d.HasPartitionsOn(id):
		return fmt.Errorf("%s is in use; first run `rdram drain` on it", known.Address)
	default:
		// The node may be a voter. removeDeparted takes it out once it has lost its vote.
		member := *known
		member.Leaving = true
		d.SetMember(member)
	}
	return nil
}

// AcceptedLoss is the result of [Coordinator.AcceptLoss].
type AcceptedLoss struct {
	// Emptied counts the partitions that were started empty, because no node had a copy.
	Emptied int
	// Fallbacks lists, for each node, the partitions that are now served from its possibly outdated copy.
	Fallbacks map[clustermap.NodeID][]uint32
}

// AcceptLoss brings every partition that has no live replica back into service, at the risk of losing acknowledged
// writes. The partition goes to the node with the best copy of it, or starts empty if there is no copy. Its former
// replicas are removed from the cluster. Single lost keys stay lost until [Coordinator.GiveUpKeys].
func (c *Coordinator) AcceptLoss(d *clustermap.Draft) (AcceptedLoss, error) {
	if d.Eligible() == 0 {
		return AcceptedLoss{}, errors.New("no node can take partitions")
	}
	unserved := partitionsWhere(d.Map, func(p *clustermap.Partition) bool { return d.Live(p) == 0 })
	// A node that does not know yet that a partition is unserved may still drop or change the copy that it reported.
	isBehind := func(id clustermap.NodeID) bool {
		return c.ended[id] || len(unserved) > 0 && c.latest[id].GetVersion() < c.lastDownVersion
	}
	if !c.latest.includeAll(d.Map) || anyUp(d.Map, isBehind) {
		return AcceptedLoss{}, ErrTooSoon
	}
	c.recoverPartitions(d) // a proven copy is preferred, since it loses nothing silently
	accepted := AcceptedLoss{Fallbacks: map[clustermap.NodeID][]uint32{}}
	var empty []int
	var gone []clustermap.NodeID
	for _, number := range unserved {
		if d.Live(&d.Partitions[number]) > 0 {
			continue
		}
		gone = append(gone, d.Partitions[number].Replicas...)
		owner := c.latest.bestCopy(d.Map, number)
		if owner == 0 {
			empty = append(empty, number)
			continue
		}
		p := d.Edit(number)
		*p = clustermap.Partition{Epoch: d.Version, CreatedVersion: p.CreatedVersion, ChangedVersion: d.Version, Replicas: []clustermap.NodeID{owner}, Loss: clustermap.LossFound}
		d.RecordLoss()
		accepted.Fallbacks[owner] = append(accepted.Fallbacks[owner], uint32(number))
	}
	slices.Sort(gone)
	for _, id := range slices.Compact(gone) {
		c.remove(d, id)
	}
	placement.InitEmpty(d, empty)
	accepted.Emptied = len(empty)
	return accepted, nil
}

// GiveUpKeys tells every primary to give up the keys whose latest values it has lost.
func (c *Coordinator) GiveUpKeys(d *clustermap.Draft) error {
	// The map may not show every loss yet, but the reports do.
	if !c.latest.includeAll(d.Map) {
		return ErrTooSoon
	}
	for number := range d.Partitions {
		if p := &d.Partitions[number]; p.Loss == clustermap.LossFound || slices.Contains(c.latest[p.Primary()].GetLossy(), uint32(number)) {
			d.Edit(number).Loss = clustermap.LossAccepted
		}
	}
	return nil
}

// SetReplicas sets how many replicas each partition should have. It refuses more than the nodes have room for.
func (c *Coordinator) SetReplicas(d *clustermap.Draft, count int) error {
	if count < 1 || count > clustermap.MaxReplicas {
		return fmt.Errorf("a partition can have 1 to %d replicas, not %d", clustermap.MaxReplicas, count)
	}
	if count > d.Replicas {
		if fresh := c.pollFreshReports(d.Map, noNode); !fresh {
			return ErrTooSoon
		}
		if short := c.replicaShortfall(d.Map, count); short > 0 {
			return fmt.Errorf("%d replicas cannot fit: the nodes lack about %s for them; add a node, or delete keys", count, humanize.IBytes(short))
		}
	}
	d.SetReplicas(count, false)
	return nil
}

// SetPolicy creates or changes the policy of a prefix.
func SetPolicy(d *clustermap.Draft, change *proto.PolicyChange) error {
	if change == nil {
		return errors.New("the command names no policy")
	}
	if count := int(change.GetReplicas()); count > 1 && count != d.Replicas {
		return fmt.Errorf("a prefix has 1 replica or all of the cluster's %d, not %d; `rdram replicas` changes that number", d.Replicas, count)
	}
	changed, err := d.Policies.Changed(change)
	if err != nil {
		return err
	}
	d.SetPolicies(changed)
	return nil
}

// RemovePolicy removes the policy of a prefix. Its keys then fall under the policy of the next shorter prefix.
func RemovePolicy(d *clustermap.Draft, prefix string) error {
	if prefix == "" {
		return errors.New("the empty prefix always has a policy; set it instead")
	}
	i, found := d.Policies.Find(prefix)
	if !found {
		return fmt.Errorf("prefix %.200q has no policy of its own; see `rdram policy`", prefix)
	}
	if d.Policies[i].Backing != "" {
		return clustermap.ErrBacked
	}
	d.SetPolicies(d.Policies.Without(prefix))
	return nil
}
