package client_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// countedKeys fills the index to its fullest, so that many keys lie past their home.
const countedKeys = 5300

// newReader starts a node whose keys are numbers, and returns a client that has not yet read any of them.
func newReader(t *testing.T, path testutil.Path) *client.Client {
	// The reads of a rail that fails are repeated, and would count twice.
	t.Setenv("UCX_SIM_FAIL_DEVICE", "-1")
	// No lease ends, however slow the machine.
	node := path.Start(t, server.Config{Memory: 32 << 20, Lease: time.Hour, SessionTimeout: time.Hour})
	batch := make([]kvstore.Write, countedKeys)
	for i := range batch {
		batch[i] = kvstore.Write{Key: fmt.Sprint(i), Value: pattern.New(uint64(i+1), 100)}
	}
	must(t, path.Dial(t, node.Addr()).PutBatch(t.Context(), batch))
	return path.Dial(t, node.Addr())
}

// counting runs test with a new reader on each path whose reads are counted.
func counting(t *testing.T, test func(*testing.T, *client.Client)) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) { test(t, newReader(t, path)) }, testutil.Emulated, testutil.RDMA)
}

func costOf(c *client.Client, work func()) (cost ucx.Counts, frames uint64) {
	before, framesBefore := c.Counts()
	work()
	cost, frames = c.Counts()
	cost.Reads, cost.Writes, cost.Batches = cost.Reads-before.Reads, cost.Writes-before.Writes, cost.Batches-before.Batches
	cost.CopiedBytes -= before.CopiedBytes
	return cost, frames - framesBefore
}

func TestASmallGetIsAtMostThreeReadsAndThenOne(t *testing.T) {
	// One key in 13,000 meets another with the same tag, which costs two more reads. Each node draws its own hash seed,
	// and one in a thousand would exceed the bound by chance. So the bound is on the sum of several nodes.
	const nodes, mostSharedTags = 2, 3
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		byReads := map[uint64]int{}
		for range nodes {
			c := newReader(t, path)
			for i := range countedKeys {
				get := func() { wantValue(t, c, fmt.Sprint(i), uint64(i+1)) }
				first, frames := costOf(c, get)
				second, moreFrames := costOf(c, get)
				byReads[min(first.Reads, 4)]++
				if second.Reads != 1 || frames+moreFrames != 0 {
					t.Fatalf("key %d: %d reads at a known location, and %d requests", i, second.Reads, frames+moreFrames)
				}
			}
		}
		t.Log("first gets, by their reads:", byReads)
		if byReads[3] == 0 || byReads[4] > nodes*mostSharedTags {
			t.Error("want some of three reads, and next to none of more")
		}
	}, testutil.Emulated, testutil.RDMA)
}

func TestAMissIsAtMostThreeReads(t *testing.T) {
	counting(t, func(t *testing.T, c *client.Client) {
		var longer int
		for i := range 300 {
			cost, frames := costOf(c, func() {
				_, _, err := c.Get(t.Context(), fmt.Sprint("no", i))
				wantError(t, err, kvstore.ErrNotFound)
			})
			if frames != 0 {
				t.Fatal("a miss sent a request")
			} else if cost.Reads > 3 {
				longer++
			}
		}
		if longer > 2 { // by a shared tag
			t.Errorf("%d misses took more than three reads", longer)
		}
	})
}

func TestABatchOfGetsTakesAFewRoundTrips(t *testing.T) {
	counting(t, func(t *testing.T, c *client.Client) {
		batch := make([]kvstore.Read, 1000)
		for i := range batch {
			batch[i].Key = fmt.Sprint(i)
		}
		// Three steps, of which the second may fill a few bounce buffers, and two more for a shared tag.
		for _, most := range []uint64{12, 6} {
			cost, frames := costOf(c, func() { must(t, c.GetBatch(t.Context(), batch)) })
			t.Logf("%+v", cost)
			if cost.Batches > most || frames != 0 {
				t.Errorf("%d batches and %d requests, want at most %d and none", cost.Batches, frames, most)
			}
			for i := range batch {
				wantPattern(t, batch[i].Value, uint64(i+1))
			}
		}
	})
}

func TestLargeValuesInRegisteredMemoryAreNotCopied(t *testing.T) {
	counting(t, func(t *testing.T, c *client.Client) {
		const size = 5 << 20
		buffer, err := c.Alloc(size)
		must(t, err)
		defer buffer.Free()
		pattern.Fill(buffer.Bytes(), 7)
		if cost, _ := costOf(c, func() { _, err = c.Put(t.Context(), "k", buffer.Bytes()) }); err != nil || cost.Writes == 0 || cost.CopiedBytes != 0 {
			t.Errorf("a put cost %+v: %v", cost, err)
		}
		clear(buffer.Bytes())
		// Only the index and the record's header are copied.
		if cost, frames := costOf(c, func() { _, _, err = c.GetInto(t.Context(), "k", buffer.Bytes()) }); err != nil || cost.CopiedBytes > 17<<10 || frames != 0 {
			t.Errorf("a get cost %+v and %d requests: %v", cost, frames, err)
		}
		wantPattern(t, buffer.Bytes(), 7)
		if cost, _ := costOf(c, func() { wantValue(t, c, "k", 7) }); cost.CopiedBytes < size {
			t.Errorf("a get into other memory cost %+v, so copies are not counted", cost)
		}
	})
}

func TestAnIdleClientAsksOnceAndThenReadsByItselfAgain(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const timeout = 2 * time.Second
		c := path.Dial(t, path.Start(t, server.Config{Memory: 8 << 20, Lease: timeout / 2, SessionTimeout: timeout}).Addr())
		_, err := c.Put(t.Context(), "key", pattern.New(1, 100))
		must(t, err)
		asks := func() bool {
			_, frames := costOf(c, func() { wantValue(t, c, "key", 1) })
			return frames > 0
		}
		// A get also starts a renewal, which now and then ends before the get looks at the lease.
		var asked bool
		for try := 0; try < 3 && !asked; try++ {
			time.Sleep(2 * timeout)
			asked = asks()
		}
		if !asked {
			t.Error("an idle client has kept its lease")
		}
		testutil.Await(t, "a new lease", func() bool { return !asks() })
	}, testutil.Shm)
}
