package replication

import (
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// unsettled is a key in which replicas may differ, and the client's write that may have caused that, if any.
type unsettled struct {
	key   string
	write request.WriteID
}

// unsettle stops serving a partition until a takeover has made its replicas agree on a key. It needs the share's lock.
func (n *Replicator) unsettle(number int, u unsettled) {
	n.shares[number].serving.Store(0)
	n.shares[number].remember(u.key, u.write)
}

// remember adds an unsettled key. The zero write leaves the one that the key has. It needs the share's lock.
func (s *share) remember(key string, write request.WriteID) {
	i := slices.IndexFunc(s.unsettled, func(u unsettled) bool { return u.key == key })
	if i < 0 {
		s.unsettled = append(s.unsettled, unsettled{key, write})
	} else if write.Lane != 0 {
		s.unsettled[i].write = write
	}
}

// ticketed is a key of a partition that the node is the primary of.
type ticketed struct {
	ticket
	unsettled
	// theirs has the write that each backup last applied to the key, if a takeover has asked.
	theirs map[clustermap.NodeID]request.WriteID
}

// repair gives every follower the node's own state of keys, and returns those for which
// it could not. It needs their partitions' locks.
func (n *Replicator) repair(ctx context.Context, keys []ticketed) (failed []ticketed) {
	if len(keys) == 0 {
		return nil
	}
	updates := n.sendCurrent(ctx, keys, request.RoundRepair)
	advanced := map[int]bool{}
	var changed bool
	for i, u := range updates {
		if u.err != nil {
			failed = append(failed, keys[i])
			continue
		}
		changed = changed || len(u.lacking) > 0
		if !advanced[u.number] && len(u.reached) > 0 {
			advanced[u.number] = true
			n.shares[u.number].advance(position{u.epoch, u.request.Sequence})
			n.note(n.copyNotes(u.number, nil))
		}
	}
	// After a crash the node must not seem to be behind a follower that still has what the repair has undone.
	if changed && n.notesWrites() && n.store.Flush(ctx) != nil {
		return keys
	}
	return failed
}

// sendCurrent replicates the node's own state of keys, and returns an update for each.
func (n *Replicator) sendCurrent(ctx context.Context, keys []ticketed, round request.Round) (updates []*update) {
	for _, k := range keys {
		current, err := n.store.Stat(store.NewWait(ctx), k.key)
		n.noteDamage(k.number, err)
		u := newUpdate(k.ticket, round, request.Mutation{Key: k.key, Info: current.Info})
		u.over, u.err = err != nil, err
		if mark, lost := n.shares[k.number].lostKey(k.key); lost {
			u.setLost(mark.generation)
		}
		n.addResults(u, k)
		updates = append(updates, u)
	}
	n.replicate(ctx, updates)
	for _, u := range updates {
		if u.pinned != nil {
			u.pinned.Unpin()
		}
	}
	return updates
}

// setLost has an update say that its key's latest write is lost. It keeps an older value, but not the lost one, which is damaged.
func (u *update) setLost(generation kvstore.Generation) {
	u.request.Repair.IsLost, u.request.Repair.Lost = true, generation
	if u.request.Info.Generation == generation {
		u.request.Info = kvstore.Info{}
	}
}

// addResults has a repair correct the followers' results too: they get that of the
// node's own latest write of the key, and lose those of writes that it has not applied.
func (n *Replicator) addResults(u *update, k ticketed) {
	if n.results.has(k.write) {
		u.request.WriteID = k.write
	} else {
		u.request.Repair.Undo = k.write
	}
	for id, write := range k.theirs {
		if write.Lane == 0 || n.results.has(write) {
			continue
		}
		if u.undo == nil {
			u.undo = map[clustermap.NodeID]request.WriteID{}
		}
		u.undo[id] = write
	}
}

// followers returns the nodes that an update must reach.
func (n *Replicator) followers(p *clustermap.Partition, u *update) (ids []clustermap.NodeID) {
	if u.request.Round != request.RoundBackfill {
		ids = p.Replicas[1:len(p.Replicas):len(p.Replicas)]
	}
	if n.shares[u.number].lessonFor(p) != nil {
		ids = append(ids, p.Learner)
	}
	return ids
}
