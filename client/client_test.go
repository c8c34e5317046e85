package client_test

import (
	"context"
	"errors"
	"math"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/kvstoretest"
	"github.com/remotedram/remotedram/server"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must, wantError = testutil.Must, testutil.WantError

// onEveryPath runs test with a client of a new node. The node's memory is in
// several regions, and must all come back from the client afterwards.
func onEveryPath(t *testing.T, test func(*testing.T, *client.Client), paths ...testutil.Path) {
	t.Helper()
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 32 << 20, MaxRegion: 6 << 20})
		test(t, path.Dial(t, node.Addr()))
		testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
	}, paths...)
}

func put(t *testing.T, c *client.Client, key string, id uint64, size int) {
	t.Helper()
	_, err := c.Put(t.Context(), key, pattern.New(id, size))
	must(t, err)
}

func wantValue(t *testing.T, c *client.Client, key string, id uint64) {
	t.Helper()
	value, _, err := c.Get(t.Context(), key)
	must(t, err)
	wantPattern(t, value, id)
}

func wantPattern(t *testing.T, value []byte, id uint64) {
	t.Helper()
	if got := pattern.Identify(value); got != id {
		t.Fatalf("%d bytes are of write %d, want %d", len(value), got, id)
	}
}

func TestConformance(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) { kvstoretest.Run(t, c) }, testutil.All...)
}

func TestDialTakesTheFirstAddressThatAnswersAndTheBestPath(t *testing.T) {
	node := testutil.Shm.Start(t, server.Config{Memory: 2 << 20})
	closed, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, closed.Close())
	c, err := client.Dial(t.Context(), closed.Addr().String()+", "+node.Addr())
	must(t, err)
	defer c.Close()
	if path := c.Path(); path.String() != "shm (one-sided)" || path.Address != node.Addr() {
		t.Errorf("the path is %+v", path)
	}
	_, err = client.Dial(t.Context(), closed.Addr().String())
	wantError(t, err, kvstore.ErrUnavailable)
}

func TestDialNamesWhatIsWrong(t *testing.T) {
	testutil.NeedUCX(t)
	node := testutil.Shm.Start(t, server.Config{Memory: 2 << 20})
	for want, option := range map[string]client.Option{
		`"rdma" is not auto, shm`:             client.WithTransport("rdma"),
		`"mlx9_9" is missing or down; found:`: client.WithDevices("mlx9_9"),
	} {
		if _, err := client.Dial(t.Context(), node.Addr(), option); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestDialKeepsItsDeadlineWithASilentServer(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer silent.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err = client.Dial(ctx, silent.Addr().String())
	wantError(t, err, context.DeadlineExceeded)
}

func TestCloseEndsCallsUnderWay(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		var started, ended sync.WaitGroup
		for worker := range 24 {
			started.Add(1)
			ended.Go(func() {
				value := pattern.New(1, 1<<(worker%15+4))
				var err error
				for i := 0; err == nil && i < 1_000_000; i++ {
					_, err = c.Put(t.Context(), "k", value)
					if err == nil {
						_, _, err = c.Get(t.Context(), "k")
					}
					if i == 0 {
						started.Done()
					}
				}
				if !errors.Is(err, kvstore.ErrClosed) {
					t.Errorf("a call ended with %v", err)
				}
			})
		}
		started.Wait()
		must(t, c.Close())
		ended.Wait()
		_, err := c.Alloc(1)
		wantError(t, err, kvstore.ErrClosed)
	}, testutil.Abrupt...)
}

