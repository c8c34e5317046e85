package replica

import (
	"errors"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/planted"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// Follow runs a primary's update. Its value is in room, which is the store's if Follow succeeds, or else
// in the request. [Node.Secure] comes before the primary hears of success.
func (n *Node) Follow(w tier.Wait, r *wire.Request, room *engine.Reservation) (err error) {
	m := n.Map()
	if m == nil {
		return wire.ErrMoved
	}
	c := tier.Change{Key: r.Key, Info: kvstore.Info{
		Size: int64(r.Size), Generation: r.Write.Generation, Expires: plan.TimeOf(r.Expires), Pinned: r.Write.Pinned,
	}}
	if room != nil {
		c.Room = *room
	} else if c.Info.Generation != (kvstore.Generation{}) && r.Round != wire.RoundProbe {
		// This may evict, so it comes before the lock.
		if c.Room, err = n.store.Reserve(w, r.Key, uint64(len(r.Data)), r.Write.Meta); err != nil {
			return err
		}
		c.Info.Size = int64(copy(c.Room.Value, r.Data))
		defer func() {
			if err != nil {
				n.store.Engine().Abort(&c.Room)
			}
		}()
	}
	for tries := 0; ; tries++ {
		err = n.follow(w, m.Of(r.Key), r, &c)
		if excess, isExcess := errors.AsType[*tier.Excess](err); !isExcess || tries == maxEvictions {
			return err
		} else if !w.Allowed() {
			return tier.ErrWouldWait
		} else if !n.relieve(w, excess) {
			return err
		}
	}
}

func (n *Node) follow(w tier.Wait, number int, r *wire.Request, c *tier.Change) (err error) {
	s := &n.shares[number]
	if !s.lock.TryLock() {
		return wire.ErrMoved
	}
	defer s.lock.Unlock()
	round := position{r.Epoch, r.Sequence}
	isNew := round != s.fence
	accepted := n.obey(number, round) && s.copy.Holding || planted.OldEpoch && r.Epoch < n.Map().Partitions[number].Epoch
	if !accepted {
		return wire.ErrMoved
	}
	// A write or a copy follows only a round that is complete.
	if isNew && (r.Round == wire.RoundWrite || r.Round == wire.RoundCopy) {
		s.unsettled = s.unsettled[:0]
	}
	if c.Old, err = n.store.Stat(w, r.Key); err != nil {
		n.noteDamage(number, err)
		return err
	}
	var repair wire.Repair
	if r.Repair != nil {
		repair = *r.Repair
	}
	mark, marked := s.lostKey(r.Key)
	readable := c.Old.Exists() && (!marked || mark.generation != c.Old.Generation)
	// A follower may well have the write that the primary has lost. The primary will then fetch it.
	hasLostWrite := repair.IsLost && readable && c.Old.Generation == repair.Lost
	probes := r.Round == wire.RoundProbe
	if probes && !hasLostWrite && (c.Old.Exists() && !readable || c.Old.Generation != c.Info.Generation) {
		return kvstore.ErrConflict
	}
	changes := !probes && !hasLostWrite
	if changes {
		if err := n.store.Admit(w, c, false); err != nil {
			return err
		}
	}

	lacks := repair.IsLost && !hasLostWrite
	c.Notes = s.unmarkingNotes(r.Key)
	if lacks {
		c.Notes = []tier.Note{lostNote(r.Key, repair.Lost)}
		n.setLost(number, r.Key, lostKey{generation: repair.Lost})
		n.world.WakeHealer()
	}
	if r.Round != wire.RoundCopy {
		n.noteRound(number, r, repair, &c.Notes)
	}
	if changes {
		n.noteExpiry(&c.Info)
		n.store.Apply(c)
	} else {
		n.note(c.Notes)
		n.abortUnused(c)
	}
	if !lacks {
		n.clearLost(number, r.Key)
	}
	// No intent stands for a mark that is set or removed. A learner is flushed before it counts.
	if (lacks || marked || s.copy.Synced) && r.Round != wire.RoundCopy {
		n.beforeFollows.require()
	}
	return nil
}

// noteRound records a follower's part in a round of writes or repairs. It needs the share's lock.
func (n *Node) noteRound(number int, r *wire.Request, repair wire.Repair, notes *[]tier.Note) {
	s := &n.shares[number]
	n.setSynced(number, n.Map().Replicas == 1 && !s.copy.CatchingUp, &n.beforeFollows)
	s.advance(position{r.Epoch, r.Sequence})
	s.remember(r.Key, r.Stamp.WriteID)
	generation := r.Write.Generation
	if repair.IsLost {
		generation = repair.Lost
	}
	if repair.Undo.Lane != 0 {
		n.results.undo(repair.Undo, n.resultNotes(notes))
	}
	n.results.record(r.Stamp.WriteID, number, generation, n.resultNotes(notes))
	if n.notesWrites() {
		*notes = n.copyNotes(number, *notes)
	}
}

// abortUnused frees the room of an update that has succeeded without a change.
func (n *Node) abortUnused(c *tier.Change) {
	if c.Room.ValueAddr != 0 {
		n.store.Engine().Abort(&c.Room)
	}
}

// obey reports whether a message is the latest of the partition's primary, and if so
// refuses earlier ones from now on. It needs the share's lock.
func (n *Node) obey(number int, message position) bool {
	p, s := n.align(number), &n.shares[number]
	if message.Epoch != p.Epoch || p.Primary() == n.id || !p.Involves(n.id) {
		if message.Epoch >= p.Epoch {
			n.world.Renew() // the primary may know of a newer map
		}
		return false
	}
	if message.before(s.fence) {
		return false
	}
	s.fence = message
	return true
}
