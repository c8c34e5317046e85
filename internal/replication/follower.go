package replication

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// Follower handles the messages of primaries, for the partitions of which the node is a backup or the learner.
//
// A follower applies a mutation as soon as it arrives, and there is no commit message. That is safe because no client
// reads a follower. The follower remembers the keys of the latest round as unsettled, and the next round proves that
// the primary has finished with them. If the primary changes first, the new one asks for those keys and repairs them.
type Follower struct {
	*nodeState
	evictor *Evictor
	// replicasFit is what the latest grant said: the leader estimates that all missing replicas fit in the cluster.
	replicasFit atomic.Bool
}

// HandleReplicate applies a primary's mutation. A large value has been uploaded into a reservation, which becomes the
// store's if the call succeeds. Otherwise uploaded is nil, and any value is in the request. The caller must call
// [Replicator.PrepareAck] before it tells the primary of success.
func (f *Follower) HandleReplicate(w store.Wait, r *request.Replicate, uploaded *store.Reservation) (err error) {
	m := f.Map()
	if m == nil {
		return request.ErrMoved
	}
	c := store.Change{Mutation: r.Mutation}
	if uploaded != nil {
		c.SetValue(*uploaded, r.Info.Size)
	} else if !r.IsDelete() && r.Round != request.RoundProbe {
		// This may evict, so it comes before the partition's lock.
		c.Reservation, err = f.store.Reserve(w, r.Key, uint64(len(r.Value)), r.Info.Meta)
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
	// If the store is over a limit, make room with the partition's lock released, and try again.
	for tries := 0; ; tries++ {
		err = f.apply(w, &f.partitions[m.PartitionOf(r.Key)], r, &c)
		limit, overLimit := errors.AsType[*store.LimitError](err)
		if !overLimit || tries == maxEvictionTries {
			return err
		}
		if !w.Allowed() {
			return store.ErrWouldWait
		}
		if freed, refusal := f.evictor.reclaimUnder(w, limit); freed == 0 {
			return cmp.Or(refusal, err)
		}
	}
}

// apply makes one try at a mutation, whose value is in c. It takes the partition's lock. A probe changes no key, and fails
// with [kvstore.ErrConflict] if the follower needs the value.
func (f *Follower) apply(w store.Wait, s *partitionState, r *request.Replicate, c *store.Change) (err error) {
	// The primary tries again. See the package comment for why a follower never waits here.
	if !s.lock.TryLock() {
		return request.ErrMoved
	}
	defer s.lock.Unlock()
	round := position{r.Epoch, r.Sequence}
	isNewRound := round != s.fence
	accepted := s.acceptEpoch(round) && s.persisted.HasCopy
	if !accepted {
		return request.ErrMoved
	}
	if request.IsUnreplicated(r.Info.Generation) {
		// Until its own map makes the node the successor, and its surplus is gone, it would drop the value again.
		if f.Map().Partitions[s.number].Successor != f.id {
			f.env.RenewLeaseSoon()
			return request.ErrMoved
		}
		if s.hasSurplus() {
			return request.ErrMoved
		}
		s.trackHolding(r.Info.Generation)
	}
	// A primary sends writes or backfill only when all its earlier rounds are settled. A repair proves no such thing.
	if isNewRound && (r.Round == request.RoundWrite || r.Round == request.RoundBackfill) {
		s.unsettled = s.unsettled[:0]
	}
	c.Old, err = f.store.Stat(w, r.Key)
	if err != nil {
		s.checkDamage(err)
		return err
	}

	// Decide whether the key changes. readable is whether this node has a value that is not damaged.
	mark, wasLost := s.lostKey(r.Key)
	readable := c.Old.Exists() && (!wasLost || mark.generation != c.Old.Generation)
	// A follower may well have the write that the primary has lost. It keeps it, and the primary will fetch it.
	hasLostWrite := r.Repair.IsLost && readable && c.Old.Generation == r.Repair.Lost
	probes := r.Round == request.RoundProbe
	if probes && !hasLostWrite && (c.Old.Exists() && !readable || c.Old.Generation != c.Info.Generation) {
		return kvstore.ErrConflict
	}
	changesKey := !probes && !hasLostWrite
	if changesKey {
		if err := f.store.Admit(w, c, false); err != nil {
			return err
		}
	}

	// Nothing can fail from here on.
	isLost := r.Repair.IsLost && !hasLostWrite
	c.Notes = s.clearLostNotes(r.Key)
	if isLost {
		c.Notes = setLostNotes(r.Key, r.Repair.Lost)
		s.setLost(r.Key, lostKey{generation: r.Repair.Lost})
		f.env.RecoverKeysSoon()
	}
	// A backfill's round copies an old write. It does not advance the position, and leaves no key unsettled.
	if r.Round != request.RoundBackfill {
		s.setSynced(f.Map().Replicas == 1 && !s.persisted.Backfilling, &f.followerBarrier)
		s.addUnsettled(r.Key, r.WriteID)
		c.Notes = s.recordMutation(r, c.Notes)
	}
	if changesKey {
		f.trackExpiry(&c.Info)
		f.store.Apply(c)
		if r.Priority != (block.Priority{}) {
			f.store.Blocks().Use(block.Namespace(r.Key), []request.BlockUse{{ID: block.IDOf(r.Key), Priority: r.Priority}})
		}
	} else {
		f.writeNotes(c.Notes)
		c.Reservation.Abort()
	}
	if !isLost {
		s.clearLost(r.Key)
	}
	// No intent stands for a mark that is set or removed, so that is synced. A backfill ends with a flush anyway.
	if (isLost || wasLost || s.persisted.Synced) && r.Round != request.RoundBackfill {
		f.followerBarrier.raise()
	}
	return nil
}

// claimState is what the claims of one request share.
type claimState struct {
	sequence uint64
	// free is the room that is left for further partitions, and headroom the part of it that is kept for clients' writes.
	free, headroom int64
	// keyBytes counts the bytes of the lost keys that the response names.
	keyBytes int
	// begun has the partitions whose backfills the request begins.
	begun map[uint32]bool
	// asBackup is set if some claim was part of a takeover.
	asBackup bool
}

// HandleClaim answers a primary's claims. Each begins a takeover, if this node is a backup, or a backfill, if it is the
// learner. The primary repeats a claim that is not accepted.
func (f *Follower) HandleClaim(ctx context.Context, req *peer.ClaimRequest) (*peer.ClaimResponse, error) {
	if f.Map() == nil {
		return nil, request.ErrMoved
	}
	used, free := f.store.SpaceUsage()
	state := &claimState{sequence: req.GetSequence(), free: free, headroom: (used + free) / 32, begun: map[uint32]bool{}}
	response := new(peer.ClaimResponse)
	for _, claim := range req.GetClaims() {
		response.Results = append(response.Results, f.answerClaim(state, claim))
	}
	if len(state.begun) > 0 {
		// Some results may be of writes that no replica has. The backfill ends by sending the right ones.
		f.results.clear(state.begun, f.writeNotes)
	}
	// Nobody counts on a learner yet, so only a backup waits for its disk.
	if state.asBackup {
		if err := f.prepareNewEpoch(ctx); err != nil {
			return nil, err
		}
	}
	return response, nil
}

// answerClaim fences one partition at the claim's position. A backup then answers with its unsettled keys.
func (f *Follower) answerClaim(state *claimState, claim *peer.Claim) *peer.ClaimResult {
	target, result := claim.GetTarget(), new(peer.ClaimResult)
	number := int(target.GetPartition())
	if number >= len(f.partitions) || !f.partitions[number].lock.TryLock() {
		return result
	}
	s := &f.partitions[number]
	defer s.lock.Unlock()
	isNewEpoch := s.fence.Epoch != target.GetEpoch()
	if accepted := s.acceptEpoch(position{target.GetEpoch(), state.sequence}); !accepted {
		return result
	}
	if target.GetLearnerSince() != 0 {
		return f.beginBackfill(state, s, claim)
	}
	s.setSynced(standsAlone(f.Map(), number), &f.followerBarrier)
	// A primary that takes its own epoch over anew still has the values that it has sent its successor.
	if isNewEpoch {
		s.markSurplus()
	}
	state.asBackup, result.Accepted = true, s.persisted.HasCopy
	for _, u := range s.unsettled {
		write := &peer.WriteID{Lane: u.write.Lane, Call: u.write.Call, Index: u.write.Index}
		result.Unsettled = append(result.Unsettled, &peer.Unsettled{Key: []byte(u.key), Write: write})
	}
	return result
}
