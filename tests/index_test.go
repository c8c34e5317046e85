package tests

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// indexedNodeMemory is small, so that tiny keys soon fill a node.
const indexedNodeMemory = 4 << 20

// fillNode puts values of one size under a prefix until the node is full, and returns how many fit.
func fillNode(t *testing.T, c *client.Client, prefix string, size, perBatch int) int {
	t.Helper()
	value := pattern.New(1, size)
	batch := make([]kvstore.Write, perBatch)
	for count := 0; count*size <= indexedNodeMemory; count += perBatch {
		for i := range batch {
			batch[i] = kvstore.Write{Key: fmt.Sprint(prefix, count+i), Value: value}
		}
		err := c.PutBatch(t.Context(), batch)
		if errors.Is(err, kvstore.ErrFull) {
			return count
		}
		must(t, err)
	}
	t.Fatal("the node holds more than its memory")
	return 0
}

// growAndShrinkIndex fills a node with tiny keys, deletes them, and waits for the index to shrink.
// It calls grown while the index is at its largest.
func growAndShrinkIndex(t *testing.T, node testutil.Node, c *client.Client, grown func()) {
	t.Helper()
	fillNode(t, c, "tiny/", 16, 1000)
	indexBytes := testutil.Status(t, node.Addr).GetMemory().GetIndexBytes()
	if indexBytes < indexedNodeMemory/8 {
		t.Fatalf("tiny keys grew the index to only %d bytes", indexBytes)
	}
	grown()
	must(t, c.DeleteRange(t.Context(), "tiny/", "tiny0"))
	testutil.AwaitStatus(t, node.Addr, func(s *proto.NodeStatus) bool {
		return s.GetMemory().GetIndexBytes() == layout.SegmentSize
	})
}

// putKept stores the keys that stay while the index changes. Every other one has a large value.
func putKept(t *testing.T, c *client.Client) {
	t.Helper()
	for i := range keptKeys {
		put(t, c, key(i), uint64(i+1), 100+i%2*layout.SmallRecord)
	}
}

const keptKeys = 40

func TestTheIndexGivesItsMemoryBackToValues(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		// No lease is renewed, so the reader has to find out by itself that the index has shrunk.
		node := path.Serve(t, fmt.Sprint("--memory=", indexedNodeMemory), "--lease=1h", "--session-timeout=1h")
		writer := path.Dial(t, node.Addr)
		putKept(t, writer)
		const large = 64 << 10
		before := fillNode(t, writer, "large/", large, 1)
		must(t, writer.DeleteRange(t.Context(), "large/", "large0"))

		var reader *client.Client
		var requests int
		growAndShrinkIndex(t, node, writer, func() {
			var err error
			reader, err = client.Dial(t.Context(), node.Addr, client.WithTransport(path.Transport), client.WithDevices(path.Devices),
				client.WithObserver(func(e client.Event) {
					if !e.OneSided {
						requests++
					}
				}))
			must(t, err)
			t.Cleanup(func() { must(t, reader.Close()) })
			// These reads fill the reader's cache with slots that are about to be freed.
			for i := range keptKeys / 2 {
				wantValue(t, reader, key(i), uint64(i+1))
			}
		})
		after := fillNode(t, writer, "large/", large, 1)
		if after < before {
			t.Errorf("the node holds %d large values, and held %d when it was new", after, before)
		}

		requests = 0
		for i := range keptKeys {
			wantValue(t, reader, key(i), uint64(i+1))
			_, _, err := reader.Get(t.Context(), fmt.Sprint("tiny/", i))
			wantError(t, err, kvstore.ErrNotFound)
		}
		if requests > 0 {
			t.Errorf("%d gets were requests to the node", requests)
		}
	}, testutil.Shm, testutil.Emulated, testutil.RDMA)
}

func TestGetsAreRightWhileTheIndexGrowsAndShrinks(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, fmt.Sprint("--memory=", indexedNodeMemory))
		writer, reader := path.Dial(t, node.Addr), path.Dial(t, node.Addr)
		putKept(t, writer)
		var done atomic.Bool
		var reading sync.WaitGroup
		defer reading.Wait()
		defer done.Store(true)
		reading.Go(func() {
			for i := 0; !done.Load(); i = (i + 1) % keptKeys {
				value, _, err := reader.Get(t.Context(), key(i))
				if err != nil || pattern.Identify(value) != uint64(i+1) {
					t.Errorf("%s has %d bytes that are not its own: %v", key(i), len(value), err)
					return
				}
			}
		})
		for range fewerInVM(testutil.Repeats(1, 2), 1) {
			growAndShrinkIndex(t, node, writer, func() {})
			fillNode(t, writer, "large/", 64<<10, 1)
			must(t, writer.DeleteRange(t.Context(), "large/", "large0"))
		}
	}, testutil.Shm, testutil.Emulated, testutil.RDMA)
}
