package history

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testbed/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// sharedKeys is enough to reach every node, and to keep the unknown writes of each key few.
const sharedKeys = 48

const coldKeys = 32

// Prefix starts the keys of [Endure]. Each seed has its own.
const Prefix = "history/"

// Endure is [Race] for a cluster under faults: it gives up on each call soon, goes on
// after what is not applied, and ends once stop is closed, when the cluster must be well.
func Endure(c *client.Client, seed, id uint64, stop <-chan struct{}) ([]Op, error) {
	r := &racer{client: c, id: id, random: rand.New(rand.NewPCG(seed, id)), buffer: make([]byte, bulk), seen: map[string]version{}}
	// Keys that are never written again show a copy that skips some.
	r.ctx = context.Background()
	prefix := fmt.Sprint(Prefix, seed, "/")
	for i := range coldKeys {
		if err := r.write(Write, fmt.Sprint(prefix, "cold", id, "/", i), 100); err != nil && !errors.Is(err, kvstore.ErrUnavailable) && !errors.Is(err, kvstore.ErrDataLost) {
			return nil, err
		}
	}
	for {
		select {
		case <-stop:
			return r.readAll(prefix)
		case <-time.After(2 * time.Millisecond):
		}
		key, size := fmt.Sprint(prefix, "shared", r.random.IntN(sharedKeys)), []int{pattern.MinSize, 100, 5000, 70_000}[r.random.IntN(4)]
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
		// A node that is only cut off or frozen looks lost for a while.
		if err != nil && !errors.Is(err, kvstore.ErrUnavailable) && !errors.Is(err, kvstore.ErrDataLost) && !errors.Is(err, context.DeadlineExceeded) {
			return nil, err
		}
	}
}

// readAll ends the history with a read of every key, which must succeed.
func (r *racer) readAll(prefix string) ([]Op, error) {
	r.ctx = context.Background()
	for i := range sharedKeys {
		if err := errors.Join(r.read(fmt.Sprint(prefix, "shared", i)), r.read(fmt.Sprint(prefix, "cold", r.id, "/", i%coldKeys))); err != nil {
			return nil, err
		}
	}
	return r.ops, nil
}
