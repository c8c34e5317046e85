package replication

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// This file has the learner's side of a backfill. The comment in backfill.go tells the whole protocol.

const (
	// maxClaimKeyBytes is about the most that one response says of lost keys. Further claims are refused, and come again.
	maxClaimKeyBytes = 1 << 20
	// spanKeys is how many of a learner's keys share one digest. More would take fewer digests, but have more keys
	// listed for each one that differs.
	spanKeys = 16
	// One response to a comparison looks at so many pages of the store, and names so many bytes of keys.
	comparePages, compareBytes = 32, 256 << 10
)

// beginBackfill answers a claim as the learner. The node keeps whatever it has of the partition, and answers with the
// digest of that and with its lost keys. The caller must hold the partition's lock.
func (f *Follower) beginBackfill(state *claimState, s *partitionState, claim *peer.Claim) *peer.ClaimResult {
	m, result := f.Map(), new(peer.ClaimResult)
	p := &m.Partitions[s.number]
	// With an older map than the primary's, the node might yet see one that has it drop what it learns.
	if p.Learner != f.id || p.LearnerSince != claim.GetTarget().GetLearnerSince() || f.mayResume(m, p) {
		f.env.RenewLeaseSoon()
		return result
	}
	if s.damaged.Load() {
		return result // keys that cannot be listed cannot be compared
	}
	count, counted := f.counts.Partition(s.number)
	// A claim that arrives twice must not begin the backfill again, since writes may have followed the first.
	if repeated := s.backfillClaim == s.fence && s.persisted.HasCopy; !repeated {
		// A learner that ran out of room would only have crowded out its own clients' writes, so it keeps some headroom.
		// It gives that up for a repair that can then finish, as onto the node that replaces a dead one in a full
		// cluster, or if it has come back with the copy of a replica that is missing.
		available, needed := state.free-state.headroom, max(int64(claim.GetBytes())-footprint(count), 0)
		if f.replicasFit.Load() || m.Live(p) < m.Replicas && s.persisted.WasComplete {
			available = state.free
		}
		if state.keyBytes > maxClaimKeyBytes || needed > max(available, 0) {
			return result
		}
		state.free -= needed
		// The copy takes the primary's position, which it will have earned once the backfill ends. Until then
		// CompleteThrough keeps the old one, which is all that the copy can prove after a restart.
		next := s.persisted
		next.Applied = position{claim.GetApplied().GetEpoch(), claim.GetApplied().GetSequence()}
		next.HasCopy, next.AwaitsEmpty, next.Backfilling, next.Synced = true, false, true, false
		s.backfillClaim, s.unsettled = s.fence, nil
		s.setPersisted(next)
		state.begun[uint32(s.number)] = true
	}
	result.Accepted = true
	if counted {
		result.Digest = &count.Digest
	}
	for _, key := range s.sortedLostKeys() {
		result.Unsettled = append(result.Unsettled, &peer.Unsettled{Key: []byte(key)})
		state.keyBytes += len(key)
	}
	return result
}

// footprint returns about how much room the counted keys take on a backup.
func footprint(c store.Count) int64 { return c.Bytes + c.Keys*recordOverhead - c.UnreplicatedBytes }

// HandleCompare describes the node's keys of some partitions to their primary. Without spans in the request, it gives
// the first key and the digest of each span of spanKeys keys. With spans, it gives every key in them with its own digest.
// If it stops early, the response's Next says where.
func (f *Follower) HandleCompare(ctx context.Context, req *peer.CompareRequest) (*peer.CompareResponse, error) {
	if f.Map() == nil {
		return nil, request.ErrMoved
	}
	spans, keysPerDigest := req.GetSpans(), 1
	if len(spans) == 0 {
		spans, keysPerDigest = []*peer.Span{{Start: req.GetStart()}}, spanKeys
	}
	response := new(peer.CompareResponse)
	var keys, bytes, extraPages int
	for _, span := range spans {
		for start := string(span.GetStart()); ; {
			entries, next, err := f.listPage(ctx, req.GetPartitions(), start, string(span.GetEnd()))
			if err != nil {
				return nil, err
			}
			for _, e := range entries {
				// This key begins a new digest. A response that is full stops only here, so each digest is whole.
				if keys%keysPerDigest == 0 {
					if bytes > compareBytes {
						response.Next = []byte(e.Key)
						return response, nil
					}
					response.Keys, response.Digests = append(response.Keys, []byte(e.Key)), append(response.Digests, 0)
					bytes += len(e.Key)
				}
				response.Digests[len(response.Digests)-1] += store.Fingerprint(e.Info.Generation)
				keys++
			}
			if next == "" {
				break
			}
			start = next
			// Only the pages after a span's first count, so that many short spans do not use up the limit.
			extraPages++
			if extraPages == comparePages {
				response.Next = []byte(next)
				return response, nil
			}
		}
	}
	return response, nil
}

// listPage returns some keys of a set of partitions, from start on and before end, without their Meta. It also returns
// where to go on, or "" at the end.
func (n *nodeState) listPage(ctx context.Context, partitions clustermap.Set, start, end string) ([]kvstore.Entry, string, error) {
	m := n.Map()
	var entries []kvstore.Entry
	keep := func(e kvstore.Entry) bool { return partitions.Has(m.PartitionOf(e.Key)) }
	next, err := n.store.List(store.Wait{Context: ctx}, kvstore.Query{Start: start, End: end}, keep, func(e kvstore.Entry) bool {
		e.Info.Meta = nil
		entries = append(entries, e)
		return true
	})
	return entries, next, err
}

var errBackfillEnded = errors.New("the backfill has been abandoned")

// HandleFinishBackfill takes the results of recent writes, and marks the copies that the request names as complete.
// The primary then has the node flush, before it reports them to the leader.
func (f *Follower) HandleFinishBackfill(req *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error) {
	if f.Map() == nil {
		return nil, request.ErrMoved
	}
	f.results.merge(req.GetResults(), f.writeNotes)
	for _, target := range req.GetComplete() {
		if err := f.completeCopy(int(target.GetPartition()), position{target.GetEpoch(), req.GetSequence()}); err != nil {
			return nil, err
		}
	}
	return new(peer.FinishBackfillResponse), nil
}

// completeCopy marks a copy as complete, if the backfill that the claim began is still its latest.
func (f *Follower) completeCopy(number int, claim position) error {
	if number >= len(f.partitions) {
		return errBackfillEnded
	}
	s := &f.partitions[number]
	s.lock.Lock()
	defer s.lock.Unlock()
	if s.backfillClaim != claim || !s.persisted.HasCopy {
		return errBackfillEnded
	}
	state := s.persisted
	state.finishBackfill()
	s.setPersisted(state)
	s.setSynced(f.Map().Replicas == 1, &f.followerBarrier)
	return nil
}
