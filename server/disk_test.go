package server_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// The disk is as slow as can be: it neither reads nor writes a value until the test lets it.
func TestASlowDiskHoldsUpNoReadOfMemory(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		var gate sync.RWMutex
		var reading atomic.Bool
		files := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
			if !strings.Contains(op.Path, "/values/") {
				return nil
			}
			if op.Kind == errorfs.OpOpen {
				reading.Store(true)
			}
			gate.RLock()
			defer gate.RUnlock()
			return nil
		}))
		node := path.Start(t, server.Config{Memory: 4 << 20, DataDir: "/data", Durability: "async"}.OnFiles(files))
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
			testutil.Must(t, put(i))
		}
		testutil.Must(t, c.Flush(ctx))
		// The node sees these reads at once, on every path. A single hit could be halved to none.
		for range 4 {
			reader, _, err := c.NewReader(ctx, fmt.Sprint(hot))
			testutil.Must(t, err)
			testutil.Must(t, reader.Close())
		}

		gate.Lock()
		reading.Store(false)
		results := make([]error, 2*writers)
		var stuck sync.WaitGroup
		stuck.Go(func() { get(0) })
		testutil.Await(t, "a load to reach the disk", reading.Load)
		// With no write on its way, the node would treat writers that are slow to fill their reservations as stuck.
		testutil.Must(t, put(-2))
		for i := range results {
			stuck.Go(func() { results[i] = put(hot + 1 + i) })
		}
		testutil.AwaitStatus(t, node.Addr(), func(s *proto.NodeStatus) bool { return s.GetDisk().GetPendingWrites() > 5 })
		// These share a session with all that waits, and outlast a lease.
		for start := time.Now(); time.Since(start) < 2*time.Second; {
			get(hot)
		}
		short, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		testutil.WantError(t, c.Flush(short), context.DeadlineExceeded)
		gate.Unlock()

		stuck.Wait()
		for i, err := range results {
			if err == nil {
				get(hot + 1 + i)
			} else {
				testutil.WantError(t, err, kvstore.ErrFull)
			}
		}
	}, testutil.Shm, testutil.TCP, testutil.GRPC)
}

func TestANodeWhoseDiskCannotSyncStops(t *testing.T) {
	var broken atomic.Bool
	files := vfs.NewCrashableMem()
	config := server.Config{Listen: "127.0.0.1:0", Memory: 2 << 20, Devices: []string{"none"}, DataDir: "/data", Durability: "sync", Partitions: 8, StateDir: t.TempDir()}
	node, err := server.Start(t.Context(), config.OnFiles(errorfs.Wrap(files, errorfs.InjectorFunc(func(op errorfs.Op) error {
		if broken.Load() && op.Kind == errorfs.OpFileSyncData {
			return syscall.EIO
		}
		return nil
	}))))
	testutil.Must(t, err)
	c := testutil.GRPC.Dial(t, node.Addr())
	_, err = c.Put(t.Context(), "k", []byte("synced"))
	testutil.Must(t, err)
	broken.Store(true)
	_, err = c.Put(t.Context(), "k", []byte("not synced"))
	testutil.WantError(t, err, kvstore.ErrOutcomeUnknown)
	<-node.Failed()
	if err := node.Close(); !errors.Is(err, syscall.EIO) || !strings.Contains(err.Error(), "as after a crash") {
		t.Fatalf("Close gave %v", err)
	}
	node, err = server.Start(t.Context(), config.OnFiles(files.CrashClone(vfs.CrashCloneCfg{})))
	testutil.Must(t, err)
	defer node.Close()
	if value, _, err := testutil.GRPC.Dial(t, node.Addr()).Get(t.Context(), "k"); string(value) != "synced" {
		t.Errorf("the key has %q: %v", value, err)
	}
}

// The machine goes on running, but its page cache no longer has what the disk did not take.
func TestAWriteThatAFailedDiskHasLostIsNotTakenForItsOlderValue(t *testing.T) {
	files, outage := vfs.NewMem(), make(chan struct{})
	failing := errorfs.Wrap(files, errorfs.InjectorFunc(func(op errorfs.Op) error {
		syncs := op.Kind == errorfs.OpFileSync || op.Kind == errorfs.OpFileSyncData
		if syncs && op.Path == "/data/values/0" {
			<-outage
			return syscall.EIO
		}
		return nil
	}))
	config := server.Config{Listen: "127.0.0.1:0", Memory: 2 << 20, Devices: []string{"none"}, DataDir: "/data", Durability: "async", Partitions: 8, StateDir: t.TempDir()}
	node, err := server.Start(t.Context(), config.OnFiles(failing))
	testutil.Must(t, err)
	c := testutil.GRPC.Dial(t, node.Addr())
	_, err = c.Put(t.Context(), "k", []byte("older"))
	testutil.Must(t, err)
	testutil.Must(t, c.Flush(t.Context()))
	_, err = c.Put(t.Context(), "k", pattern.New(1, 200_000))
	close(outage)
	testutil.Must(t, err)
	<-node.Failed()
	testutil.WantError(t, node.Close(), syscall.EIO)
	emptied, err := files.Create("/data/intents/0", vfs.WriteCategoryUnspecified)
	testutil.Must(t, err)
	testutil.Must(t, emptied.Close())

	node = testutil.GRPC.Start(t, config.OnFiles(files))
	_, _, err = testutil.GRPC.Dial(t, node.Addr()).Get(t.Context(), "k")
	testutil.WantError(t, err, kvstore.ErrDataLost)
}

