package tests

import (
	"errors"
	"io"
	"math/rand/v2"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

func TestABatchThatOutlastsTheLeaseCompletes(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const lease = 500 * time.Millisecond
		node := path.Serve(t, "--lease="+lease.String())
		c := path.Dial(t, node.Addr)
		writes := make([]kvstore.Write, fewerInVM(50_000, 5000))
		reads := make([]kvstore.Read, len(writes))
		for i := range writes {
			writes[i], reads[i] = kvstore.Write{Key: key(i), Value: pattern.New(uint64(i+1), 200)}, kvstore.Read{Key: key(i)}
		}
		must(t, c.PutBatch(t.Context(), writes))
		// However fast the batch is, its lease is over before it ends.
		node.Freeze()
		time.Sleep(lease)
		time.AfterFunc(lease, node.Resume)
		must(t, c.GetBatch(t.Context(), reads))
		for i, r := range reads {
			if got := pattern.Identify(r.Value); got != uint64(i+1) {
				t.Fatalf("%s holds write %d", r.Key, got)
			}
		}
	}, testutil.SomeOf(testutil.All, testutil.Shm, testutil.TCP)...)
}

func TestAnotherClientSeesAllOfAPutAtOnce(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t)
		writer, reader := path.Dial(t, node.Addr), startActor(t, path, node)
		for id := range uint64(fewerInVM(testutil.Repeats(24, 120), 16)) {
			put(t, writer, "k", id+1, []int{100, 100, 5000, 40_000, 40_000, 1 << 20, 1 << 20, 5 << 20}[id%8])
			ask(t, reader, id+1, "get", "k")
		}
	})
}

func TestSpaceFreedAtOneSizeServesAnother(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		random := rand.New(rand.NewPCG(testutil.Seed(t), 0))
		node := path.Serve(t, "--memory=64MiB")
		c := testutil.Shm.Dial(t, node.Addr)
		small := pattern.New(1, 100)
		var toDelete []kvstore.Write
		var kept []kvstore.Read
		for i, err := 0, error(nil); !errors.Is(err, kvstore.ErrFull); {
			must(t, err)
			batch := make([]kvstore.Write, 1000)
			for j := range batch {
				batch[j] = kvstore.Write{Key: "small" + key(i), Value: small}
				i++
			}
			err = c.PutBatch(t.Context(), batch)
			for _, w := range batch {
				if w.Err == nil && random.IntN(10) == 0 {
					kept = append(kept, kvstore.Read{Key: w.Key})
				} else {
					toDelete = append(toDelete, w)
				}
			}
		}
		must(t, c.DeleteBatch(t.Context(), toDelete))
		// The paths take turns, since filling a node for each would take minutes.
		count := fill(t, 8<<20, c, path.Dial(t, node.Addr), testutil.GRPC.Dial(t, node.Addr))

		pool := testutil.Status(t, node.Addr).GetPool()
		if fraction := float64(pool.GetUsedBytes()) / float64(pool.GetCapacityBytes()); fraction < 0.85 {
			t.Errorf("live records fill %.0f%% of the memory outside the index", 100*fraction)
		}
		for i := range count {
			wantValue(t, c, key(i), uint64(1000+i))
		}
		must(t, c.GetBatch(t.Context(), kept))
		for _, r := range kept {
			if pattern.Identify(r.Value) != 1 {
				t.Fatalf("%s has changed", r.Key)
			}
		}
	}, testutil.Emulated)
}

func TestClientsOfARestartedNodeUseNothingOld(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const lease = "--lease=300ms"
		node := path.Serve(t, lease)
		c, sleeper := path.Dial(t, node.Addr), startActor(t, path, node)
		for id, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
			old := put(t, c, "k", 100, 100)
			put(t, c, "gone", 100, 1<<20)
			wantValue(t, c, "k", 100)
			ask(t, sleeper, 100, "get", "k")
			reservation, err := c.Reserve(t.Context(), "reserved", 1<<20)
			must(t, err)
			reader, _, err := c.NewReader(t.Context(), "gone")
			must(t, err)

			// This client gets no chance to notice before its next read.
			sleeper.Freeze()
			sleeper.Send("get", "k")
			node.Signal(signal)
			if err := node.Wait(); signal == syscall.SIGTERM {
				must(t, err)
			}
			node = path.Serve(t, lease, "--listen="+node.Addr)
			put(t, path.Dial(t, node.Addr), "k", uint64(id+1), 100)
			sleeper.Resume()
			sleeper.Expect(strconv.Itoa(id + 1))

			wantValue(t, c, "k", uint64(id+1))
			wantError(t, c.Delete(t.Context(), "k", kvstore.IfGeneration(old)), kvstore.ErrConflict)
			_, _, err = c.Get(t.Context(), "gone")
			wantError(t, err, kvstore.ErrNotFound)
			_, err = reservation.Commit(t.Context())
			wantError(t, err, kvstore.ErrUnavailable)
			// Over shm the old memory is still mapped, so the stream can end as it began.
			if value, err := io.ReadAll(reader); !errors.Is(err, kvstore.ErrUnavailable) && pattern.Identify(value) != 100 {
				t.Errorf("a stream from the old node gave other bytes, or %v", err)
			}
			must(t, reader.Close())
		}
	})
}
