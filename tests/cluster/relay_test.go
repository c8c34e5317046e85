package cluster

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// raceLargePuts has writers replace one generation of a key at once, with values that are relayed. One of them may be cancelled.
func raceLargePuts(t *testing.T, c *client.Client, key string, firstID uint64, cancelAfter time.Duration) {
	t.Helper()
	const writers, size = 3, 1<<20 + 300_000
	old, err := c.Put(t.Context(), key, nil)
	must(t, err)
	short, cancel := context.WithTimeout(t.Context(), cancelAfter)
	defer cancel()
	var group errgroup.Group
	for i := range uint64(writers) {
		ctx := t.Context()
		if i == 0 {
			ctx = short
		}
		group.Go(func() error {
			_, err := c.Put(ctx, key, pattern.New(firstID+i, size), kvstore.IfGeneration(old))
			if errors.Is(err, kvstore.ErrConflict) || ctx.Err() != nil {
				return nil
			}
			return err
		})
	}
	must(t, group.Wait())
}

func TestRelayedValuesOutlastAFailover(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		cluster := path.ServeCluster(t, 3, few)
		c, random := path.Dial(t, cluster.Addr()), rand.New(rand.NewPCG(testutil.Seed(t), 0))
		m, winners := testutil.MapOf(t, cluster.Nodes[0].Addr), map[string]uint64{}
		for i := 0; len(winners) < 6; i++ {
			if m.Member(m.Partitions[m.PartitionOf(key(i))].Primary()).Address != cluster.Nodes[0].Addr {
				continue
			}
			raceLargePuts(t, c, key(i), uint64(10*i+2), time.Duration(random.IntN(5000))*time.Microsecond)
			value, _, err := c.Get(t.Context(), key(i))
			must(t, err)
			winners[key(i)] = pattern.Identify(value)
		}
		awaitNothingHeld(t, cluster)
		cluster.Nodes[0].Kill()
		awaitOnly(t, cluster.Nodes[1:]...)
		for key, want := range winners {
			value, _, err := c.Get(t.Context(), key)
			must(t, err)
			if got := pattern.Identify(value); got != want || want == 0 {
				t.Errorf("%s has write %d, and had write %d on its old primary", key, got, want)
			}
		}
	}, testutil.SomeOf([]testutil.Path{testutil.TCP, testutil.Shm}, testutil.TCP)...)
}
