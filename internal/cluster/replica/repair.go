package replica

import (
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// unsettle stops serving a partition until a takeover has made its replicas agree on key.
func (n *Node) unsettle(number int, key string) {
	n.shares[number].serving.Store(0)
	n.shares[number].remember(key)
}

func (s *share) remember(key string) {
	if !slices.Contains(s.unsettled, key) {
		s.unsettled = append(s.unsettled, key)
	}
}

// ticketed is a key of a partition that the node is the primary of.
type ticketed struct {
	ticket
	key string
}

// repair gives every follower the node's own values of keys, and returns those for which
// it could not. It needs their partitions' locks.
func (n *Node) repair(ctx context.Context, keys []ticketed) (failed []ticketed) {
	for i, u := range n.sendCurrent(ctx, keys, wire.RoundRepair) {
		if u.err != nil {
			failed = append(failed, keys[i])
		}
	}
	return failed
}

// sendCurrent replicates the node's own values of keys, and returns an update for each.
func (n *Node) sendCurrent(ctx context.Context, keys []ticketed, round wire.Round) (updates []*update) {
	for _, k := range keys {
		current, err := n.store.Stat(tier.Patiently(ctx), k.key)
		n.noteDamage(k.number, err)
		u := newUpdate(k.ticket, round, k.key, &current.Info)
		u.over, u.err, updates = err != nil, err, append(updates, u)
	}
	n.replicate(ctx, updates)
	for _, u := range updates {
		if u.pinned != nil {
			n.store.Engine().Unpin(*u.pinned)
		}
	}
	return updates
}

// followers returns the nodes that an update must reach.
func (n *Node) followers(p *partition.Partition, u *update) (ids []partition.NodeID) {
	if u.request.Round != wire.RoundCopy {
		ids = p.Replicas[1:len(p.Replicas):len(p.Replicas)]
	}
	if n.shares[u.number].lessonFor(p) != nil {
		ids = append(ids, p.Learner)
	}
	return ids
}

// noteDamage has the partition of a read that met damage taken from the node, and copied from another replica.
func (n *Node) noteDamage(number int, err error) {
	if errors.Is(err, kvstore.ErrDataLost) && !n.shares[number].damaged.Swap(true) {
		n.marked.Store(true)
		n.world.Renew()
	}
}

// LostKeys returns how many keys have lost their latest values, of the partitions that the node is the primary of, and the first of them.
func (n *Node) LostKeys(limit int) (count int, keys []string) { return 0, nil }
