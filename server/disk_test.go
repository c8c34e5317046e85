package server_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/remotedram/remotedram/internal/testbed"
	"github.com/remotedram/remotedram/internal/testbed/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// The disk is as slow as can be: it does nothing at all until the test lets it.
func TestASlowDiskHoldsUpNoReadOfMemory(t *testing.T) {
	testbed.Run(t, func(t *testing.T, path testbed.Path) {
		var gate sync.RWMutex
		var reading atomic.Bool
		files := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind == errorfs.OpOpen && strings.Contains(op.Path, "/values/") {
				reading.Store(true)
			}
			gate.RLock()
			defer gate.RUnlock()
			return nil
		}))
		node := path.Start(t, server.Config{Memory: 4 << 20, DataDir: "/data"}.OnFiles(files))
		c, ctx := path.Dial(t, node.Addr()), t.Context()
		put := func(i int) error {
			_, err := c.Put(ctx, fmt.Sprint(i), pattern.New(uint64(i+1), 200_000))
			return err
		}
		get := func(i int) {
			if value, _, err := c.Get(ctx, fmt.Sprint(i)); err != nil || pattern.Identify(value) != uint64(i+1) {
				t.Errorf("key %d is write %d: %v", i, pattern.Identify(value), err)
			}
		}
		const hot, writers = 40, 20
		for i := range hot + 1 {
			testbed.Must(t, put(i))
		}
		testbed.Must(t, c.Flush(ctx))
		// The node sees these reads at once, on every path. A single hit could be halved to none.
		for range 4 {
			reader, _, err := c.NewReader(ctx, fmt.Sprint(hot))
			testbed.Must(t, err)
			testbed.Must(t, reader.Close())
		}

		gate.Lock()
		reading.Store(false)
		results := make([]error, 2*writers)
		var stuck sync.WaitGroup
		stuck.Go(func() { get(0) })
		testbed.Await(t, "a load to reach the disk", reading.Load)
		// With no write on its way, the node would take writers that are slow to fill their room for stuck.
		testbed.Must(t, put(-2))
		for i := range results {
			stuck.Go(func() { results[i] = put(hot + 1 + i) })
		}
		testbed.AwaitStatus(t, node.Addr(), func(s *proto.NodeStatus) bool { return s.GetDisk().GetPendingWrites() > 5 })
		// These share a session with all that waits, and outlast a lease.
		for start := time.Now(); time.Since(start) < 2*time.Second; {
			get(hot)
		}
		short, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		testbed.WantError(t, c.Flush(short), context.DeadlineExceeded)
		gate.Unlock()

		stuck.Wait()
		for i, err := range results {
			if err == nil {
				get(hot + 1 + i)
			} else {
				testbed.WantError(t, err, kvstore.ErrFull)
			}
		}
	}, testbed.Shm, testbed.TCP, testbed.GRPC)
}

func TestANodeWhoseDiskCannotSyncStops(t *testing.T) {
	var broken atomic.Bool
	files := vfs.NewCrashableMem()
	config := server.Config{Listen: "127.0.0.1:0", Memory: 2 << 20, Devices: []string{"none"}, DataDir: "/data", Durability: "sync", Partitions: 8}
	node, err := server.Start(t.Context(), config.OnFiles(errorfs.Wrap(files, errorfs.InjectorFunc(func(op errorfs.Op) error {
		if broken.Load() && op.Kind == errorfs.OpFileSyncData {
			return syscall.EIO
		}
		return nil
	}))))
	testbed.Must(t, err)
	c := testbed.GRPC.Dial(t, node.Addr())
	_, err = c.Put(t.Context(), "k", []byte("synced"))
	testbed.Must(t, err)
	broken.Store(true)
	_, err = c.Put(t.Context(), "k", []byte("not synced"))
	testbed.WantError(t, err, kvstore.ErrOutcomeUnknown)
	<-node.Failed()
	if err := node.Close(); !errors.Is(err, syscall.EIO) || !strings.Contains(err.Error(), "as after a crash") {
		t.Fatalf("Close gave %v", err)
	}
	node, err = server.Start(t.Context(), config.OnFiles(files.CrashClone(vfs.CrashCloneCfg{})))
	testbed.Must(t, err)
	defer node.Close()
	if value, _, err := testbed.GRPC.Dial(t, node.Addr()).Get(t.Context(), "k"); string(value) != "synced" {
		t.Errorf("the key has %q: %v", value, err)
	}
}
