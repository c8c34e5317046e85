package replication

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// sender is the primary's end of a round: it sends mutations to the followers until each has them. There are three
// kinds of round. A write carries a new value. A repair and a backfill carry whatever the primary's store has for a key,
// a repair to all followers and a backfill only to the learner.
//
// The callers of all methods that take updates must hold the locks of the updates' partitions.
type sender struct {
	*nodeState
	// failingBackups are those that the next report asks the leader to drop.
	failingBackups complaints
}

// update tracks one mutation on its way to the followers.
type update struct {
	partitionEpoch
	request request.Replicate
	// write is the write that the update carries or takes back. It is nil in a takeover and in a backfill.
	write *Write
	// undo has, for some followers, a write whose result they must drop, in place of the one in the request.
	undo map[clustermap.NodeID]request.WriteID
	// successor, if not 0, is the one follower that a backfill goes to, in place of the learner.
	successor clustermap.NodeID
	// successorFull is set once the successor has had no room for an unreplicated value. It then gets a delete, as the others do.
	successorFull bool
	// acked are the followers that have the mutation. needValue are those that have failed a repair's probe.
	acked, needValue []clustermap.NodeID
	// pinned has the value of a repair or a backfill, once a follower needs it.
	pinned *store.Pinned
	// failingSince is for complainIfFailing, and diskBehindSince is when a follower's disk first held the update up.
	failingSince, diskBehindSince time.Duration
	// done is set when nothing is left to send: all followers have the mutation, or err says why not.
	done bool
	err  error
}

// newUpdate returns an update whose mutation is a delete so far. id names the client's write that it concerns, or is zero.
func newUpdate(at partitionEpoch, round request.Round, key string, id request.WriteID) *update {
	return &update{partitionEpoch: at, request: request.Replicate{Mutation: request.Mutation{Key: key}, Round: round, Epoch: at.epoch, WriteID: id}}
}

// newWriteUpdate returns the update that carries a prepared write, or with [request.RoundRepair] the one that takes it back.
// A delete goes without any value that it may have been given.
func newWriteUpdate(at partitionEpoch, round request.Round, w *Write) *update {
	u := newUpdate(at, round, w.Key, w.id())
	u.write = w
	if round == request.RoundWrite && !w.IsDelete() {
		u.request.Mutation = w.Mutation
	}
	return u
}

// setLost has an update say that its key's latest write, of that generation, is lost. The update still carries an
// older value, but not the lost one, which is damaged.
func (u *update) setLost(generation kvstore.Generation) {
	u.request.Repair.IsLost, u.request.Repair.Lost = true, generation
	if u.request.Info.Generation == generation {
		u.request.Info = kvstore.Info{}
	}
}

// replicate sends updates as one round. It returns when each has reached every follower that the map still names, or
// has an error. It needs no limit on its tries: a follower that goes on failing is reported and dropped from the map, or
// else this node is the one that is cut off, and its lease ends.
func (s *sender) replicate(ctx context.Context, updates []*update) {
	s.number(updates)
	s.deliver(ctx, updates, false)
}

// number makes updates one round.
func (s *sender) number(updates []*update) {
	sequence := s.sequence.Add(1)
	for _, u := range updates {
		u.request.Sequence = sequence
	}
}

// deliver is the loop of replicate. pause says that an earlier try has failed.
func (s *sender) deliver(ctx context.Context, updates []*update, pause bool) {
	for backoff := s.env.NewBackoff(time.Millisecond, s.Map().Lease/16); ; {
		m := s.Map()
		// With no lease for so long there is no quorum, and no new map to wait for.
		batches := s.makeBatches(ctx, m, updates, ctx.Err() != nil || s.LeaseLeft() < -2*m.Lease)
		if len(batches) == 0 {
			return
		}
		if pause {
			s.env.Sleep(ctx, backoff.NextBackOff())
			pause = false
			continue
		}
		sent := s.env.Now()
		s.env.Send(ctx, batches, m.Lease)
		// A new map may have dropped the follower that failed, so it is worth a try at once.
		pause = s.handleAcks(batches, sent) && s.Map() == m
	}
}

// handleAcks acts on the results of batches that were sent at the given time. It reports whether the next try should come
// only after a pause.
func (s *sender) handleAcks(batches []*Batch, sent time.Duration) (pause bool) {
	for _, batch := range batches {
		for i, result := range batch.Results {
			pause = s.handleAck(batch.updates[i], batch.To, result, sent) || pause
		}
	}
	return pause
}

