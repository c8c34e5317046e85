package replication

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Round is a write round between its steps, which write.go describes. It holds the locks of its writes' partitions.
//
// [Primary.Write] takes all steps in one call, and waits wherever it must. A caller that wants many rounds in flight, with no
// goroutine for each, takes them apart instead:
//
//  1. [Primary.BeginRound] prepares the writes that need no waiting.
//  2. The caller sends the round's Batches, as [Env.Send] would, and sets their results.
//  3. [Round.TryFinish] commits the writes, if every follower has taken them and the disk need not be waited for.
//  4. If it cannot, [Round.Finish] and [Primary.Retry] do all that is left, as Write would. That may take long.
//
// One goroutine uses a round at a time, though not always the same one.
type Round struct {
	// Batches are the round's first messages, one for each follower. Timeout is how long a follower has to answer.
	Batches []*Batch
	Timeout time.Duration

	primary *Primary
	locked  []int
	updates []*update
	// sentAt is when Batches were made, by [Env.Now]. mustPause says that their results call for a pause before the next try.
	sentAt    time.Duration
	mustPause bool
}

// Stage says what [Primary.BeginRound] has done with a write.
type Stage uint8

const (
	// InRound means that the write gets its result when the round is finished.
	InRound Stage = iota
	// Answered means that it has its result already, as when its condition has failed.
	Answered
	// MustWait means that it has had no effect, and belongs in [Primary.Write].
	MustWait
)

// BeginRound begins a round with writes of distinct keys, and sets the Stage of each. It never waits.
func (p *Primary) BeginRound(writes []*Write) *Round {
	r := &Round{primary: p, updates: make([]*update, 0, len(writes))}
	m := p.Map()
	if m == nil {
		for _, w := range writes {
			w.Stage = MustWait
		}
		return r
	}
	r.locked = lockPartitions(p.nodeState, writes, func(w *Write) int { return m.PartitionOf(w.Key) }, false)
	for _, w := range writes {
		w.Stage = MustWait
		if _, locked := slices.BinarySearch(r.locked, m.PartitionOf(w.Key)); !locked {
			continue
		}
		u := p.prepareUpdate(store.Wait{}, w)
		switch {
		case u != nil:
			w.Stage, r.updates = InRound, append(r.updates, u)
		case needsWaiting(w.Err):
			w.Err = nil
		default:
			w.Stage = Answered
		}
	}
	p.sender.number(r.updates)
	r.sentAt, r.Timeout = p.env.Now(), m.Lease
	r.Batches = p.sender.makeBatches(context.Background(), p.Map(), r.updates, false)
	return r
}

// needsWaiting reports whether a write that was refused with the zero Wait may succeed in [Primary.Write], which can wait
// for the disk, ask the leader or evict.
func needsWaiting(refusal error) bool {
	return refusal != nil &&
		(errors.Is(refusal, store.ErrWouldWait) || errors.Is(refusal, store.ErrQuotaUnknown) || errors.Is(refusal, kvstore.ErrFull))
}

// TryFinish takes the results of the round's Batches. If nothing is left that may wait, it ends the round, sets the writes'
// results and returns true. Otherwise the caller must call Finish.
func (r *Round) TryFinish() bool {
	p, ctx := r.primary, context.Background()
	r.mustPause = p.sender.handleAcks(r.Batches, r.sentAt)
	// The map may have gained a follower meanwhile, or have ended the epoch.
	unsent := p.sender.makeBatches(ctx, p.Map(), r.updates, false)
	failed := slices.ContainsFunc(r.updates, func(u *update) bool { return u.err != nil })
	if len(unsent) > 0 || failed || p.notesWrites() && len(r.updates) > 0 {
		return false
	}
	p.settle(ctx, r.updates)
	p.unlockPartitions(r.locked)
	return true
}

// Finish ends a round for which TryFinish has returned false, and sets the writes' results. Those that have failed go to
// [Primary.Retry] before their results count.
func (r *Round) Finish(ctx context.Context) {
	p := r.primary
	p.sender.deliver(ctx, r.updates, r.mustPause)
	p.settle(ctx, r.updates)
	p.unlockPartitions(r.locked)
}

// Retry takes writes that have failed in a [Round]. Those that found no room go into further rounds, as in [Primary.Write].
func (p *Primary) Retry(ctx context.Context, failed []*Write) {
	wait := store.NewWait(ctx)
	p.writeUntil(wait, p.evictor.makeRoomFor(wait, failed, 0), 1)
}
