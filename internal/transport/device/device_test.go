package device

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/testutil/seed"
	"github.com/remotedram/remotedram/kvstore"
)

// hostDriver is a fake driver over host memory. It reports every buffer as an allocation on a new device.
type hostDriver struct {
	Driver
	copying func()
}

func (*hostDriver) CanCopy() bool   { return true }
func (*hostDriver) KeepsPins() bool { return true }

func (*hostDriver) Pin([]byte) (func(), error) { return nil, errors.ErrUnsupported }

func (d *hostDriver) Identify(b []byte) (Allocation, bool) {
	return Allocation{memory.Address(b), memory.Address(b) + uintptr(len(b)), &Device{Driver: d}}, true
}

func (d *hostDriver) Copy(onDevice, host []byte, toDevice bool) error {
	if staging, _ := SharedStaging(); memory.Address(host)-memory.Address(staging.Bytes) >= uintptr(len(staging.Bytes)) {
		return errors.New("this memory would stay pinned after it is unmapped")
	}
	d.copying()
	if toDevice {
		copy(onDevice, host)
	} else {
		copy(host, onDevice)
	}
	return nil
}

func TestALaterAllocationReplacesThoseThatItOverlaps(t *testing.T) {
	l, space := Locator{Drivers: []Driver{new(hostDriver)}}, make([]byte, 3*maxCached)
	at := func(start, end int) *Device {
		d, _ := l.Locate(space[start:end], kvstore.MemoryAuto)
		return d
	}
	first, second, third := at(10, 20), at(20, 30), at(30, 40)
	if at(19, 20) != first || at(20, 21) != second || first == second {
		t.Error("allocations were not remembered apart")
	}
	if wide := at(5, 25); at(12, 13) != wide || at(27, 28) == second || at(30, 31) != third {
		t.Error("an allocation did not replace just those that it overlaps")
	}
	for i := range space {
		at(i, i+1)
	}
	if len(l.cache) > maxCached {
		t.Errorf("%d allocations are remembered", len(l.cache))
	}
}

func move(t *testing.T, buffers []Buffer, toDevice bool, transfer func([]Segment) error) error {
	t.Helper()
	staging, err := SharedStaging()
	if err != nil {
		t.Fatal(err)
	}
	return staging.Move(t.Context(), buffers, toDevice, transfer)
}

func TestStagingMovesEveryByte(t *testing.T) {
	random, d := rand.New(rand.NewPCG(seed.Of(t), 0)), &Device{Driver: &hostDriver{copying: func() {}}}
	for batch := range 10 {
		var buffers []Buffer
		var remote [][]byte
		for i := range random.IntN(3 * batchSegments) {
			size := random.IntN(4)
			if i%700 == 0 {
				size = random.IntN(2 * batchBytes)
			}
			b := make([]byte, 2*size)
			_, _ = rand.NewChaCha8([32]byte{byte(i), byte(i >> 8)}).Read(b)
			buffers, remote = append(buffers, Buffer{b[:size], d}), append(remote, b[size:])
		}
		toDevice := batch%2 == 0
		err := move(t, buffers, toDevice, func(segments []Segment) error {
			for _, s := range segments {
				if toDevice {
					copy(s.Host, remote[s.Index][s.Offset:])
				} else {
					copy(remote[s.Index][s.Offset:], s.Host)
				}
			}
			return nil
		})
		for i := range buffers {
			if err != nil || !bytes.Equal(buffers[i].Bytes, remote[i]) {
				t.Fatalf("buffer %d differs, or %v", i, err)
			}
		}
	}
}

// The transfer has three batches. Each batch's second stage waits to meet the next batch's first stage, which happens
// only if the two overlap.
func TestCopiesOverlapTransfers(t *testing.T) {
	for _, toDevice := range []bool{false, true} {
		meeting := make(chan struct{})
		stage := func(isSecond bool) func() {
			var batch int
			return func() {
				batch++
				if isSecond && batch == 3 || !isSecond && batch == 1 {
					return
				}
				select {
				case meeting <- struct{}{}:
				case <-meeting:
				case <-time.After(time.Minute):
					t.Error("a stage ran alone")
				}
			}
		}
		transferring, d := stage(!toDevice), &Device{Driver: &hostDriver{copying: stage(toDevice)}}
		if err := move(t, []Buffer{{make([]byte, 3*batchBytes), d}}, toDevice, func([]Segment) error { transferring(); return nil }); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAFailureFreesItsStagingBuffers(t *testing.T) {
	failure, d := errors.New("lost"), &Device{Driver: &hostDriver{copying: func() {}}}
	for range maxTransfers + 1 {
		if err := move(t, []Buffer{{make([]byte, 1), d}}, true, func([]Segment) error { return failure }); !errors.Is(err, failure) {
			t.Fatal(err)
		}
	}
}

func TestADriverThatKeepsPinsSeesOnlyTheStaging(t *testing.T) {
	d, from := &Device{Driver: &hostDriver{copying: func() {}}}, bytes.Repeat([]byte("0123456"), batchBytes/2)
	onDevice, back := make([]byte, len(from)), make([]byte, len(from))
	if err := errors.Join(d.Fill(onDevice, from), d.Copy(onDevice, back, false)); err != nil || !bytes.Equal(back, from) {
		t.Fatal("the bytes differ, or", err)
	}
}
