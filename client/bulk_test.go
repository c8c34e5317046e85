package client_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// Callers share a session, with sizes around those at which bytes leave the frame, or take another bulk payload.
func TestABulkPayloadLandsInItsOwnBufferAndNowhereElse(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 128 << 20})
		c, seed := path.Dial(t, node.Addr()), testutil.Seed(t)
		var callers errgroup.Group
		for caller := range uint64(4) {
			callers.Go(func() error {
				random, key := rand.New(rand.NewPCG(seed, caller)), fmt.Sprint(caller)
				for _, edge := range []int{16 << 10, 48 << 10, 256 << 10, 4 << 20, 8 << 20} {
					size := edge - 1 + random.IntN(3)
					value := pattern.New(random.Uint64()|1, size)
					if _, err := c.Put(t.Context(), key, value); err != nil {
						return err
					}
					for _, from := range []int{0, 1, random.IntN(size)} {
						dst := make([]byte, size+100)
						n, _, err := c.GetInto(t.Context(), key, dst[50:], kvstore.From(int64(from)))
						if err != nil {
							return err
						} else if !bytes.Equal(dst[50:][:n], value[from:]) || !bytes.Equal(dst[:50], make([]byte, 50)) {
							return fmt.Errorf("a value of %d bytes, read from %d, is wrong", size, from)
						}
					}
				}
				return nil
			})
		}
		must(t, callers.Wait())
		testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
	}, testutil.TCP)
}

// A reservation does not outlast its session, so it shows that the session went on.
func TestACancelledBulkPayloadLeavesTheSessionToItsOtherCallers(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		other, err := c.Reserve(t.Context(), "other", 1000)
		must(t, err)
		put(t, c, "k", 1, 8<<20)
		value := pattern.New(1, 8<<20)
		for wait := 10 * time.Microsecond; wait < 20*time.Millisecond; wait += wait / 4 {
			ctx, cancel := context.WithTimeout(t.Context(), wait)
			_, _ = c.Put(ctx, "k", value) // any stage may be the last
			cancel()
			wantValue(t, c, "k", 1)
		}
		_, err = other.Commit(t.Context())
		must(t, err)
	}, testutil.TCP)
}
