package device

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/testutil/seed"
)

// pinningDriver is a fake driver over host memory. It fails the test if its pins are misused.
type pinningDriver struct {
	Driver
	t     *testing.T
	cache *PinCache
	// other is a second mapping of the cache's memory.
	other []byte
	// onPin and onCopy run during each pin and copy, if they are set. An error fails the operation.
	onPin, onCopy      func() error
	needsCallersThread bool

	mu sync.Mutex // guards the fields below
	// copying has the number of copies under way in each pinned window, by the window's index.
	copying                            map[int]int
	pins, pinnedCopies, unpinnedCopies int
}

// newPinningDriver returns a driver with a cache over six and a half windows of random bytes.
func newPinningDriver(t *testing.T, capacity int) *pinningDriver {
	const size = 6*windowBytes + windowBytes/2
	fd, err := memory.NewFile("test", size)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	mapFile := func() []byte {
		mapping, err := memory.MapFile(fd, size, true)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = mapping.Close() })
		return mapping.Bytes
	}
	d := &pinningDriver{t: t, cache: NewPinCache(mapFile()), other: mapFile(), copying: map[int]int{}}
	d.cache.capacity = capacity
	_, _ = rand.NewChaCha8([32]byte{}).Read(d.other)
	t.Cleanup(func() {
		d.cache.Close()
		d.wantPinned()
	})
	return d
}

func (*pinningDriver) CanCopy() bool   { return true }
func (*pinningDriver) KeepsPins() bool { return false }

func (d *pinningDriver) NeedsCallersThread() bool { return d.needsCallersThread }

// offsetOf returns where host starts in the cache's mapping, and whether it is in that mapping at all.
func (d *pinningDriver) offsetOf(host []byte) (int, bool) {
	offset := memory.Address(host) - memory.Address(d.cache.mapping)
	return int(offset), offset < uintptr(len(d.cache.mapping))
}

func run(hook func() error) error {
	if hook == nil {
		return nil
	}
	return hook()
}

func (d *pinningDriver) Pin(host []byte) (func(), error) {
	err := run(d.onPin)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pins++
	if err != nil {
		return nil, err
	}
	offset, inside := d.offsetOf(host)
	index := offset / windowBytes
	_, pinned := d.copying[index]
	if !inside || offset%windowBytes != 0 || len(host) > windowBytes || pinned || len(d.copying) == d.cache.capacity {
		d.t.Errorf("%d bytes at %d were pinned beside the windows %v", len(host), offset, d.copying)
	}
	d.copying[index] = 0
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		copies, pinned := d.copying[index]
		if copies > 0 || !pinned {
			d.t.Errorf("window %d was unpinned twice, or during a copy", index)
		}
		delete(d.copying, index)
	}, nil
}

// startCopy checks and counts a copy, which lasts until end is called.
func (d *pinningDriver) startCopy(host []byte) (end func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	offset, inside := d.offsetOf(host)
	if !inside {
		d.unpinnedCopies++
		return func() {}
	}
	index := offset / windowBytes
	_, pinned := d.copying[index]
	if !pinned || offset%windowBytes+len(host) > windowBytes {
		d.t.Errorf("a copy of %d bytes at %d is not inside one pin", len(host), offset)
	}
	d.pinnedCopies++
	d.copying[index]++
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.copying[index]--
	}
}

func (d *pinningDriver) Copy(onDevice, host []byte, toDevice bool) error {
	end := d.startCopy(host)
	defer end()
	if err := run(d.onCopy); err != nil {
		return err
	}
	if toDevice {
		copy(onDevice, host)
	} else {
		copy(host, onDevice)
	}
	return nil
}

func (d *pinningDriver) span(offset, size int) Span {
	return Span{OnDevice: make([]byte, size), Offset: offset, Unpinned: d.other[offset:][:size]}
}

// transfer copies spans, and checks that both sides then have the same bytes.
func (d *pinningDriver) transfer(toDevice bool, spans ...Span) {
	d.t.Helper()
	if err := d.cache.Copy(d.t.Context(), &Device{Driver: d}, spans, toDevice); err != nil {
		d.t.Error(err)
	}
	for _, span := range spans {
		if !bytes.Equal(span.OnDevice, span.Unpinned) {
			d.t.Errorf("the %d bytes at %d differ", len(span.OnDevice), span.Offset)
		}
	}
}

// use reads enough of a window to have it pinned.
func (d *pinningDriver) use(index int) { d.transfer(true, d.span(index*windowBytes, pinThreshold)) }

func (d *pinningDriver) wantPinned(want ...int) {
	d.t.Helper()
	d.mu.Lock()
	defer d.mu.Unlock()
	got := slices.Sorted(maps.Keys(d.copying))
	if !slices.Equal(got, want) {
		d.t.Errorf("the windows %v are pinned, want %v", got, want)
	}
}

func (d *pinningDriver) wantCounts(pins, pinnedCopies, unpinnedCopies int) {
	d.t.Helper()
	d.mu.Lock()
	defer d.mu.Unlock()
	got, want := [...]int{d.pins, d.pinnedCopies, d.unpinnedCopies}, [...]int{pins, pinnedCopies, unpinnedCopies}
	if got != want {
		d.t.Errorf("pins, pinned copies and unpinned copies are %v, want %v", got, want)
	}
}

func takeASecond() error {
	time.Sleep(time.Second)
	return nil
}

