package replication

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// maxAnswerBytes is about the most that a learner says of its lost keys at once. It refuses further claims, which come again.
const maxAnswerBytes = 1 << 20

// answering is the state of one request of claims.
type answering struct {
	sequence uint64
	// free is the room that is left for further partitions, and reserve the part of it that is for clients' writes.
	free, reserve int64
	bytes         int
	// begun has the partitions whose lessons the request begins.
	begun clustermap.Set
	// asBackup is set if it has a claim of a new primary. Nobody counts on a learner yet, so its notes are not urgent.
	asBackup bool
}

// HandleClaim runs a primary's claims.
func (n *Replicator) HandleClaim(ctx context.Context, req *peer.ClaimRequest) (*peer.ClaimResponse, error) {
	m := n.Map()
	if m == nil {
		return nil, request.ErrMoved
	}
	used, free := n.store.SpaceUsage()
	a := &answering{sequence: req.GetSequence(), free: free, reserve: (used + free) / 32}
	response := new(peer.ClaimResponse)
	for _, claim := range req.GetClaims() {
		response.Results = append(response.Results, n.answer(a, claim))
	}
	if a.begun != nil {
		// Some may be of writes that no replica has. The lessons end with the right ones.
		var notes []store.Note
		n.results.clear(a.begun, n.resultNotes(&notes))
		n.note(notes)
	}
	if !a.asBackup {
		return response, nil
	}
	if err := n.secureForEpoch(ctx); err != nil {
		return nil, err
	}
	return response, nil
}

func (n *Replicator) answer(a *answering, claim *peer.Claim) *peer.ClaimResult {
	mark := claim.GetTarget()
	number := int(mark.GetPartition())
	if number >= len(n.shares) || !n.shares[number].lock.TryLock() {
		return new(peer.ClaimResult)
	}
	s := &n.shares[number]
	defer s.lock.Unlock()
	if !n.obey(number, position{mark.GetEpoch(), a.sequence}) {
		return new(peer.ClaimResult)
	}
	if mark.GetLearnerSince() != 0 {
		return n.answerAsLearner(a, claim)
	}
	n.setSynced(number, standsAlone(n.Map(), number), &n.beforeFollows)
	a.asBackup = true
	answer := &peer.ClaimResult{Accepted: s.copy.Holding}
	for _, u := range s.unsettled {
		write := &peer.WriteID{Lane: u.write.Lane, Call: u.write.Call, Index: u.write.Index}
		answer.Unsettled = append(answer.Unsettled, &peer.Unsettled{Key: []byte(u.key), Write: write})
	}
	return answer
}

// answerAsLearner begins a lesson with whatever the node has of the partition. It needs the share's lock.
func (n *Replicator) answerAsLearner(a *answering, claim *peer.Claim) *peer.ClaimResult {
	number := int(claim.GetTarget().GetPartition())
	m, s := n.Map(), &n.shares[number]
	p := &m.Partitions[number]
	// With an older map than the primary's, the node might yet see one that has it drop what it learns.
	if p.Learner != n.id || p.LearnerSince != claim.GetTarget().GetLearnerSince() || n.mayInherit(m, p) {
		n.env.RenewLeaseSoon()
		return new(peer.ClaimResult)
	}
	if s.damaged.Load() {
		return new(peer.ClaimResult) // keys that cannot be listed cannot be compared
	}
	count, counted := n.store.Counts().Partition(number)
	if repeated := s.claimed == s.fence && s.copy.Holding; !repeated {
		if a.bytes > maxAnswerBytes || !n.setRoomAside(a, m, number, int64(claim.GetBytes())-roomOf(count)) {
			return new(peer.ClaimResult)
		}
		state := s.copy
		state.Applied = position{claim.GetApplied().GetEpoch(), claim.GetApplied().GetSequence()}
		state.Holding, state.Newborn, state.CatchingUp, state.Synced = true, false, true, false
		s.claimed, s.unsettled = s.fence, nil
		n.setCopy(number, state)
		if a.begun == nil {
			a.begun = clustermap.NewSet(len(m.Partitions))
		}
		a.begun.Add(number)
	}
	answer := &peer.ClaimResult{Accepted: true}
	if counted {
		answer.Digest = &count.Digest
	}
	for _, key := range s.lostInOrder() {
		answer.Unsettled = append(answer.Unsettled, &peer.Unsettled{Key: []byte(key)})
		a.bytes += len(key)
	}
	return answer
}

// roomOf returns about what keys take in a node.
func roomOf(c store.Count) int64 { return c.Bytes + c.Keys*recordOverhead }

// setRoomAside reports whether the node has room for so many more bytes of a partition. A learner that ran out would
// only have crowded out its own clients' writes, so it keeps a reserve for them. It gives that up during a repair
// that can then finish, as onto the node that replaces a dead one in a full cluster, or if it is back with a missing replica.
func (n *Replicator) setRoomAside(a *answering, m *clustermap.Map, number int, bytes int64) bool {
	reserve := a.reserve
	heals := m.Live(&m.Partitions[number]) < m.Replicas
	if n.replicasFit.Load() || heals && n.shares[number].copy.WasWhole {
		reserve = 0
	}
	if bytes > 0 && bytes > a.free-reserve {
		return false
	}
	a.free -= max(bytes, 0)
	return true
}

var errLessonOver = errors.New("the lesson is over")

// HandleFinishBackfill runs a primary's request of that name. The node must be flushed before its copies count as replicas.
func (n *Replicator) HandleFinishBackfill(req *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error) {
	if n.Map() == nil {
		return nil, request.ErrMoved
	}
	var notes []store.Note
	n.results.merge(req.GetResults(), n.resultNotes(&notes))
	n.note(notes)
	for _, mark := range req.GetComplete() {
		if !n.completeCopy(int(mark.GetPartition()), position{mark.GetEpoch(), req.GetSequence()}) {
			return nil, errLessonOver
		}
	}
	return new(peer.FinishBackfillResponse), nil
}

// completeCopy reports whether the lesson that a claim began is still the copy's latest.
func (n *Replicator) completeCopy(number int, claim position) bool {
	if number >= len(n.shares) {
		return false
	}
	s := &n.shares[number]
	s.lock.Lock()
	defer s.lock.Unlock()
	if s.claimed != claim || !s.copy.Holding {
		return false
	}
	state := s.copy
	state.complete()
	n.setCopy(number, state)
	n.setSynced(number, n.Map().Replicas == 1, &n.beforeFollows)
	return true
}
