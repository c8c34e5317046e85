package client_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

var absent kvstore.Generation

// waitDuring waits for the key "k", and makes a change once the wait has had time to begin.
func waitDuring(t *testing.T, c *client.Client, seen kvstore.Generation, change func() error) (kvstore.Info, error) {
	changed := make(chan error)
	time.AfterFunc(50*time.Millisecond, func() { changed <- change() })
	info, err := c.Wait(t.Context(), "k", seen)
	must(t, <-changed)
	return info, err
}

func TestWaitSeesEachKindOfChange(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		var latest kvstore.Generation
		write := func(opts ...kvstore.WriteOption) func() error {
			return func() (err error) {
				latest, err = c.Put(t.Context(), "k", []byte("value"), opts...)
				return err
			}
		}
		for range 2 {
			info, err := waitDuring(t, c, latest, write())
			must(t, err)
			if info.Generation != latest || info.Size != 5 {
				t.Fatalf("got %+v, want %v", info, latest)
			}
		}
		_, err := c.Wait(t.Context(), "k", absent)
		must(t, err)
		_, err = waitDuring(t, c, latest, func() error { return c.Delete(t.Context(), "k") })
		wantError(t, err, kvstore.ErrNotFound)
		must(t, write(kvstore.TTL(100*time.Millisecond))())
		_, err = c.Wait(t.Context(), "k", latest)
		wantError(t, err, kvstore.ErrNotFound)
		_, err = c.Wait(t.Context(), strings.Repeat("k", kvstore.MaxKeySize+1), absent)
		wantError(t, err, kvstore.ErrTooLarge)
		_, err = waitDuring(t, c, absent, c.Close)
		wantError(t, err, kvstore.ErrClosed)
	})
}

func TestWaitsDoNotPollAndHoldUpNothing(t *testing.T) {
	node := testutil.GRPC.Start(t, server.Config{Memory: 8 << 20})
	c := testutil.GRPC.Dial(t, node.Addr())
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := c.Wait(ctx, "k", absent)
	wantError(t, err, context.DeadlineExceeded)
	// A new map makes it look once more.
	if _, frames := c.Counts(); frames > 3 {
		t.Errorf("a wait sent %d requests", frames)
	}
	var waiters sync.WaitGroup
	for i := range 2000 {
		waiters.Go(func() {
			if _, err := c.Wait(t.Context(), fmt.Sprint(i%500), absent); err != nil {
				t.Error(err)
			}
		})
	}
	for i := range 500 {
		put(t, c, fmt.Sprint(i), 1, 100)
	}
	waiters.Wait()
}

// Each side writes as soon as it has seen the other's write, so many fall between a look and a watch.
func TestNoChangeIsMissed(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		ctx, cancel := context.WithTimeout(t.Context(), testutil.Patience)
		defer cancel()
		var sides sync.WaitGroup
		for side := range 2 {
			sides.Go(func() {
				var info kvstore.Info
				var err error
				for turn := side; turn < 300+side && err == nil; turn++ {
					if turn%2 == 0 {
						_, err = c.Put(ctx, fmt.Sprint(side), nil)
					} else {
						info, err = c.Wait(ctx, fmt.Sprint(1-side), info.Generation)
					}
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		sides.Wait()
	})
}

func TestWaitsPastTheLimitsAreRefused(t *testing.T) {
	node := testutil.Shm.Start(t, server.Config{Memory: 2 << 20})
	key := strings.Repeat("k", kvstore.MaxKeySize)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var waiters sync.WaitGroup
	var c *client.Client
	// Four sessions leave the node room for three more.
	const perSession = 16 << 20 / (kvstore.MaxKeySize + 512)
	for session, count := range []int{perSession + 1, perSession + 1, perSession + 1, perSession + 1, 4} {
		c = testutil.Shm.Dial(t, node.Addr())
		ended := make(chan error, count)
		for range count {
			waiters.Go(func() {
				_, err := c.Wait(ctx, key, absent)
				ended <- err
			})
		}
		err := <-ended
		wantError(t, err, kvstore.ErrFull)
		if strings.Contains(err.Error(), "64 MiB") != (session == 4) {
			t.Fatalf("session %d got %v", session, err)
		}
	}
	cancel()
	waiters.Wait()
	testutil.Await(t, "a free session", func() bool {
		briefly, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := c.Wait(briefly, key, absent)
		return errors.Is(err, context.DeadlineExceeded)
	})
}

func TestWaitSeesAnEviction(t *testing.T) {
	c := testutil.Shm.Dial(t, testutil.Shm.Start(t, server.Config{Memory: 4 << 20, Mode: "cache"}).Addr())
	generation, err := c.Put(t.Context(), "k", make([]byte, 3<<20))
	must(t, err)
	_, err = waitDuring(t, c, generation, func() error { _, err := c.Put(t.Context(), "next", make([]byte, 3<<20)); return err })
	wantError(t, err, kvstore.ErrNotFound)
}

func TestWaitLastsThroughSpillingAndARestart(t *testing.T) {
	config := server.Config{Memory: 4 << 20, DataDir: t.TempDir(), Disk: 1 << 30}
	node := testutil.Shm.Start(t, config)
	c := testutil.Shm.Dial(t, node.Addr())
	generation, err := c.Put(t.Context(), "k", make([]byte, 3<<20), kvstore.Whole())
	must(t, err)
	woken := make(chan kvstore.Info)
	go func() {
		info, err := c.Wait(t.Context(), "k", generation)
		if err != nil {
			t.Error(err)
		}
		woken <- info
	}()
	put(t, c, "next", 1, 3<<20)
	config.Listen = node.Addr()
	must(t, node.Close())
	testutil.Shm.Start(t, config)
	latest, err := testutil.Shm.Dial(t, config.Listen).Put(t.Context(), "k", nil)
	must(t, err)
	if (<-woken).Generation != latest {
		t.Error("the wait did not end with the write")
	}
}