// Each goroutine has its own third of the mapping. Neighbours share a window, and all compete for the small cache.
func TestConcurrentTransfersMoveEveryByteWithinTheBound(t *testing.T) {
	d := newPinningDriver(t, 2)
	share, testSeed := len(d.other)/3, seed.Of(t)
	parallel.Each(3, func(worker int) {
		random := rand.New(rand.NewPCG(testSeed, uint64(worker)))
		for round := range 20 {
			cuts := []int{random.IntN(share), random.IntN(share), random.IntN(share)}
			slices.Sort(cuts)
			first := d.span(worker*share+cuts[0], cuts[1]-cuts[0])
			second := d.span(worker*share+cuts[1], (cuts[2]-cuts[1])>>random.IntN(24))
			_, _ = rand.NewChaCha8([32]byte{byte(round), 1}).Read(first.OnDevice)
			d.transfer(round%2 == 0, first, second)
		}
	})
}

func TestALargeSpanIsPinnedToItsEdgesAndOnlyOnce(t *testing.T) {
	d := newPinningDriver(t, 8)
	start := 5*windowBytes - 1
	d.transfer(true, d.span(start, len(d.other)-start))
	d.transfer(false, d.span(start, len(d.other)-start))
	d.wantPinned(4, 5, 6)
	d.wantCounts(3, 6, 0)
}

func TestSmallSpansPinOnlyAWindowThatTheyUseOften(t *testing.T) {
	const size = pinThreshold / 8
	d := newPinningDriver(t, 8)
	d.transfer(true, d.span(0, size), d.span(2*windowBytes, size), d.span(4*windowBytes-1, size))
	for range 6 {
		d.transfer(true, d.span(0, size))
	}
	d.wantCounts(0, 0, 10)
	d.transfer(true, d.span(0, size))
	d.transfer(true, d.span(100, 1))
	d.wantPinned(0)
	d.wantCounts(1, 2, 10)
}

func TestTheRememberedDemandIsBounded(t *testing.T) {
	c := NewPinCache(nil)
	for index := range 3 * maxTrackedWindows {
		c.lookUp(index, 1)
	}
	if len(c.demand) > maxTrackedWindows {
		t.Errorf("the demand of %d windows is remembered", len(c.demand))
	}
}

func TestTheLeastRecentlyUsedWindowIsUnpinned(t *testing.T) {
	d := newPinningDriver(t, 3)
	for _, index := range []int{0, 1, 2, 0, 3} {
		d.use(index)
	}
	d.wantPinned(0, 2, 3)
}

func TestAWindowStaysPinnedDuringItsCopy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newPinningDriver(t, 1)
		d.onCopy = takeASecond
		var first sync.WaitGroup
		first.Go(func() { d.use(0) })
		synctest.Wait()
		d.use(1)
		first.Wait()
		d.wantPinned(0)
		d.wantCounts(1, 1, 1)
	})
}

func TestARefusalIsRetriedOnlyAfterADelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newPinningDriver(t, 8)
		d.use(0)
		d.onPin = func() error { return errors.New("refused") }
		d.transfer(true, d.span(0, len(d.other)))
		d.transfer(false, d.span(0, len(d.other)))
		d.wantCounts(2, 3, 12)
		d.onPin = nil
		time.Sleep(pinRetryDelay)
		d.use(1)
		d.wantPinned(0, 1)
	})
}

func TestCopiesOverlapEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newPinningDriver(t, 8)
		d.onCopy = takeASecond
		var batch []Span
		for i := range 2 * concurrentCopies {
			batch = append(batch, d.span(i, 1))
		}
		start := time.Now()
		d.transfer(true, d.span(0, concurrentCopies*windowBytes))
		d.transfer(false, batch...)
		took := time.Since(start)
		if took != 3*time.Second {
			t.Errorf("three rounds of copies took %v", took)
		}
	})
}

// The second pin and the first copy wait for each other, so they finish only if they overlap.
func TestADriverThatNeedsTheCallersThreadCopiesOneByOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newPinningDriver(t, 8)
		d.onCopy, d.needsCallersThread = takeASecond, true
		start := time.Now()
		d.transfer(true, d.span(0, 3*windowBytes))
		if took := time.Since(start); took != 3*time.Second {
			t.Errorf("three copies took %v", took)
		}
	})
}

func TestWithoutAMappingNothingIsPinned(t *testing.T) {
	d := newPinningDriver(t, 8)
	d.cache = NewPinCache(nil)
	d.transfer(true, d.span(0, 2*windowBytes))
	d.wantPinned()
}

func TestPinningOverlapsCopying(t *testing.T) {
	d := newPinningDriver(t, 8)
	meeting := make(chan struct{})
	meetAtCall := func(wanted int32) func() error {
		var calls atomic.Int32
		return func() error {
			if calls.Add(1) != wanted {
				return nil
			}
			select {
			case meeting <- struct{}{}:
			case <-meeting:
			case <-time.After(time.Minute):
				t.Error("a pin or a copy ran alone")
			}
			return nil
		}
	}
	d.onPin, d.onCopy = meetAtCall(2), meetAtCall(1)
	d.transfer(true, d.span(0, 2*windowBytes))
}

func TestAnInterruptedTransferWaitsForItsCopies(t *testing.T) {
	for _, want := range []error{context.Canceled, ErrUnusable} {
		synctest.Test(t, func(t *testing.T) {
			d := newPinningDriver(t, 8)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var started, running atomic.Int32
			d.onCopy = func() error {
				running.Add(1)
				defer running.Add(-1)
				switch {
				case started.Add(1) != concurrentCopies:
					return takeASecond()
				case errors.Is(want, ErrUnusable):
					return errors.New("the device failed")
				}
				cancel()
				return nil
			}
			err := d.cache.Copy(ctx, &Device{Driver: d}, []Span{d.span(0, len(d.other))}, true)
			if !errors.Is(err, want) || running.Load() != 0 || started.Load() > concurrentCopies+1 {
				t.Errorf("got %v with %d of %d copies still running, want %v", err, running.Load(), started.Load(), want)
			}
		})
	}
}
