//go:build ucx

package device

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/cuda"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// largeValue covers at least four of the windows in which the node's memory is pinned.
const largeValue = 16<<20 + 1

// dialPinning returns a client on shm whose node has room for a large value. When the test ends, it closes the client
// and checks that everything was unpinned, and safely.
func dialPinning(t *testing.T) *client.Client {
	t.Helper()
	onlyPretend(t)
	load(t)
	before := cuda.Variable("pinned_bytes").Load()
	node := testutil.Shm.Start(t, server.Config{Memory: 64 << 20})
	c := testutil.Shm.Dial(t, node.Addr())
	t.Cleanup(func() {
		must(t, c.Close())
		wantCounter(t, "pinned_bytes", before)
		wantCounter(t, "unsafe_unpins", 0)
	})
	return c
}

// resetCounters zeroes the pretend driver's counts of events. A test's own copies count too, so it calls this last.
func resetCounters() {
	for _, name := range []string{"pins", "pins_during_copies", "pinned_copies", "unpinned_copies", "most_running_copies"} {
		cuda.Variable(name).Store(0)
	}
}

func wantCounter(t *testing.T, name string, want int64) {
	t.Helper()
	got := cuda.Variable(name).Load()
	if got != want {
		t.Errorf("%s is %d, want %d", name, got, want)
	}
}

func wantAtLeast(t *testing.T, name string, least int64) {
	t.Helper()
	got := cuda.Variable(name).Load()
	if got < least {
		t.Errorf("%s is %d, want at least %d", name, got, least)
	}
}

// setSwitch sets a switch of the pretend driver until the test ends.
func setSwitch(t *testing.T, name string, value int64) {
	cuda.Variable(name).Store(value)
	t.Cleanup(func() { cuda.Variable(name).Store(0) })
}

// put and getInto use the key "k".
func put(t *testing.T, c *client.Client, value []byte) {
	t.Helper()
	_, err := c.Put(t.Context(), "k", value)
	must(t, err)
}

func getInto(t *testing.T, c *client.Client, to cuda.Buffer) {
	t.Helper()
	_, _, err := c.GetInto(t.Context(), "k", to.Bytes)
	must(t, err)
}

func TestALargeGetIsPinnedAndOverlaps(t *testing.T) {
	c := dialPinning(t)
	put(t, c, pattern.New(1, largeValue))
	first, second := newBuffer(t, 0, make([]byte, largeValue)), newBuffer(t, 1, make([]byte, largeValue))
	setSwitch(t, "delay_microseconds", 50_000)
	resetCounters()
	getInto(t, c, first)
	wantAtLeast(t, "pinned_copies", 5)
	wantCounter(t, "unpinned_copies", 0)
	wantAtLeast(t, "pins_during_copies", 1)

	// The windows are still pinned, and serve another device too.
	resetCounters()
	getInto(t, c, second)
	wantCounter(t, "pins", 0)
	wantCounter(t, "unpinned_copies", 0)
	wantAtLeast(t, "most_running_copies", 2)
	wantPattern(t, first, 1)
	wantPattern(t, second, 1)
}

func TestALargePutIsPinnedAndOverlaps(t *testing.T) {
	c := dialPinning(t)
	value := pattern.New(1, largeValue)
	from := newBuffer(t, 1, value)
	setSwitch(t, "delay_microseconds", 50_000)
	resetCounters()
	put(t, c, from.Bytes)
	wantAtLeast(t, "pinned_copies", 5)
	wantCounter(t, "unpinned_copies", 0)
	wantAtLeast(t, "pins_during_copies", 1)
	got, _, err := c.Get(t.Context(), "k")
	must(t, err)
	if !bytes.Equal(got, value) {
		t.Error("the node has other bytes")
	}
}

func TestTheCopiesOfABatchArePinnedAndOverlap(t *testing.T) {
	const count, size = 8, 1 << 20
	c := dialPinning(t)
	var buffers []cuda.Buffer
	var writes []kvstore.Write
	var reads []kvstore.Read
	for i := range count {
		key := strconv.Itoa(i)
		buffers = append(buffers, newBuffer(t, 0, make([]byte, size)))
		writes = append(writes, kvstore.Write{Key: key, Value: newBuffer(t, 0, pattern.New(uint64(i+1), size)).Bytes})
		reads = append(reads, kvstore.Read{Key: key, Dst: buffers[i].Bytes})
	}
	setSwitch(t, "delay_microseconds", 50_000)
	resetCounters()
	must(t, c.PutBatch(t.Context(), writes))
	wantCounter(t, "unpinned_copies", 0)
	wantAtLeast(t, "most_running_copies", 2)
	resetCounters()
	must(t, c.GetBatch(t.Context(), reads))
	wantCounter(t, "unpinned_copies", 0)
	wantAtLeast(t, "most_running_copies", 2)
	for i, b := range buffers {
		wantPattern(t, b, uint64(i+1))
	}
}