// startOnFiles returns a node for each file system, all of one cluster.
func startOnFiles(t *testing.T, config server.Config, files ...vfs.FS) (nodes []*server.Node) {
	config.Memory, config.DataDir, config.Partitions, config.BootstrapExpect = 4<<20, "/data", 16, len(files)
	for _, own := range files {
		nodes = append(nodes, testutil.GRPC.Start(t, config.OnFiles(own)))
		config.Join = []string{nodes[0].Addr()}
	}
	return nodes
}

// The node itself stays well, and would go on renewing its lease.
func TestWritesGoOnElsewhereWhenADiskHangs(t *testing.T) {
	var gate sync.RWMutex
	hanging := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(errorfs.Op) error {
		gate.RLock()
		defer gate.RUnlock()
		return nil
	}))
	nodes := startOnFiles(t, server.Config{}, vfs.NewMem(), vfs.NewMem(), hanging)
	well, sick := nodes[0].Addr(), nodes[2].Addr()
	testutil.AwaitCluster(t, well, testutil.Settled(3))
	c, m := testutil.GRPC.Dial(t, well), testutil.MapOf(t, well)
	backed := slices.IndexFunc(m.Partitions, func(p clustermap.Partition) bool { return m.Member(p.Replicas[1]).Address == sick })
	if backed < 0 {
		t.Fatal("the node is no partition's backup")
	}
	keys := []string{testutil.KeyOn(t, m, sick), testutil.KeyOn(t, m, m.Member(m.Partitions[backed].Primary()).Address, sick)}
	ctx, cancel := context.WithTimeout(t.Context(), testutil.Patience)
	defer cancel()

	gate.Lock()
	release := sync.OnceFunc(gate.Unlock)
	defer release()
	batch := []kvstore.Write{
		{Key: keys[0], Value: []byte("v"), Options: []kvstore.WriteOption{kvstore.IfAbsent()}},
		{Key: keys[1], Value: []byte("v"), Options: []kvstore.WriteOption{kvstore.IfAbsent()}},
	}
	testutil.Must(t, c.PutBatch(ctx, batch))
	testutil.Must(t, c.Flush(ctx))

	release()
	testutil.AwaitCluster(t, well, testutil.Settled(3))
	for _, w := range batch {
		if info, err := c.Stat(ctx, w.Key); info.Generation != w.Generation {
			t.Errorf("%s has generation %v, and was given %v: %v", w.Key, info.Generation, w.Generation, err)
		}
	}
}

// The node that is asked has lost nothing, and gathers the names from the other.
func TestOnlyAnAdminOfAllKeysIsToldWhichAreLost(t *testing.T) {
	secrets, files := testutil.NewSecrets(t), vfs.NewMem()
	others := []client.Credentials{secrets.Add("writer", auth.ReadWrite, ""), secrets.Add("tenant", auth.Admin, "theirs/")}
	nodes := startOnFiles(t, server.Config{Replicas: 1, Security: server.Security{Secrets: secrets.Dir}}, vfs.NewMem(), files)
	ask := func(caller client.Credentials) (count uint64, names int) {
		status, err := control.Status(testutil.As(t, caller), nodes[0].Addr())
		testutil.Must(t, err)
		for _, node := range status.GetNodes() {
			names += len(node.GetLostKeyNames())
		}
		return status.GetCluster().GetLostKeys(), names
	}
	testutil.Await(t, "the cluster", func() bool {
		status, _ := control.Status(testutil.As(t, secrets.Admin()), nodes[0].Addr())
		return testutil.Settled(2)(status)
	})
	c, err := client.Dial(t.Context(), nodes[0].Addr(), client.WithTransport("grpc"), client.WithCredentials(secrets.Admin()))
	testutil.Must(t, err)
	defer c.Close()
	const count = 80
	for i := range count {
		_, err := c.Put(t.Context(), fmt.Sprint(i), pattern.New(1, 200_000))
		testutil.Must(t, err)
	}
	testutil.Must(t, files.RemoveAll("/data/values/0"))
	for i := range count {
		if _, _, err := c.Get(t.Context(), fmt.Sprint(i)); err != nil {
			testutil.WantError(t, err, kvstore.ErrDataLost)
		}
	}

	testutil.Await(t, "the names", func() bool {
		lost, names := ask(secrets.Admin())
		return lost > 0 && uint64(names) == lost
	})
	for _, caller := range others {
		if lost, names := ask(caller); lost == 0 || names > 0 {
			t.Errorf("another caller is told %d names of %d lost keys", names, lost)
		}
	}
}
