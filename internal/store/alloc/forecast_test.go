package alloc

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func TestOnlyBriefPinsPromiseMemory(t *testing.T) {
	const size = 400 << 10
	k := newTracker(t, 1<<20)
	want := func(situation string, growing uint64, contended, spans, short bool) {
		t.Helper()
		got := k.pool.Forecast(2*size, growing)
		if got.Contended != contended || got.FitsBetweenPins != spans || (got.Shortfall > 0) != short {
			t.Errorf("with %s, the forecast is %+v", situation, got)
		}
	}
	k.pool.SetTime(time.Hour)
	shard := k.nextShard()
	block, _ := k.pool.Alloc(shard, size)
	want("a new reservation", 0, true, true, false)
	want("only the reservation that is to grow", block, false, true, false)

	k.pool.SetTime(time.Hour + briefPin)
	want("a reservation that may still be being filled", 0, true, true, false)
	k.pool.SetTime(2 * time.Hour)
	want("an old reservation", 0, false, false, true)

	locked(shard, (*Shard).Unpin, block)
	want("a value", 0, false, true, true)
	locked(shard, (*Shard).Pin, block)
	want("a value that is being read", 0, true, true, true)
	locked(shard, (*Shard).Free, block)
	want("a deleted value that is being read", 0, true, true, false)
}

func TestAReservationThatComesAndGoesIsNeverAShortfall(t *testing.T) {
	const size = 600 << 10
	k := newTracker(t, 1<<20)
	var done atomic.Bool
	var other sync.WaitGroup
	other.Go(func() {
		for s := k.pool.Shard(0); !done.Load(); {
			if block, ok := k.pool.Alloc(s, size); ok {
				locked(s, (*Shard).Free, block)
				locked(s, (*Shard).Unpin, block)
			}
		}
	})
	defer other.Wait()
	defer done.Store(true)
	for range 50_000 {
		if got := k.pool.Forecast(size, 0); got.Shortfall > 0 || got.FitsNow == got.Contended {
			t.Fatalf("the forecast is %+v", got)
		}
	}
}