func TestALoneSmallGetPinsNothing(t *testing.T) {
	const size = 256 << 10
	c := dialPinning(t)
	put(t, c, pattern.New(1, size))
	to := newBuffer(t, 0, make([]byte, size))
	resetCounters()
	getInto(t, c, to)
	wantCounter(t, "pins", 0)
	wantPattern(t, to, 1)
}

func TestARefusedPinOnlyLeavesCopiesUnpinned(t *testing.T) {
	c := dialPinning(t)
	log := newDebugLog(t)
	from, to := newBuffer(t, 0, pattern.New(1, largeValue)), newBuffer(t, 0, make([]byte, largeValue))
	setSwitch(t, "pins_fail", 1)
	resetCounters()
	put(t, c, from.Bytes)
	getInto(t, c, to)
	wantCounter(t, "pins", 1)
	wantCounter(t, "pinned_copies", 0)
	wantPattern(t, to, 1)
	wantText(t, log, "cannot pin the node's memory")
}

func TestACancelledGetLeavesNoCopyRunning(t *testing.T) {
	c := dialPinning(t)
	put(t, c, pattern.New(1, largeValue))
	to := newBuffer(t, 0, make([]byte, largeValue))
	getInto(t, c, to)
	setSwitch(t, "delay_microseconds", 200_000)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, _, err := c.GetInto(ctx, "k", to.Bytes)
	wantCounter(t, "running_copies", 0)
	wantError(t, err, context.DeadlineExceeded)
}

// The driver refuses a copy that crosses the edge of a pin, so the memory that users are given must have no pins.
func TestUsersCanStillCopyAReservationThemselves(t *testing.T) {
	c := dialPinning(t)
	from := newBuffer(t, 0, pattern.New(1, largeValue))
	put(t, c, from.Bytes)
	must(t, c.Delete(t.Context(), "k"))
	r, err := c.Reserve(t.Context(), "k", largeValue)
	must(t, err)
	mapped, err := r.Bytes()
	must(t, err)
	from.CopyTo(mapped)
	_, err = r.Commit(t.Context())
	must(t, err)
}

func TestAForkedChildInheritsNoPinnedMemory(t *testing.T) {
	c := dialPinning(t)
	put(t, c, newBuffer(t, 0, pattern.New(1, largeValue)).Bytes)
	staging, err := device.SharedStaging()
	must(t, err)
	// "dc" is the kernel's mark on a mapping that fork does not copy.
	wantText(t, mappingFlags(t, uintptr(cuda.Variable("latest_pin").Load())), " dc")
	wantText(t, mappingFlags(t, memory.Address(staging.Bytes)), " dc")
}

// mappingFlags returns the VmFlags line of the mapping that an address lies in.
func mappingFlags(t *testing.T, address uintptr) string {
	t.Helper()
	smaps, err := os.ReadFile("/proc/self/smaps")
	must(t, err)
	inside := false
	for line := range strings.Lines(string(smaps)) {
		var start, end uintptr
		_, err := fmt.Sscanf(line, "%x-%x", &start, &end)
		if err == nil {
			inside = start <= address && address < end
		} else if inside && strings.HasPrefix(line, "VmFlags:") {
			return line
		}
	}
	return ""
}

func TestADeviceHasItsPCIAddress(t *testing.T) {
	load(t)
	for gpu := range gpus {
		// The locator's cache may have an earlier allocation at this address, so the driver is asked directly.
		allocation, ok := ucx.Locator().Drivers[0].Identify(newBuffer(t, gpu, []byte{1}).Bytes)
		if !ok {
			t.Fatalf("the driver does not know the memory of device %d", gpu)
		}
		want := fmt.Sprintf(`^0000:e%d:00\.0$`, gpu)
		if isReal {
			want = `^[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d$`
		}
		if !regexp.MustCompile(want).MatchString(allocation.Device.PCIAddress) {
			t.Errorf("device %d has the address %q", gpu, allocation.Device.PCIAddress)
		}
	}
}
