package tests

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

func TestGetsNeedNoServerCPUUntilTheLeaseEnds(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		lease := time.Duration(fewerInVM(5, 20)) * time.Second
		node := path.Serve(t, "--lease="+lease.String())
		// The reader connects while the index is small and none of the keys exists.
		reader, writer := path.Dial(t, node.Addr), path.Dial(t, node.Addr)
		var batch []kvstore.Write
		for i := range 2000 {
			batch = append(batch, kvstore.Write{Key: key(i), Value: pattern.New(uint64(i+1), 100)})
		}
		must(t, writer.PutBatch(t.Context(), batch))
		put(t, writer, "large", 1, 2<<20)
		node.Freeze()
		frozen := time.Now()

		for i := 0; i < len(batch); i += 10 {
			wantValue(t, reader, key(i), uint64(i+1))
		}
		wantValue(t, reader, "large", 1)
		if _, _, err := reader.Get(t.Context(), "missing"); !errors.Is(err, kvstore.ErrNotFound) {
			t.Fatalf("a missing key gave %v", err)
		}

		time.Sleep(lease - time.Since(frozen))
		for _, key := range []string{key(0), "missing"} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			_, _, err := reader.Get(ctx, key)
			cancel()
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("a get of %s after the lease gave %v", key, err)
			}
		}
		node.Resume()
		wantValue(t, reader, key(1), 2)
	}, testutil.Shm, testutil.RDMA)
}

func TestAWriteToAFrozenNodeIsNeverSentTwice(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, "--lease=500ms", "--session-timeout="+expiry().String())
		c := path.Dial(t, node.Addr)
		node.Freeze()
		// With no deadline, it is the node's silence that ends the call.
		_, err := c.Put(t.Context(), "k", pattern.New(1, 100))
		if !errors.Is(err, kvstore.ErrOutcomeUnknown) || errors.Is(err, kvstore.ErrUnavailable) {
			t.Fatalf("the put gave %v", err)
		}
		node.Resume()
		put(t, c, "other", 2, 100)
		wantValue(t, c, "other", 2)
	})
}

// The large values are more than the sockets hold, so their calls are stuck in the middle of a write.
func TestAFrozenNodeDoesNotHoldUpACancelledCall(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, "--session-timeout=1h", "--memory=64MiB")
		c, buffer := path.Dial(t, node.Addr), pattern.New(1, 16<<20)
		put(t, c, "k", 1, len(buffer))
		r, err := c.Reserve(t.Context(), "r", int64(len(buffer)))
		must(t, err)
		batch := make([]kvstore.Write, 64)
		for i := range batch {
			batch[i] = kvstore.Write{Key: key(i), Value: buffer[:200_000]}
		}
		calls := []func(context.Context) error{
			func(ctx context.Context) error { return r.Fill(ctx, buffer, 0) },
			func(ctx context.Context) error { _, err := c.Put(ctx, "other", buffer[:4<<20]); return err },
			func(ctx context.Context) error {
				_, _, err := c.GetInto(ctx, "k", make([]byte, len(buffer)))
				return err
			},
			func(ctx context.Context) error { return c.PutBatch(ctx, batch) },
			func(ctx context.Context) error { _, _, err := c.Get(ctx, "k"); return err },
		}
		node.Freeze()
		// The later rounds find the bulk connections used up, and must dial or wait for one.
		for range 4 {
			for _, call := range calls {
				ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
				wantError(t, call(ctx), context.DeadlineExceeded)
				cancel()
			}
		}
		node.Resume()
		// The reservation shows that the session has gone on.
		must(t, r.Fill(t.Context(), pattern.New(2, len(buffer)), 0))
		_, err = r.Commit(t.Context())
		must(t, err)
		wantValue(t, c, "r", 2)
		testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
	}, testutil.TCP)
}