// makeBatches returns what is left to send under m, with one batch for each follower. It marks the updates that have
// nothing left as done, and with giveUp it fails the others.
func (s *sender) makeBatches(ctx context.Context, m *clustermap.Map, updates []*update, giveUp bool) (batches []*Batch) {
	for _, u := range updates {
		if u.done {
			continue
		}
		// The update stays done unless some follower gets a request below. A follower that the map has dropped gets none.
		u.done = true
		p := &m.Partitions[u.number]
		if p.Epoch != u.epoch {
			u.err = errInterrupted
			continue
		}
		for _, id := range s.followers(p, u) {
			if slices.Contains(u.acked, id) {
				continue
			} else if giveUp {
				u.err = errInterrupted
				break
			}
			req, err := s.requestFor(ctx, u, id, p.Successor)
			if err != nil {
				u.done, u.err = true, err
				break
			}
			i := slices.IndexFunc(batches, func(b *Batch) bool { return b.To == id })
			if i < 0 {
				i, batches = len(batches), append(batches, newBatch(id, len(updates)))
			}
			b := batches[i]
			b.Requests, b.Results, b.updates = append(b.Requests, req), append(b.Results, ErrNoAnswer), append(b.updates, u)
			u.done = false
		}
	}
	return batches
}

// followers returns the nodes that an update must reach. The learner is among them once its backfill has begun. If the learner
// has gone silent in another partition of that backfill, the backfill of this one ends here instead.
func (s *sender) followers(p *clustermap.Partition, u *update) (ids []clustermap.NodeID) {
	if u.successor != 0 {
		if u.successor == p.Successor {
			ids = append(ids, u.successor)
		}
		return ids
	}
	if u.request.Round != request.RoundBackfill {
		// The clip keeps the append below from writing into the map, which is shared.
		ids = slices.Clip(p.Replicas[1:])
	}
	state := &s.partitions[u.number]
	switch progress := state.progressOf(p); {
	case progress == nil:
	case !progress.complete && progress.silent.Load():
		state.progress.Store(nil)
	default:
		ids = append(ids, p.Learner)
	}
	return ids
}

// requestFor returns what one follower is sent. A repair first goes as a probe, without the value, since most followers
// have the value already and may have no room for it twice. Only the partition's successor gets an unreplicated value.
func (s *sender) requestFor(ctx context.Context, u *update, to, successor clustermap.NodeID) (*request.Replicate, error) {
	omits := request.IsUnreplicated(u.request.Info.Generation) && (to != successor || u.successorFull)
	// Any other write is the same for all followers and all tries, so it needs no copy.
	if u.request.Round == request.RoundWrite && !omits {
		return &u.request, nil
	}
	probes := u.request.Round == request.RoundRepair && !slices.Contains(u.needValue, to)
	if !probes && !omits && !u.request.IsDelete() && u.pinned == nil {
		if err := s.pinValue(ctx, u); err != nil {
			return nil, err
		}
	}
	req := u.request
	if write, found := u.undo[to]; found {
		req.Repair.Undo = write
	}
	if omits {
		req.Omitted, req.Mutation = req.Info.Generation, request.Mutation{Key: req.Key}
	}
	if probes {
		req.Round = request.RoundProbe
	} else if u.pinned != nil && !omits {
		req.Info.Meta, req.Value = u.pinned.Info.Meta, u.pinned.Value
		req.Priority, _ = s.store.Blocks().PriorityOf(req.Key)
	}
	return &req, nil
}

// pinValue reads the value of a repair or a backfill. If the value is damaged, the update says that it is lost instead.
func (s *sender) pinValue(ctx context.Context, u *update) error {
	// A backfill must not wait for memory that writes have, since those may be waiting for its locks.
	wait := store.NewWait(ctx)
	wait.HasMemory = u.request.Round == request.RoundBackfill
	pinned, err := s.store.Pin(wait, u.request.Key, store.ReadSpec{Limit: math.MaxInt64, Internal: true})
	if err == nil {
		u.pinned = &pinned
	}
	if !errors.Is(err, kvstore.ErrDataLost) {
		return err
	}
	if !u.request.Repair.IsLost {
		s.partitions[u.number].markDamaged(u.request.Key, u.request.Info.Generation)
		u.setLost(u.request.Info.Generation)
	}
	u.request.Info = kvstore.Info{}
	return nil
}

