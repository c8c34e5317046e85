package history

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// sharedKeys is large enough that the keys reach every node, and that each key has few writes of unknown outcome.
const sharedKeys = 48

const coldKeys = 32

// Prefix starts the keys of [Endure]. Each seed has its own.
const Prefix = "history/"

// Endure is like [Race], but for a cluster under faults. It gives each call a short deadline, and goes on after errors
// that a fault explains. At the same time it raises shared counters, with no deadline, for [CheckCounters].
// It ends once running does, which cancels no call. The cluster must be healthy by then, because the final reads must succeed.
// Unless rareSize is 0, a few of the values have that size.
func Endure(running context.Context, c *client.Client, seed, id uint64, rareSize int) ([]Op, error) {
	prefix := fmt.Sprint(Prefix, seed, "/")
	var raced, counted []Op
	var group errgroup.Group
	group.Go(func() (err error) {
		raced, err = newRacer(context.Background(), c, seed, id).endure(running, prefix, rareSize)
		return err
	})
	group.Go(func() (err error) {
		counted, err = newRacer(context.Background(), c, seed, id).count(running, prefix)
		return err
	})
	err := group.Wait()
	return append(raced, counted...), err
}

// notApplied reports whether a fault explains the error of a call that has had no effect.
// A node that is only cut off or frozen looks lost for a while, but no fault removes a piece.
func notApplied(err error) bool {
	return errors.Is(err, kvstore.ErrUnavailable) || errors.Is(err, kvstore.ErrDataLost) && !errors.Is(err, compound.ErrPieceGone)
}

// endure reads and writes shared keys until running ends. Each call has a deadline of its own.
func (r *racer) endure(running context.Context, prefix string, rareSize int) ([]Op, error) {
	r.buffer = make([]byte, max(len(r.buffer), rareSize))
	// These keys are never written again, so they expose a backfill that skips keys.
	for i := range coldKeys {
		if err := r.write(Write, fmt.Sprint(prefix, "cold", r.id, "/", i), 100); err != nil && !notApplied(err) {
			return nil, err
		}
	}
	for retry.Sleep(running, 2*time.Millisecond) == nil {
		key, size := fmt.Sprint(prefix, "shared", r.random.IntN(sharedKeys)), []int{pattern.MinSize, 100, 5000, 70_000}[r.random.IntN(4)]
		if rareSize > 0 && r.random.IntN(32) == 0 {
			size = rareSize
		}
		var cancel context.CancelFunc
		r.ctx, cancel = context.WithTimeout(context.Background(), 150*time.Millisecond)
		err := r.read(key)
		switch n := r.random.IntN(20); {
		case err != nil:
		case n < 2:
			err = r.write(Write, key, size)
		case n < 9:
			err = r.write(WriteIf, key, size)
		case n < 10:
			err = r.write(WriteIf, key, 0)
		}
		cancel()
		if err != nil && !notApplied(err) && !errors.Is(err, context.DeadlineExceeded) {
			return nil, err
		}
	}
	// The history ends with a read of every key, which must succeed.
	r.ctx = context.Background()
	for i := range sharedKeys {
		if err := errors.Join(r.read(fmt.Sprint(prefix, "shared", i)), r.read(fmt.Sprint(prefix, "cold", r.id, "/", i%coldKeys))); err != nil {
			return nil, err
		}
	}
	return r.ops, nil
}
