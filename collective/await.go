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
	// fewWatches keeps a step's watches from growing with the square of the ranks. Each round
	// of so many, drawn at random, leaves about a ninth of the ranks missing.
	fewWatches = 8
	// lastLook is how long past its deadline a call may take to learn which ranks to blame.
	lastLook = 250 * time.Millisecond
)

// roll is a key for each rank, of which all but one's own are awaited.
type roll struct {
	store *client.Client
	keys  []string
	own   int
	// watches is how many keys are watched at once.
	watches int
	// ready is called concurrently, for different ranks.
	ready func(rank int, info kvstore.Info) bool
}

type absentee struct {
	rank int
	seen kvstore.Generation
}

// await waits until ready has accepted every key. If ctx ends first, or ended does, it looks once more, and returns the other ranks.
func (r roll) await(ctx, ended context.Context) (missing []int, err error) {
	absent := make([]absentee, 0, len(r.keys))
	for rank := range r.keys {
		if rank != r.own {
			absent = append(absent, absentee{rank: rank})
		}
	}
	for over := false; len(absent) > 0 && !over && ctx.Err() == nil; {
		over = ended.Err() != nil
		if absent, err = r.look(ctx, absent); err == nil && !over && len(absent) > 0 {
			absent, err = r.watchSome(ctx, ended, absent)
		}
		if err != nil && ctx.Err() == nil {
			return nil, err
		}
	}
	if len(absent) > 0 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		briefly, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastLook)
		defer cancel()
		if absent, err = r.look(briefly, absent); err != nil {
			return nil, ctx.Err() // the store is to blame, not a rank
		}
	}
	for _, a := range absent {
		missing = append(missing, a.rank)
	}
	slices.Sort(missing)
	return missing, nil
}

// look returns those that are still absent, which after an error is all.
func (r roll) look(ctx context.Context, absent []absentee) ([]absentee, error) {
	batch := make([]kvstore.Read, len(absent))
	for i, a := range absent {
		batch[i].Key = r.keys[a.rank]
	}
	if err := statAll(ctx, r.store, batch); err != nil {
		return absent, err
	}
	still := absent[:0]
	for i, read := range batch {
		if rank := absent[i].rank; read.Err != nil || !r.ready(rank, read.Info) {
			still = append(still, absentee{rank, read.Info.Generation})
		}
	}
	return still, nil
}

func (r roll) watchSome(ctx, ended context.Context, absent []absentee) (_ []absentee, err error) {
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(ended, func() { stop(nil) })()
	rand.Shuffle(len(absent), func(i, j int) { absent[i], absent[j] = absent[j], absent[i] })
	parallel.Each(min(len(absent), r.watches), func(i int) {
		for a := &absent[i]; ; {
			info, err := r.store.Wait(waiting, r.keys[a.rank], a.seen)
			if a.seen = info.Generation; err == nil && r.ready(a.rank, info) {
				a.rank = r.own
				return
			} else if err != nil && !errors.Is(err, kvstore.ErrNotFound) {
				stop(err)
				return
			}
		}
	})
	if err = context.Cause(waiting); ended.Err() != nil {
		err = nil
	}
	return slices.DeleteFunc(absent, func(a absentee) bool { return a.rank == r.own }), err
}

// statAll leaves "not found" in the batch, and returns any other error.
func statAll(ctx context.Context, store *client.Client, batch []kvstore.Read) error {
	_ = store.StatBatch(ctx, batch) // each has its own error
	for _, read := range batch {
		if read.Err != nil && !errors.Is(read.Err, kvstore.ErrNotFound) {
			return read.Err
		}
	}
	return nil
}
