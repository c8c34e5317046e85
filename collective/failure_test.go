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
	inBothMedia(t, func(b bed) {
		for _, c := range []struct{ present, missing []int }{{[]int{0, 2}, []int{1, 3}}, {[]int{1, 2, 3}, []int{0}}} {
			for _, err := range onEach(len(c.present), func(i int) error {
				_, err := Join(b.within(shortLiveness()), b.store, fmt.Sprint(c.missing), 4, c.present[i], b.options(nil)...)
				return err
			}) {
				wantRanks(b, err, "did not join", c.missing...)
				wantError(b, err, context.DeadlineExceeded)
			}
		}
		alone, err := Join(b.Context(), b.store, "small", 1, 0, b.options(nil)...)
		must(b, err)
		_, err = Join(b.within(time.Second), b.store, "small", 2, 1, b.options(nil)...)
		wantRanks(b, errors.Join(err, alone.Close()), "last led a group of 1", 0)
		// Only one of those that wait has a deadline.
		groups := b.join(4)
		for _, err := range onEach(3, func(rank int) error {
			ctx := b.Context()
			if rank == 1 {
				ctx = b.within(shortLiveness())
			}
			return AllReduce(ctx, groups[rank], make([]int8, 1<<20), Sum)
		}) {
			wantRanks(b, err, "rank 3 did not take part in an all-reduce", 3)
		}
	})
}

func TestRanksThatGaveUpWaitingAreNotBlamed(t *testing.T) {
	t.Parallel()
	node := testutil.Shm.Serve(t)
	b := bed{t, testutil.Shm.Dial(t, node.Addr), node.Addr, false}
	for _, err := range onEach(3, func(rank int) error {
		_, err := Join(b.within(shortLiveness()+time.Duration(rank)*time.Second), b.store, "job", 4, rank, apart)
		return err
	}) {
		wantRanks(b, err, "did not join", 3)
	}
}

func TestARankThatLeavesOrIsInterruptedIsNamed(t *testing.T) {
	inBothMedia(t, func(b bed) {
		groups := b.join(2)
		must(b, groups[1].Close())
		wantRanks(b, groups[0].Barrier(b.Context()), "left the group", 1)
		wantError(b, groups[1].Barrier(b.Context()), kvstore.ErrClosed)
		closeAll(groups)

		groups = b.join(3)
		time.AfterFunc(100*time.Millisecond, func() { _ = groups[1].Close() })
		errs := onEach(2, func(rank int) error { return groups[rank].Barrier(b.Context()) })
		wantRanks(b, errs[0], "", 1)
		if errs[1] == nil {
			b.Error("a barrier was passed without rank 2")
		}
	})
}

// crash has a rank do nothing more, and leaves its keys.
func crash(g *Group) {
	g.end(errors.New("crashed"))
	g.stopRenewing()
	g.failure = errClosed
}

func TestANameCanBeUsedAgainAtOnceAfterACrash(t *testing.T) {
	inBothMedia(t, func(b bed) {
		for round := range 6 {
			size := 3 + round%2
			// An attempt that never completed has left an open roster.
			if round%3 == 2 {
				_, err := Join(b.within(50*time.Millisecond), b.store, "job", size, 0, b.options(nil)...)
				wantError(b, err, context.DeadlineExceeded)
			}
			groups := b.join(size, WithScratch(1<<16))
			must(b, errors.Join(onEach(size, func(rank int) error {
				data := []int{round}
				if err := AllReduce(b.Context(), groups[rank], data, Sum); err != nil || data[0] != size*round {
					return errors.Join(err, fmt.Errorf("the sum is %d", data[0]))
				}
				crash(groups[rank])
				return nil
			})...))
		}
	})
}

