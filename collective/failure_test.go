package collective

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
)

func TestMissingRanksAreNamed(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		for _, c := range []struct{ present, missing []int }{{[]int{0, 2}, []int{1, 3}}, {[]int{1, 2, 3}, []int{0}}} {
			for _, err := range onEach(len(c.present), func(i int) error {
				_, err := Join(f.timeout(shortLiveness()), f.clientOf(c.present[i]), fmt.Sprint(c.missing), 4, c.present[i])
				return err
			}) {
				wantRanks(f, err, "did not join", c.missing...)
				wantError(f, err, context.DeadlineExceeded)
			}
		}
		alone, err := Join(f.Context(), f.clientOf(0), "small", 1, 0)
		must(f, err)
		_, err = Join(f.timeout(time.Second), f.clientOf(1), "small", 2, 1)
		wantRanks(f, errors.Join(err, alone.Close()), "last led a group of 1", 0)
		// Only one of the waiting ranks has a deadline.
		groups := f.join(4)
		for _, err := range onEach(3, func(rank int) error {
			ctx := f.Context()
			if rank == 1 {
				ctx = f.timeout(shortLiveness())
			}
			return AllReduce(ctx, groups[rank], make([]int8, 1<<20), Sum)
		}) {
			wantRanks(f, err, "rank 3 did not take part in an all-reduce", 3)
		}
	})
}

func TestRanksThatGaveUpWaitingAreNotBlamed(t *testing.T) {
	t.Parallel()
	node := testutil.Shm.Serve(t)
	f := newFixture(t, node.Addr, false)
	for _, err := range onEach(3, func(rank int) error {
		_, err := Join(f.timeout(shortLiveness()+time.Duration(rank)*time.Second), f.clientOf(rank), "job", 4, rank)
		return err
	}) {
		wantRanks(f, err, "did not join", 3)
	}
}

func TestARankThatLeavesOrIsInterruptedIsNamed(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		groups := f.join(2)
		must(f, groups[1].Close())
		wantRanks(f, groups[0].Barrier(f.Context()), "left the group", 1)
		wantError(f, groups[1].Barrier(f.Context()), kvstore.ErrClosed)
		closeAll(groups)

		groups = f.join(3)
		time.AfterFunc(100*time.Millisecond, func() { _ = groups[1].Close() })
		errs := onEach(2, func(rank int) error { return groups[rank].Barrier(f.Context()) })
		wantRanks(f, errs[0], "", 1)
		if errs[1] == nil {
			f.Error("a barrier was passed without rank 2")
		}
	})
}

// crash stops a rank as if its process had died: it tells nobody, and leaves its keys to expire.
func crash(g *Group) {
	g.end(errors.New("crashed"))
	g.stopRenewing()
	g.failure = errGroupClosed
}

func TestANameCanBeUsedAgainAtOnceAfterACrash(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		for round := range 6 {
			size := 3 + round%2
			// An attempt that never completed has left an open roster.
			if round%3 == 2 {
				_, err := Join(f.timeout(50*time.Millisecond), f.clientOf(0), "job", size, 0)
				wantError(f, err, context.DeadlineExceeded)
			}
			groups := f.join(size, WithScratch(1<<16))
			must(f, errors.Join(onEach(size, func(rank int) error {
				data := []int{round}
				if err := AllReduce(f.Context(), groups[rank], data, Sum); err != nil || data[0] != size*round {
					return errors.Join(err, fmt.Errorf("the sum is %d", data[0]))
				}
				crash(groups[rank])
				return nil
			})...))
		}
	})
}

func TestScratchOutlastsItsTTLAndEvictionAndThenGoes(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		alive := shortLiveness()
		groups := f.join(2, WithLiveness(alive))
		must(f, errors.Join(onEach(2, func(rank int) error {
			// Rank 0 has written its part by now.
			for i, start := 0, time.Now(); rank == 1 && (i < 200 || time.Since(start) < 3*alive+2*time.Second); i++ {
				if _, err := f.client.Put(f.Context(), fmt.Sprint(i), make([]byte, 1<<20)); err != nil {
					return err
				}
				time.Sleep(20 * time.Millisecond)
			}
			data := slices.Repeat([]int32{int32(rank + 1)}, 1000)
			if err := AllReduce(f.Context(), groups[rank], data, Sum); err != nil || data[999] != 3 {
				return errors.Join(err, fmt.Errorf("the sum is %d", data[999]))
			}
			return nil
		})...))
		crash(groups[1])
		wantRanks(f, groups[0].Barrier(f.Context()), "died", 1)
		closeAll(groups)
		testutil.Await(f, "the keys to expire", func() bool { return len(f.keys()) == 0 })
		testutil.AwaitStatus(f, f.address, testutil.NothingHeld)
	}, "--mode=cache")
}

// Rank 2 dies after the only rank that watched it has left.
func TestARankThatLeftFailsCallsThatComeMuchLater(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		groups := f.join(3, WithLiveness(shortLiveness()))
		must(f, groups[1].Close())
		crash(groups[2])
		testutil.Await(f, "the keys of the rank that left to expire", func() bool { return !slices.Contains(f.keys(), groups[1].memberKey(1)) })
		wantRanks(f, groups[0].Barrier(f.Context()), "left the group", 1)
	})
}

func TestALostNoticeOrKeyHangsNobody(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		groups := f.join(2, WithLiveness(shortLiveness()))
		groups[1].end(errors.New("and the notice of that is lost"))
		wantRanks(f, groups[0].Barrier(f.Context()), "died", 1)
		closeAll(groups)
		if !f.sharedMemory {
			groups = f.join(2, WithLiveness(shortLiveness()))
			must(f, f.client.Delete(f.Context(), groups[1].keyPrefix()+"slot-1-1"))
			wantRanks(f, groups[0].Barrier(f.Context()), "was lost", 1)
		}
	})
}

func TestACallEndsOnceItsClientIsClosedOrTheStoreIsGone(t *testing.T) {
	t.Parallel()
	for _, want := range []error{kvstore.ErrClosed, kvstore.ErrUnavailable} {
		node := testutil.Shm.Serve(t)
		f := newFixture(t, node.Addr, true)
		groups := f.join(2, WithLiveness(shortLiveness()))
		if errors.Is(want, kvstore.ErrClosed) {
			must(t, f.client.Close())
		} else {
			node.Kill()
		}
		wantError(t, groups[0].Barrier(t.Context()), want)
	}
}

func TestAJoinOutlastsTheLossOfItsKeys(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		must(f, errors.Join(onEach(3, func(rank int) error {
			if rank == 2 {
				testutil.Await(f, "the roster and two members", func() bool { return len(f.keys()) == 3 })
				if err := f.client.DeleteRange(f.Context(), "job/", "job0"); err != nil {
					return err
				}
			}
			g, err := Join(f.timeout(testutil.Patience), f.clientOf(rank), "job", 3, rank, WithLiveness(shortLiveness()))
			if err == nil {
				err = g.Close()
			}
			return err
		})...))
	})
}

func TestMoreRanksThanAreWatchedAtOnce(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		const ranks = 3 * stepWatches
		groups := f.join(ranks, WithScratch(1<<16), WithLiveness(time.Minute))
		for _, err := range onEach(ranks-1, func(rank int) error { return groups[rank].Barrier(f.timeout(shortLiveness())) }) {
			wantRanks(f, err, "did not take part", ranks-1)
		}
	})
}

func shortLiveness() time.Duration {
	if testutil.InVM() {
		return 8 * time.Second
	}
	return 3 * time.Second
}
