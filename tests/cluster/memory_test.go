package cluster

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// A node with smallMemory has room for only two values of bulkySize at once.
const smallMemory, bulkySize = "--memory=8MiB", 3 << 20

// onSmallClusters runs a test on three small nodes that spill, and on three that evict.
func onSmallClusters(t *testing.T, path testutil.Path, test func(t *testing.T, cluster *testutil.Cluster, evicts bool)) {
	t.Helper()
	t.Run("disk", func(t *testing.T) { test(t, path.ServeDurableCluster(t, 3, few, smallMemory), false) })
	t.Run("cache", func(t *testing.T) { test(t, path.ServeCluster(t, 3, few, smallMemory, "--mode=cache"), true) })
}

// wantBulkyValues checks the first count keys. If the cluster evicts, it is enough that some of them are left.
func wantBulkyValues(t *testing.T, c *client.Client, count int, evicts bool) {
	t.Helper()
	var found int
	for i := range count {
		value, _, err := c.Get(t.Context(), key(i))
		if evicts && err != nil {
			wantError(t, err, kvstore.ErrNotFound)
			continue
		}
		must(t, err)
		if pattern.Identify(value) != uint64(i+1) {
			t.Errorf("%s has write %d", key(i), pattern.Identify(value))
		}
		found++
	}
	if found == 0 {
		t.Error("no value is left")
	}
}

func awaitNothingHeld(t *testing.T, cluster *testutil.Cluster) {
	t.Helper()
	cluster.Await(func(s *proto.StatusResponse) bool {
		return !slices.ContainsFunc(s.GetNodes(), func(n *proto.NodeStatus) bool { return !testutil.NothingHeld(n) })
	})
}

func TestCpCopiesMoreFilesAtOnceThanMemoryHolds(t *testing.T) {
	const files = 32
	source := t.TempDir()
	for i := range files {
		must(t, os.WriteFile(filepath.Join(source, key(i)), pattern.New(uint64(i+1), bulkySize), 0o600))
	}
	onSmallClusters(t, testutil.Shm, func(t *testing.T, cluster *testutil.Cluster, evicts bool) {
		rdram(t, 0, fmt.Sprintf("cp -r --jobs=%d %s rdram://%s/", files, source, cluster.Nodes[0].Addr))
		wantBulkyValues(t, testutil.Shm.Dial(t, cluster.Addr()), files, evicts)
	})
}

// waysToWrite are all the calls that store a value.
var waysToWrite = []func(ctx context.Context, c *client.Client, key string, value []byte) error{
	func(ctx context.Context, c *client.Client, key string, value []byte) error {
		_, err := c.Put(ctx, key, value, kvstore.IfAbsent())
		return err
	},
	func(ctx context.Context, c *client.Client, key string, value []byte) error {
		return c.PutBatch(ctx, []kvstore.Write{{Key: key + "/small", Value: []byte("small")}, {Key: key, Value: value}})
	},
	func(ctx context.Context, c *client.Client, key string, value []byte) error {
		r, err := c.Reserve(ctx, key, int64(len(value)), kvstore.IfAbsent())
		if err != nil {
			return err
		}
		defer r.Abort()
		err = r.Fill(ctx, value, 0)
		if err == nil {
			_, err = r.Commit(ctx)
		}
		return err
	},
	func(ctx context.Context, c *client.Client, key string, value []byte) error {
		w, err := c.NewWriter(ctx, key, kvstore.IfAbsent(), kvstore.Whole())
		if err != nil {
			return err
		}
		defer w.Abort()
		for piece := range slices.Chunk(value, 300_000) {
			_, err = w.Write(piece)
			if err != nil {
				return err
			}
		}
		_, err = w.Commit()
		return err
	},
}

func TestWritersOfEveryKindWaitForEachOthersMemory(t *testing.T) {
	const writers, values = 8, 24
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		onSmallClusters(t, path, func(t *testing.T, cluster *testutil.Cluster, evicts bool) {
			var group errgroup.Group
			for writer := range writers {
				c, write := path.Dial(t, cluster.Addr()), waysToWrite[writer%len(waysToWrite)]
				group.Go(func() (err error) {
					for i := writer; i < values && err == nil; i += writers {
						err = write(t.Context(), c, key(i), pattern.New(uint64(i+1), bulkySize))
					}
					return err
				})
			}
			must(t, group.Wait())
			wantBulkyValues(t, path.Dial(t, cluster.Addr()), values, evicts)
			awaitNothingHeld(t, cluster)
		})
	}, testutil.SomeOf(realPaths, testutil.Shm, testutil.TCP)...)
}

// Each reservation takes most of the node that is the other's backup, so one of them has to let go.
func TestCommitsThatNeedEachOthersMemoryBothSucceed(t *testing.T) {
	const size = 5 << 20
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		cluster := path.ServeDurableCluster(t, 2, few, smallMemory, "--replicas=2")
		c, m := path.Dial(t, cluster.Addr()), testutil.MapOf(t, cluster.Nodes[0].Addr)
		var keys [2]string
		var reservations [2]*client.Reservation
		for i, node := range cluster.Nodes {
			keys[i] = testutil.KeyOn(t, m, node.Addr)
			meta := []byte(keys[i])
			r, err := c.Reserve(t.Context(), keys[i], size, kvstore.Meta(meta), kvstore.Whole())
			must(t, err)
			clear(meta)
			must(t, r.Fill(t.Context(), pattern.New(uint64(i+1), size), 0))
			reservations[i] = r
		}
		var generations [2]kvstore.Generation
		var group errgroup.Group
		for i, r := range reservations {
			group.Go(func() (err error) {
				generations[i], err = r.Commit(t.Context())
				return err
			})
		}
		must(t, group.Wait())
		for i, key := range keys {
			value, info, err := c.Get(t.Context(), key)
			must(t, err)
			if pattern.Identify(value) != uint64(i+1) || info.Generation != generations[i] || string(info.Meta) != key {
				t.Errorf("%s has write %d and %+v", key, pattern.Identify(value), info)
			}
		}
		awaitNothingHeld(t, cluster)
	}, realPaths...)
}

func TestAWriteWaitsOnlyForMemoryThatMayComeBack(t *testing.T) {
	node := testutil.Shm.Serve(t, smallMemory)
	c, value := testutil.Shm.Dial(t, node.Addr), pattern.New(1, bulkySize)
	_, err := c.Put(t.Context(), "stored", value)
	must(t, err)
	other, err := c.Reserve(t.Context(), "other", bulkySize)
	must(t, err)
	wantFull := func(value []byte) {
		t.Helper()
		_, err := c.Put(t.Context(), "k", value)
		wantError(t, err, kvstore.ErrFull)
		if strings.Contains(err.Error(), request.ErrBusy.Error()) {
			t.Fatalf("the write took the store for busy to the end: %v", err)
		}
	}

	// This value would not fit even without the reservation, so the put must not wait. If it did, the reservation
	// would be too old for the next step.
	wantFull(make([]byte, 2*bulkySize))
	// This value would fit without the reservation, so the call waits until its deadline.
	short, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	_, err = c.Reserve(short, "k", bulkySize)
	wantError(t, err, context.DeadlineExceeded)
	// A reservation that is kept for long no longer counts as a transfer.
	wantFull(value)

	other.Abort()
	_, err = c.Put(t.Context(), "k", value)
	must(t, err)
}