// handleAck acts on one follower's result for an update that was sent at the given time. It reports whether the next
// try should come only after a pause.
func (s *sender) handleAck(u *update, from clustermap.NodeID, result error, sent time.Duration) (pause bool) {
	noRoom := errors.Is(result, kvstore.ErrFull) || errors.Is(result, kvstore.ErrTooLarge)
	if u.diskBehindSince == 0 && errors.Is(result, request.ErrDiskBehind) {
		u.diskBehindSince = sent
	}
	switch progress := s.partitions[u.number].progress.Load(); {
	case result == nil:
		u.acked = append(u.acked, from)
	case errors.Is(result, kvstore.ErrConflict) && !slices.Contains(u.needValue, from):
		// A probe has shown that the follower differs, so the next try has the value.
		u.needValue = append(u.needValue, from)
	case errors.Is(result, request.ErrDiskBehind) && sent-u.diskBehindSince < store.MaxWait:
		// The follower's disk has much to write. The update waits for that as long as a client's own write would.
		return true
	case noRoom && u.request.Round == request.RoundBackfill:
		// The backfill tries again later, once it has let go of its locks.
		u.done, u.err = true, result
	case noRoom && request.IsUnreplicated(u.request.Info.Generation) && !u.successorFull && from == s.Map().Partitions[u.number].Successor:
		// Neither a write nor a repair may fail for a value that no follower has to keep.
		u.successorFull = true
	case progress != nil && progress.learner == from && progress.epoch == u.epoch && !progress.complete:
		// Nobody counts on this learner yet, so no write waits for it. Its backfill starts over later.
		s.partitions[u.number].progress.Store(nil)
		if errors.Is(result, ErrNoAnswer) {
			progress.silent.Store(true)
		}
	case noRoom && u.request.Round == request.RoundWrite:
		u.done, u.err, u.write.refusedBy = true, fmt.Errorf("a backup refused it: %w", result), from
	default:
		// The follower has not answered, has another map, or cannot take a repair. The round cannot end without it.
		u.failingSince = s.complainIfFailing(&s.failingBackups, from, cmp.Or(u.failingSince, sent))
		return true
	}
	return false
}

// repair gives every follower this node's own state of the updates' keys, and returns the updates that failed. The
// followers advance their positions to the repair's round, so this node does too, although none of its keys changes.
func (s *sender) repair(ctx context.Context, updates []*update) (failed []*update) {
	if len(updates) == 0 {
		return nil
	}
	s.sendCurrent(ctx, updates)
	// changed is whether any follower really differed, and was sent a value or a delete.
	advanced := map[int]bool{}
	var changed bool
	for _, u := range updates {
		if u.err != nil {
			failed = append(failed, u)
			continue
		}
		changed = changed || len(u.needValue) > 0
		if !advanced[u.number] && len(u.acked) > 0 {
			advanced[u.number] = true
			s.partitions[u.number].advance(position{u.epoch, u.request.Sequence})
			s.writeNotes(s.partitions[u.number].appendNotes(nil))
		}
	}
	// After a crash the node must not seem to be behind a follower that still has what the repair has undone.
	if changed && s.notesWrites() {
		if err := s.store.Flush(ctx); err != nil {
			return updates
		}
	}
	return failed
}

// sendCurrent fills updates with what the store has for their keys, and replicates them. It corrects the followers'
// results too: they get the result of a write that this node has applied, and drop that of one that it has not.
func (s *sender) sendCurrent(ctx context.Context, updates []*update) {
	for _, u := range updates {
		state, r := &s.partitions[u.number], &u.request
		current, err := s.store.Stat(store.NewWait(ctx), r.Key)
		state.checkDamage(err)
		u.done, u.err = err != nil, err
		if current.Exists() {
			r.Info = current.Info
		}
		if mark, lost := state.lostKey(r.Key); lost {
			u.setLost(mark.generation)
		}
		// A write with no result here counts as not applied, so the followers must drop their results of it.
		if !s.results.has(r.WriteID) {
			r.Repair.Undo, r.WriteID = r.WriteID, request.WriteID{}
		}
		maps.DeleteFunc(u.undo, func(_ clustermap.NodeID, id request.WriteID) bool { return id.Lane == 0 || s.results.has(id) })
	}
	s.replicate(ctx, updates)
	for _, u := range updates {
		if u.pinned != nil {
			u.pinned.Unpin()
		}
	}
}

// claim sends claims to a follower, and returns a result for each. If the follower did not answer, it returns nil
// for each, and false.
func (s *sender) claim(ctx context.Context, to clustermap.NodeID, sequence uint64, claims []*peer.Claim) ([]*peer.ClaimResult, bool) {
	response, err := s.env.Claim(ctx, &peer.ClaimRequest{To: uint64(to), Sequence: sequence, Claims: claims})
	if err != nil || len(response.GetResults()) != len(claims) {
		return make([]*peer.ClaimResult, len(claims)), false
	}
	return response.GetResults(), true
}
