package replication

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// ErrNoAnswer is the result of an update that may or may not have arrived.
var ErrNoAnswer = errors.New("no answer")

// update is one key's state on its way to the followers.
type update struct {
	ticket
	request request.Replicate
	// undo has the write that a follower must undo, where that is not the one in the request.
	undo map[clustermap.NodeID]request.WriteID
	// reached have it. lacking are known to need the value of a repair.
	reached, lacking []clustermap.NodeID
	// pinned has the value of a repair or a copy, once that is needed.
	pinned *store.Pinned
	// failingSince is for [Replicator.noteFailure], and behindSince is when a follower's disk first held it up.
	failingSince, behindSince time.Duration
	// refuser had no room.
	refuser clustermap.NodeID
	over    bool
	err     error
}

// newUpdate returns the update that sends a mutation. A delete goes without any value that it may have been given.
func newUpdate(t ticket, round request.Round, m request.Mutation) *update {
	if m.IsDelete() {
		m = request.Mutation{Key: m.Key}
	}
	return &update{ticket: t, request: request.Replicate{Mutation: m, Round: round, Epoch: t.epoch}}
}

// replicate sends updates, as one round, until each has reached every follower that
// the map still names, or has an error. It needs their partitions' locks.
func (n *Replicator) replicate(ctx context.Context, updates []*update) {
	sequence := n.sequence.Add(1)
	for _, u := range updates {
		u.request.Sequence = sequence
	}
	// Each try ends with a failure that leads to a new map, or to the end of the lease.
	for backoff := n.env.NewBackoff(time.Millisecond, n.Map().Lease/16); ; {
		m := n.Map()
		// With no lease for so long there is no quorum, and no new map to wait for.
		batches, senders := n.pack(ctx, m, updates, ctx.Err() != nil || n.LeaseLeft() < -2*m.Lease)
		if len(batches) == 0 {
			return
		}
		patience, began := m.Lease, n.env.Now()
		n.env.Send(ctx, batches, patience)
		var failed bool
		for i, batch := range batches {
			for j, result := range batch.Results {
				failed = !n.judge(senders[i][j], batch.To, result, began) || failed
			}
		}
		if failed && n.Map() == m {
			n.env.Sleep(ctx, backoff.NextBackOff())
		}
	}
}

// pack ends the updates that are over, and returns what the others have yet to send.
func (n *Replicator) pack(ctx context.Context, m *clustermap.Map, updates []*update, giveUp bool) (batches []*Batch, senders [][]*update) {
	for _, u := range updates {
		if u.over {
			continue
		}
		p := &m.Partitions[u.number]
		if u.over = true; p.Epoch != u.epoch {
			u.err = errInterrupted
			continue
		}
		for _, id := range n.followers(p, u) {
			if slices.Contains(u.reached, id) {
				continue
			} else if giveUp {
				u.err = errInterrupted
				break
			}
			req, err := n.requestFor(ctx, u, id)
			if err != nil {
				u.over, u.err = true, err
				break
			}
			i := slices.IndexFunc(batches, func(batch *Batch) bool { return batch.To == id })
			if i < 0 {
				i, batches, senders = len(batches), append(batches, &Batch{To: id}), append(senders, nil)
			}
			batches[i].Requests, batches[i].Results = append(batches[i].Requests, req), append(batches[i].Results, ErrNoAnswer)
			u.over, senders[i] = false, append(senders[i], u)
		}
	}
	return batches, senders
}

// requestFor returns what a follower is sent.
func (n *Replicator) requestFor(ctx context.Context, u *update, to clustermap.NodeID) (*request.Replicate, error) {
	hasValue := u.request.Round != request.RoundWrite && !u.request.IsDelete()
	// A repair first asks, since most followers have the value and may have no room for it twice.
	probes := u.request.Round == request.RoundRepair && !slices.Contains(u.lacking, to)
	if hasValue && !probes && u.pinned == nil {
		if err := n.pinValue(ctx, u); err != nil {
			return nil, err
		}
	}
	req := u.request
	if write, found := u.undo[to]; found {
		req.Repair.Undo = write
	}
	if probes {
		req.Round = request.RoundProbe
	} else if u.pinned != nil {
		req.Info.Meta, req.Value = u.pinned.Info.Meta, u.pinned.Value
	}
	return &req, nil
}

// pinValue gets the value of a repair or a copy. If that is damaged, the update says so instead.
func (n *Replicator) pinValue(ctx context.Context, u *update) error {
	// Writes that wait for a copy's locks may hold the memory that it needs.
	wait := store.NewWait(ctx)
	wait.HasMemory = u.request.Round == request.RoundBackfill
	pinned, err := n.store.Pin(wait, u.request.Key, store.ReadSpec{Limit: math.MaxInt64, Internal: true})
	if err == nil {
		u.pinned = &pinned
		return nil
	}
	if !errors.Is(err, kvstore.ErrDataLost) {
		return err
	}
	if !u.request.Repair.IsLost {
		n.markDamaged(u.number, u.request.Key, u.request.Info.Generation)
		u.setLost(u.request.Info.Generation)
	}
	u.request.Info = kvstore.Info{}
	return nil
}

// judge acts on one follower's result, and reports whether the round can go straight on.
func (n *Replicator) judge(u *update, from clustermap.NodeID, result error, began time.Duration) bool {
	s := &n.shares[u.number]
	noRoom := errors.Is(result, kvstore.ErrFull) || errors.Is(result, kvstore.ErrTooLarge)
	if u.behindSince == 0 && errors.Is(result, request.ErrDiskBehind) {
		u.behindSince = began
	}
	switch l := s.lesson.Load(); {
	case result == nil:
		u.reached = append(u.reached, from)
	case errors.Is(result, kvstore.ErrConflict) && !slices.Contains(u.lacking, from):
		u.lacking = append(u.lacking, from)
	case errors.Is(result, request.ErrDiskBehind) && began-u.behindSince < store.MaxWait:
		return false
	case noRoom && u.request.Round == request.RoundBackfill:
		u.over, u.err = true, result
	case l != nil && l.learner == from && l.epoch == u.epoch && !l.taught:
		// Nobody counts on this learner yet, so no write waits for it. It starts over later.
		s.lesson.Store(nil)
	case noRoom && u.request.Round == request.RoundWrite:
		u.over, u.refuser, u.err = true, from, fmt.Errorf("a backup refused it: %w", result)
	default:
		if u.failingSince == 0 {
			u.failingSince = began
		}
		u.failingSince = n.noteFailure(n.accused, from, u.failingSince)
		return false
	}
	return true
}
