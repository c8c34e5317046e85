package jobs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/collective"
)

const ranks = 3

// collectives runs a group before the faults, and another after them. A group leaves nothing in the store to check.
func collectives(ctx context.Context, r *run) (func(context.Context) error, error) {
	// The names are many, because one decides which node has the group's keys and window.
	runGroups := func(ctx context.Context) error {
		group, ctx := errgroup.WithContext(ctx)
		for name := range 3 {
			for rank := range ranks {
				group.Go(func() error { return r.runRank(ctx, r.key(name), rank) })
			}
		}
		return group.Wait()
	}
	return runGroups, runGroups(ctx)
}

func (r *run) runRank(ctx context.Context, name string, rank int) error {
	group, err := collective.Join(ctx, r.Client, name, ranks, rank, collective.WithScratch(128<<10))
	if err != nil {
		return err
	}
	defer group.Close()
	// The longer calls exceed the scratch space, and so go in pieces.
	for _, length := range []int{10, 20_000} {
		inputs, sum := make([][]uint64, ranks), make([]uint64, length)
		for owner := range inputs {
			inputs[owner] = make([]uint64, length)
			for i := range length {
				inputs[owner][i] = r.id(i) * uint64(owner+1)
				sum[i] += inputs[owner][i]
			}
		}
		start, end := group.Share(length)
		reduced, broadcast := slices.Clone(inputs[rank]), slices.Clone(inputs[rank])
		gathered, share := make([]uint64, ranks*length), make([]uint64, end-start)
		err := errors.Join(
			group.Barrier(ctx),
			collective.AllReduce(ctx, group, reduced, collective.Sum),
			collective.Broadcast(ctx, group, broadcast, 1),
			collective.AllGather(ctx, group, gathered, inputs[rank]),
			collective.ReduceScatter(ctx, group, share, inputs[rank], collective.Sum),
		)
		if err != nil {
			return err
		}
		if !slices.Equal(slices.Concat(reduced, broadcast, gathered, share), slices.Concat(sum, inputs[1], slices.Concat(inputs...), sum[start:end])) {
			return fmt.Errorf("rank %d got a wrong result for %d elements", rank, length)
		}
	}
	return nil
}