func TestScratchOutlastsItsTTLAndEvictionAndThenGoes(t *testing.T) {
	inBothMedia(t, func(b bed) {
		alive := shortLiveness()
		groups := b.join(2, WithLiveness(alive))
		must(b, errors.Join(onEach(2, func(rank int) error {
			// Rank 0 has written its part by now.
			for i, start := 0, time.Now(); rank == 1 && (i < 200 || time.Since(start) < 3*alive+2*time.Second); i++ {
				if _, err := b.store.Put(b.Context(), fmt.Sprint(i), make([]byte, 1<<20)); err != nil {
					return err
				}
				time.Sleep(20 * time.Millisecond)
			}
			data := slices.Repeat([]int32{int32(rank + 1)}, 1000)
			if err := AllReduce(b.Context(), groups[rank], data, Sum); err != nil || data[999] != 3 {
				return errors.Join(err, fmt.Errorf("the sum is %d", data[999]))
			}
			return nil
		})...))
		crash(groups[1])
		wantRanks(b, groups[0].Barrier(b.Context()), "died", 1)
		closeAll(groups)
		testutil.Await(b, "the keys to expire", func() bool { return len(b.keys()) == 0 })
		testutil.AwaitStatus(b, b.address, testutil.NothingHeld)
	}, "--mode=cache")
}

// Rank 2 dies after the only rank that watched it has left.
func TestALeaverEndsCallsThatComeMuchLater(t *testing.T) {
	inBothMedia(t, func(b bed) {
		groups := b.join(3, WithLiveness(shortLiveness()))
		must(b, groups[1].Close())
		crash(groups[2])
		testutil.Await(b, "the leaver's keys to expire", func() bool { return !slices.Contains(b.keys(), groups[1].memberKey(1)) })
		wantRanks(b, groups[0].Barrier(b.Context()), "left the group", 1)
	})
}

func TestALostNoticeOrKeyHangsNobody(t *testing.T) {
	inBothMedia(t, func(b bed) {
		groups := b.join(2, WithLiveness(shortLiveness()))
		groups[1].end(errors.New("and the notice of that is lost"))
		wantRanks(b, groups[0].Barrier(b.Context()), "died", 1)
		closeAll(groups)
		if !b.together {
			groups = b.join(2, WithLiveness(shortLiveness()))
			must(b, b.store.Delete(b.Context(), groups[1].folder()+"slot-1-1"))
			wantRanks(b, groups[0].Barrier(b.Context()), "was lost", 1)
		}
	})
}

func TestACallEndsOnceItsClientIsClosedOrTheStoreIsGone(t *testing.T) {
	t.Parallel()
	for _, want := range []error{kvstore.ErrClosed, kvstore.ErrUnavailable} {
		node := testutil.Shm.Serve(t)
		b := bed{t, testutil.Shm.Dial(t, node.Addr), node.Addr, true}
		groups := b.join(2, WithLiveness(shortLiveness()))
		if errors.Is(want, kvstore.ErrClosed) {
			must(t, b.store.Close())
		} else {
			node.Kill()
		}
		wantError(t, groups[0].Barrier(t.Context()), want)
	}
}

func TestAJoinOutlastsTheLossOfItsKeys(t *testing.T) {
	inBothMedia(t, func(b bed) {
		must(b, errors.Join(onEach(3, func(rank int) error {
			if rank == 2 {
				testutil.Await(b, "the roster and two members", func() bool { return len(b.keys()) == 3 })
				if err := b.store.DeleteRange(b.Context(), "job/", "job0"); err != nil {
					return err
				}
			}
			g, err := Join(b.within(testutil.Patience), b.store, "job", 3, rank, b.options([]Option{WithLiveness(shortLiveness())})...)
			if err == nil {
				err = g.Close()
			}
			return err
		})...))
	})
}

func TestMoreRanksThanAreWatchedAtOnce(t *testing.T) {
	inBothMedia(t, func(b bed) {
		const ranks = 3 * fewWatches
		groups := b.join(ranks, WithScratch(1<<16), WithLiveness(time.Minute))
		for _, err := range onEach(ranks-1, func(rank int) error { return groups[rank].Barrier(b.within(shortLiveness())) }) {
			wantRanks(b, err, "did not take part", ranks-1)
		}
	})
}

func shortLiveness() time.Duration {
	if testutil.InVM() {
		return 8 * time.Second
	}
	return 3 * time.Second
}
