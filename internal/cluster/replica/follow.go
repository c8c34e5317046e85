package replica

import (
	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/planted"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// Follow runs a primary's update. Its value is in room, which Follow uses up, or else in the request.
func (n *Node) Follow(r *wire.Request, room *engine.Reservation) error {
	defer func() {
		if room != nil {
			n.engine.Abort(room)
		}
	}()
	m := n.Map()
	if m == nil {
		return wire.ErrMoved
	}
	number := m.Of(r.Key)
	s := &n.shares[number]
	if !s.lock.TryLock() {
		return wire.ErrMoved
	}
	defer s.lock.Unlock()
	isNew := r.Epoch != s.epoch || r.Sequence != s.sequence
	accepted := n.obey(number, r.Epoch, r.Sequence) && s.holding.Load() || planted.OldEpoch && r.Epoch < m.Partitions[number].Epoch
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
	switch generation := r.Write.Generation; {
	case generation == kvstore.Generation{}:
		s.count(n.engine.Delete(r.Key))
	case room != nil:
		s.count(n.engine.Commit(room, r.Size, generation))
		room = nil
	case r.Round == wire.RoundProbe:
		if n.engine.Generation(r.Key) != generation {
			return kvstore.ErrConflict
		}
	default:
		made, err := n.engine.Reserve(r.Key, uint64(len(r.Data)), r.Write.Meta)
		if err != nil {
			return err
		}
		s.count(n.engine.Commit(&made, uint64(copy(made.Value, r.Data)), generation))
	}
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
	pool := n.engine.Stats().Pool
	// A learner that ran out of room would only have crowded out its own clients' writes.
	fits := request.GetBytes() == 0 || pool.Used+min(request.GetBytes(), pool.Capacity) < pool.Capacity-pool.Capacity/32
	response := new(peer.ClaimResponse)
	for _, claim := range request.GetClaims() {
		response.Answers = append(response.Answers, n.answer(claim, request.GetSequence(), fits))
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
			answer.Unsettled = append(answer.Unsettled, []byte(key))
		}
		return answer
	}
	// With an older map than the primary's, the node might yet see one that has it drop what it learns.
	if p := n.align(number); p.Learner != n.id || p.Since != claim.GetSince() {
		n.world.Renew()
		return answer
	}
	// If it has keys from before, the sweep removes them and the primary asks again.
	answer.Accepted = repeated && s.holding.Load() || fits && s.keys.Load() == 0
	s.holding.Store(answer.Accepted)
	s.newborn, s.unsettled = false, nil
	return answer
}

// Sweep removes the keys of partitions that the node no longer holds. It reports
// whether there were any; then call it again.
func (n *Node) Sweep() (found bool) {
	m := n.Map()
	if m == nil {
		return false
	}
	unwanted := make([]bool, len(m.Partitions))
	for number := range m.Partitions {
		p, s := &m.Partitions[number], &n.shares[number]
		unwanted[number] = s.keys.Load() > 0 && (!p.Involves(n.id) || !s.holding.Load() || s.born.Load() != p.Born)
		found = found || unwanted[number]
	}
	if found {
		for keys := range n.engine.Pages(func(key string) bool { return unwanted[m.Of(key)] }) {
			for _, entry := range keys {
				n.discard(m.Of(entry.Key), entry.Key)
			}
		}
	}
	return found
}

func (n *Node) discard(number int, key string) {
	if s := &n.shares[number]; s.lock.TryLock() {
		defer s.lock.Unlock()
		if n.align(number); !s.holding.Load() {
			s.count(n.engine.Delete(key))
		}
	}
}
