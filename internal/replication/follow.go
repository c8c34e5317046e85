package replication

import (
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// HandleReplicate runs a primary's update. Its value is in room, which is the store's if Follow succeeds, or else
// in the request. [Replicator.PrepareAck] comes before the primary hears of success.
func (n *Replicator) HandleReplicate(w store.Wait, r *request.Replicate, room *store.Reservation) (err error) {
	m := n.Map()
	if m == nil {
		return request.ErrMoved
	}
	c := store.Change{Mutation: r.Mutation}
	if room != nil {
		c.SetValue(*room, r.Info.Size)
	} else if !r.IsDelete() && r.Round != request.RoundProbe {
		// This may evict, so it comes before the lock.
		c.Reservation, err = n.store.Reserve(w, r.Key, uint64(len(r.Value)), r.Info.Meta)
		if err != nil {
			return err
		}
		c.SetValue(c.Reservation, int64(copy(c.Reservation.Value, r.Value)))
		defer func() {
			if err != nil {
				c.Reservation.Abort()
			}
		}()
	}
	for tries := 0; ; tries++ {
		err = n.follow(w, m.PartitionOf(r.Key), r, &c)
		if excess, isExcess := errors.AsType[*store.LimitError](err); !isExcess || tries == maxEvictions {
			return err
		} else if !w.Allowed() {
			return store.ErrWouldWait
		} else if !n.relieve(w, excess) {
			return err
		}
	}
}

func (n *Replicator) follow(w store.Wait, number int, r *request.Replicate, c *store.Change) (err error) {
	s := &n.shares[number]
	if !s.lock.TryLock() {
		return request.ErrMoved
	}
	defer s.lock.Unlock()
	round := position{r.Epoch, r.Sequence}
	isNew := round != s.fence
	accepted := n.obey(number, round) && s.copy.Holding
	if !accepted {
		return request.ErrMoved
	}
	// A write or a copy follows only a round that is complete.
	if isNew && (r.Round == request.RoundWrite || r.Round == request.RoundBackfill) {
		s.unsettled = s.unsettled[:0]
	}
	if c.Old, err = n.store.Stat(w, r.Key); err != nil {
		n.noteDamage(number, err)
		return err
	}
	repair := &r.Repair
	mark, marked := s.lostKey(r.Key)
	readable := c.Old.Exists() && (!marked || mark.generation != c.Old.Generation)
	// A follower may well have the write that the primary has lost. The primary will then fetch it.
	hasLostWrite := repair.IsLost && readable && c.Old.Generation == repair.Lost
	probes := r.Round == request.RoundProbe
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
		c.Notes = []store.Note{lostNote(r.Key, repair.Lost)}
		n.setLost(number, r.Key, lostKey{generation: repair.Lost})
		n.env.RecoverKeysSoon()
	}
	if r.Round != request.RoundBackfill {
		n.noteRound(number, r, &c.Notes)
	}
	if changes {
		n.noteExpiry(&c.Info)
		n.store.Apply(c)
	} else {
		n.note(c.Notes)
		c.Reservation.Abort()
	}
	if !lacks {
		n.clearLost(number, r.Key)
	}
	// No intent stands for a mark that is set or removed. A learner is flushed before it counts.
	if (lacks || marked || s.copy.Synced) && r.Round != request.RoundBackfill {
		n.beforeFollows.require()
	}
	return nil
}

// noteRound records a follower's part in a round of writes or repairs. It needs the share's lock.
func (n *Replicator) noteRound(number int, r *request.Replicate, notes *[]store.Note) {
	repair := &r.Repair
	s := &n.shares[number]
	n.setSynced(number, n.Map().Replicas == 1 && !s.copy.CatchingUp, &n.beforeFollows)
	s.advance(position{r.Epoch, r.Sequence})
	s.remember(r.Key, r.WriteID)
	generation := r.Info.Generation
	if repair.IsLost {
		generation = repair.Lost
	}
	if repair.Undo.Lane != 0 {
		n.results.undo(repair.Undo, n.resultNotes(notes))
	}
	n.results.record(r.WriteID, number, generation, n.resultNotes(notes))
	if n.notesWrites() {
		*notes = n.copyNotes(number, *notes)
	}
}

// obey reports whether a message is the latest of the partition's primary, and if so
// refuses earlier ones from now on. It needs the share's lock.
func (n *Replicator) obey(number int, message position) bool {
	p, s := n.align(number), &n.shares[number]
	if message.Epoch != p.Epoch || p.Primary() == n.id || !p.Involves(n.id) {
		if message.Epoch >= p.Epoch {
			n.env.RenewLeaseSoon() // the primary may know of a newer map
		}
		return false
	}
	if message.before(s.fence) {
		return false
	}
	s.fence = message
	return true
}
