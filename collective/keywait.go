package collective

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	// stepWatches is how many keys a rank watches at once during a step. If every rank watched every other, the number
	// of watches would grow with the square of the ranks. By the time that 8 ranks drawn at random have all arrived,
	// only about a ninth of the others are still missing, so a few rounds are enough.
	stepWatches = 8
	// finalCheckTimeout is how long after its deadline a call may take to find out which ranks are missing.
	finalCheckTimeout = 250 * time.Millisecond
)

// keyWaiter waits for one key from each of the other ranks. It alternates between one batched stat of all the keys that
// are still pending, and watches on a few of them.
type keyWaiter struct {
	client *client.Client
	// key returns the key of each of the ranks. The key of rank self is not waited for.
	key         func(rank int) string
	ranks, self int
	// watches is how many keys are watched at once.
	watches int
	// ready reports whether a key that exists is in the awaited state. It is called concurrently for different ranks.
	ready func(rank int, info kvstore.Info) bool
}

// pendingKey is the key of a rank that is not ready yet.
type pendingKey struct {
	rank int
	// seen is the generation that the key last had, or zero if it did not exist.
	seen kvstore.Generation
}

// await waits until ready has accepted every key. If ended is cancelled first, or ctx reaches its deadline, await checks
// once more and returns the ranks that are still missing, in order. If ctx is cancelled, it returns them at once.
func (w keyWaiter) await(ctx, ended context.Context) (missing []int, err error) {
	pending := make([]pendingKey, 0, w.ranks)
	for rank := range w.ranks {
		if rank != w.self {
			pending = append(pending, pendingKey{rank: rank})
		}
	}
	for lastRound := false; len(pending) > 0 && !lastRound && ctx.Err() == nil; {
		// Look at ended before the keys. A rank may signal and then end the group, and its signal must still count.
		lastRound = ended.Err() != nil
		pending, err = w.check(ctx, pending)
		if err == nil && !lastRound && len(pending) > 0 {
			pending, err = w.watchSome(ctx, ended, pending)
		}
		if err != nil && ctx.Err() == nil {
			return nil, err
		}
	}
	if len(pending) > 0 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		final, cancel := context.WithTimeout(context.WithoutCancel(ctx), finalCheckTimeout)
		defer cancel()
		pending, err = w.check(final, pending)
		if err != nil {
			return nil, ctx.Err() // the store is at fault, not a rank
		}
	}
	for _, p := range pending {
		missing = append(missing, p.rank)
	}
	slices.Sort(missing)
	return missing, nil
}

// check stats the pending keys, and returns the keys that are still pending. After an error that is all of them.
func (w keyWaiter) check(ctx context.Context, pending []pendingKey) ([]pendingKey, error) {
	reads, err := statAll(ctx, w.client, len(pending), func(i int) string { return w.key(pending[i].rank) })
	if err != nil {
		return pending, err
	}
	still := pending[:0]
	for i, read := range reads {
		if rank := pending[i].rank; read.Err != nil || !w.ready(rank, read.Info) {
			still = append(still, pendingKey{rank, read.Info.Generation})
		}
	}
	return still, nil
}

// watchSome waits until up to w.watches of the pending keys, drawn at random, are all ready, and returns the keys that
// are still pending. It returns early, with no error, if ended is cancelled.
func (w keyWaiter) watchSome(ctx, ended context.Context, pending []pendingKey) ([]pendingKey, error) {
	const done = -1 // replaces the rank of a key that has become ready
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(ended, func() { stop(nil) })()
	rand.Shuffle(len(pending), func(i, j int) { pending[i], pending[j] = pending[j], pending[i] })
	parallel.Each(min(len(pending), w.watches), func(i int) {
		for p := &pending[i]; p.rank != done; {
			info, err := w.client.Wait(waiting, w.key(p.rank), p.seen)
			p.seen = info.Generation
			if err == nil && w.ready(p.rank, info) {
				p.rank = done
			} else if err != nil && !errors.Is(err, kvstore.ErrNotFound) {
				stop(err)
				return
			}
		}
	})
	err := context.Cause(waiting)
	if ended.Err() != nil {
		err = nil
	}
	return slices.DeleteFunc(pending, func(p pendingKey) bool { return p.rank == done }), err
}

// statAll stats key(0) to key(count-1) in one batch. A missing key has [kvstore.ErrNotFound] in its own result. Any other
// error fails the whole call.
func statAll(ctx context.Context, c *client.Client, count int, key func(i int) string) ([]kvstore.Read, error) {
	batch := make([]kvstore.Read, count)
	for i := range batch {
		batch[i].Key = key(i)
	}
	_ = c.StatBatch(ctx, batch) // each read has its own error
	for _, read := range batch {
		if read.Err != nil && !errors.Is(read.Err, kvstore.ErrNotFound) {
			return nil, read.Err
		}
	}
	return batch, nil
}
