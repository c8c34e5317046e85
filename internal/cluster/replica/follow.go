package replica

import (
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/planted"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// Follow runs a primary's update. Its value is in room, which is the store's if Follow succeeds, or else
// in the request. A store that syncs must be flushed before the primary hears of success.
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
	isNew := r.Epoch != s.epoch || r.Sequence != s.sequence
	accepted := n.obey(number, r.Epoch, r.Sequence) && s.holding.Load() || planted.OldEpoch && r.Epoch < n.Map().Partitions[number].Epoch
	if !accepted {
		return wire.ErrMoved
	}
	// A write or a copy follows only a round that is complete.
	if isNew && (r.Round == wire.RoundWrite || r.Round == wire.RoundCopy) {
		s.unsettled = s.unsettled[:0]
	}
	if r.Round != wire.RoundCopy {
		s.remember(r.Key)
	}
	if c.Old, err = n.store.Stat(w, r.Key); err != nil {
		return err
	} else if r.Round == wire.RoundProbe && c.Info.Generation != (kvstore.Generation{}) {
		if c.Old.Generation != c.Info.Generation {
			return kvstore.ErrConflict
		}
		return nil
	} else if err := n.store.Admit(w, c, false); err != nil {
		return err
	}
	if r.Round != wire.RoundCopy {
		n.note(number)
	}
	n.noteExpiry(&c.Info)
	n.store.Apply(c)
	return nil
}

// obey reports whether a message is the latest of the partition's primary, and if so
// refuses earlier ones from now on. It needs the share's lock.
func (n *Node) obey(number int, epoch, sequence uint64) bool {
	p, s := n.align(number), &n.shares[number]
	if epoch != p.Epoch || p.Primary() == n.id || !p.Involves(n.id) {
		if epoch >= p.Epoch {
			n.world.Renew() // the primary may know of a newer map
		}
		return false
	}
	if epoch == s.epoch && sequence < s.sequence {
		return false
	}
	s.epoch, s.sequence = epoch, sequence
	return true
}

// Answer runs a primary's claims.
func (n *Node) Answer(request *peer.ClaimRequest) *peer.ClaimResponse {
	// A learner that ran out of room would only have crowded out its own clients' writes.
	_, free := n.store.Room()
	response := new(peer.ClaimResponse)
	for _, claim := range request.GetClaims() {
		response.Answers = append(response.Answers, n.answer(claim.GetMark(), request.GetSequence(), free > 0))
	}
	return response
}

func (n *Node) answer(claim *peer.Mark, sequence uint64, fits bool) *peer.Answer {
	answer, number := new(peer.Answer), int(claim.GetPartition())
	if m := n.Map(); m == nil || number >= len(m.Partitions) || !n.shares[number].lock.TryLock() {
		return answer
	}
	s := &n.shares[number]
	defer s.lock.Unlock()
	repeated := s.epoch == claim.GetEpoch() && s.sequence == sequence
	if !n.obey(number, claim.GetEpoch(), sequence) {
		return answer
	}
	if claim.GetSince() == 0 {
		answer.Accepted = s.holding.Load()
		for _, key := range s.unsettled {
			answer.Unsettled = append(answer.Unsettled, &peer.Unsettled{Key: []byte(key)})
		}
		return answer
	}
	// With an older map than the primary's, the node might yet see one that has it drop what it learns.
	if p := n.align(number); p.Learner != n.id || p.Since != claim.GetSince() || n.mayInherit(p) {
		n.world.Renew()
		return answer
	}
	// If it has keys from before, the sweep removes them and the primary asks again.
	answer.Accepted = repeated && s.holding.Load() || fits && n.isEmpty(number)
	s.holding.Store(answer.Accepted)
	s.damaged.Store(false)
	s.newborn, s.unsettled = false, nil
	n.note(number)
	return answer
}

// Sweep removes the keys of partitions that the node no longer holds. It reports
// whether there were any; then call it again.
func (n *Node) Sweep(ctx context.Context) (found bool) {
	m := n.Map()
	if m == nil {
		return false
	}
	unwanted := make([]bool, len(m.Partitions))
	for number := range m.Partitions {
		p, s := &m.Partitions[number], &n.shares[number]
		if !p.Involves(n.id) && !n.mayInherit(p) || !s.holding.Load() || s.born.Load() != p.Born {
			count, _ := n.store.Partition(number)
			unwanted[number] = count.Keys > 0
			found = found || unwanted[number]
		}
	}
	if found {
		// What the disk does not yield now is tried again.
		_ = n.store.Walk(ctx, func(key string) bool { return unwanted[m.Of(key)] }, func(page []kvstore.Entry) bool {
			return !slices.ContainsFunc(page, func(e kvstore.Entry) bool { return n.discard(ctx, m.Of(e.Key), e.Key) != nil })
		})
	}
	return found
}

func (n *Node) discard(ctx context.Context, number int, key string) (err error) {
	s := &n.shares[number]
	if !s.lock.TryLock() {
		return nil
	}
	defer s.lock.Unlock()
	if n.align(number); s.holding.Load() {
		return nil
	}
	c, w := tier.Change{Key: key}, tier.Patiently(ctx)
	if c.Old, err = n.store.Stat(w, key); err == nil {
		err = n.store.Admit(w, &c, false)
	}
	if err == nil {
		n.store.Apply(&c)
	}
	return err
}