// Deadlines fall at every stage of large gets and puts. None may leave a buffer
// in use, memory held, or a value that no write made.
func TestDeadlinesLeaveNothingBehind(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		const size = 6 << 20
		buffer, err := c.Alloc(size)
		must(t, err)
		defer buffer.Free()
		put(t, c, "k", 1, size)
		for wait := time.Microsecond; wait < 50*time.Millisecond; wait += wait / 2 {
			pattern.Fill(buffer.Bytes(), uint64(wait))
			ctx, cancel := context.WithTimeout(t.Context(), wait)
			_, putErr := c.Put(ctx, "k", buffer.Bytes())
			cancel()
			clear(buffer.Bytes())

			ctx, cancel = context.WithTimeout(t.Context(), wait)
			_, _, getErr := c.GetInto(ctx, "k", buffer.Bytes())
			cancel()
			pattern.Fill(buffer.Bytes(), 2)

			for _, err := range []error{putErr, getErr} {
				if err != nil {
					wantError(t, err, context.DeadlineExceeded)
				}
			}
			value, _, err := c.Get(t.Context(), "k")
			must(t, err)
			id := pattern.Identify(value)
			if applied := id == uint64(wait); id == 0 || applied != (putErr == nil) && !errors.Is(putErr, kvstore.ErrOutcomeUnknown) {
				t.Fatalf("after a put that gave %v, the key holds write %d", putErr, id)
			}
			wantPattern(t, buffer.Bytes(), 2)
		}
	}, testutil.AbruptWithUCX...)
}

func TestRegisteredMemoryWorksInPartsAndAfterClose(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		const size = 7<<20 + 1
		allocated, err := c.Alloc(size + 100)
		must(t, err)
		defer allocated.Free()
		own := make([]byte, size+100)
		registered, err := c.Register(own[:size/2])
		must(t, err)
		defer registered.Free()
		whole, err := c.Register(own)
		must(t, err)

		from, to := allocated.Bytes()[13:][:size], own[99:][:size]
		for id := range uint64(3) {
			pattern.Fill(from, id+1)
			_, err = c.Put(t.Context(), "k", from)
			must(t, err)
			_, _, err = c.GetInto(t.Context(), "k", to)
			must(t, err)
			wantPattern(t, to, id+1)
			from, to = to, from
			if id == 1 {
				whole.Free()
			}
		}
		must(t, c.Close())
		wantPattern(t, allocated.Bytes()[13:][:size], 3)
	})
}

func TestCallsShorterThanAConnectStillGetASession(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		config := server.Config{Memory: 2 << 20, Lease: 500 * time.Millisecond, Partitions: 16}
		node := path.Start(t, config)
		c := path.Dial(t, node.Addr())
		must(t, node.Close())
		config.Listen = node.Addr()
		path.Start(t, config)
		testutil.Await(t, "a new session", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Microsecond)
			defer cancel()
			_, _ = c.Stat(ctx, "k")
			return testutil.Status(t, node.Addr()).GetSessions() == 1
		})
		put(t, c, "k", 1, 100)
	})
}

func TestAPutWaitsForTheRoomThatItsBatchMakes(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		put(t, c, "old", 1, 20<<20)
		must(t, c.PutBatch(t.Context(), []kvstore.Write{{Key: "old"}, {Key: "new", Value: pattern.New(2, 20<<20)}}))
		wantValue(t, c, "new", 2)
	}, testutil.Shm, testutil.TCP, testutil.GRPC)
}

func TestAllocAndFillRefuseWhatCannotWork(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		_, err := c.Alloc(math.MaxInt)
		wantError(t, err, kvstore.ErrTooLarge)
		r, err := c.Reserve(t.Context(), "k", 100)
		must(t, err)
		defer r.Abort()
		must(t, c.Close())
		wantError(t, r.Fill(t.Context(), []byte("late"), 0), kvstore.ErrClosed)
	})
}

// The doorbell of a cancelled call's reply rings while its session is being unmapped.
func TestAClientOnSharedMemoryClosesWhileRepliesArrive(t *testing.T) {
	address := testutil.Shm.Start(t, server.Config{Memory: 8 << 20}).Addr()
	for range 50 {
		c := testutil.Shm.Dial(t, address)
		var callers sync.WaitGroup
		for range 8 {
			callers.Go(func() {
				var err error
				for err == nil {
					_, err = c.Put(t.Context(), "k", nil)
				}
			})
		}
		put(t, c, "other", 1, 100)
		must(t, c.Close())
		callers.Wait()
	}
	testutil.AwaitStatus(t, address, testutil.NothingHeld)
}
