package node

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/testutil/check"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// This file has clusters for the tests that look inside their nodes. Package testutil imports this one, so they cannot use it.

// testCluster is a settled cluster in this process, whose lease is too long for any failover.
type testCluster struct {
	nodes []*Node
	// path is the transport of its clients, and among its nodes.
	path string
}

// clusterShape is what the tests vary.
type clusterShape struct{ nodes, replicas, ucxWorkers int }

const testMemory = 8 << 20

var must = check.Must

// eventually polls until done returns true, and fails the test if that takes far too long.
func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// onClusters runs a test on a cluster of each of the paths tcp and shm.
func onClusters(t *testing.T, shape clusterShape, test func(*testing.T, *testCluster)) {
	t.Helper()
	for _, path := range []string{"tcp", "shm"} {
		t.Run(fmt.Sprintf("%s,%d replicas", path, shape.replicas), func(t *testing.T) { test(t, startCluster(t, path, shape)) })
	}
}

// startCluster runs a cluster until the test ends.
func startCluster(t *testing.T, path string, shape clusterShape) *testCluster {
	t.Helper()
	c := &testCluster{path: path}
	cluster := membership.Config{Name: "test", Expect: shape.nodes, Replicas: shape.replicas, Partitions: 64, Lease: 5 * time.Minute}
	for range shape.nodes {
		keyring, err := auth.NewKeyring(auth.Secrets{})
		must(t, err)
		n, err := Start(t.Context(), Config{
			Listen: "127.0.0.1:0", CheckAddress: func(*net.TCPAddr) error { return nil }, Memory: testMemory, MaxRegion: testMemory,
			SessionTimeout: time.Hour, MaxSessions: 16, MaxStreams: 16, CopyRate: 1 << 20, Transport: path,
			UCX:     ucx.Preference{Devices: []string{ucx.NoDevices}, Workers: shape.ucxWorkers, HostMemory: true},
			Keyring: keyring, Logger: slog.New(slog.NewTextHandler(t.Output(), nil)), Membership: cluster,
			NewGateway: func(context.Context, string) Gateway { return stubGateway{} },
		})
		must(t, err)
		t.Cleanup(func() { must(t, n.Close()) })
		c.nodes = append(c.nodes, n)
		cluster.Join = []string{c.nodes[0].Addr()}
	}
	eventually(t, "the cluster to start", func() bool {
		status, err := control.Status(t.Context(), c.nodes[0].Addr())
		return err == nil && len(status.GetNodes()) == shape.nodes && status.GetCluster().GetHealth() == "healthy"
	})
	return c
}

// keysOn returns keys whose primary is the first node, and whose backups include the given ones.
func (c *testCluster) keysOn(count int, backups ...*Node) (keys []string) {
	m := c.nodes[0].replicator.Map()
	for i := 0; len(keys) < count && i < 1_000_000; i++ {
		key := fmt.Sprint("key", i)
		p := &m.Partitions[m.PartitionOf(key)]
		if p.Primary() == c.nodes[0].id() && !slices.ContainsFunc(backups, func(n *Node) bool { return !p.Has(n.id()) }) {
			keys = append(keys, key)
		}
	}
	return keys
}

// dial returns a client. It has put a key, so the first node has its sessions with that key's backups.
func (c *testCluster) dial(t *testing.T) *client.Client {
	t.Helper()
	dialed, err := client.Dial(t.Context(), c.nodes[0].Addr(), client.WithTransport(c.path), client.WithDevices(ucx.NoDevices))
	must(t, err)
	t.Cleanup(func() { must(t, dialed.Close()) })
	for _, backup := range c.nodes[1:] {
		_, err = dialed.Put(t.Context(), c.keysOn(1, backup)[0], nil)
		must(t, err)
	}
	return dialed
}

// openSession returns a session with the first node. The test may release it early, by calling release.
func (c *testCluster) openSession(t *testing.T) (s *nodeconn.Session, release func()) {
	t.Helper()
	primary := c.nodes[0]
	dialer, err := nodeconn.NewDialer(primary.config.Keyring.Identity(), c.path, primary.config.UCX, nodeconn.Hooks{})
	must(t, err)
	t.Cleanup(dialer.Close)
	s, err = dialer.NewConn(primary.id(), primary.Addr(), "").Session(t.Context())
	must(t, err)
	release = sync.OnceFunc(s.Release)
	t.Cleanup(release)
	return s, release
}

// wantOnReplicas checks that each replica of a key has this value, under one generation. A nil value means none.
func (c *testCluster) wantOnReplicas(t *testing.T, key string, value []byte) {
	t.Helper()
	m := c.nodes[0].replicator.Map()
	var generation kvstore.Generation
	for i, id := range m.Partitions[m.PartitionOf(key)].Replicas {
		pinned, err := c.node(id).store.Pin(store.Wait{}, key, store.ReadSpec{Limit: math.MaxInt64, Internal: true})
		if value == nil && errors.Is(err, kvstore.ErrNotFound) {
			continue
		}
		must(t, err)
		generation = cmp.Or(generation, pinned.Info.Generation)
		if value == nil || !bytes.Equal(pinned.Value, value) || pinned.Info.Generation != generation {
			t.Errorf("replica %d of %s differs: it has %d bytes of generation %v", i, key, len(pinned.Value), pinned.Info.Generation)
		}
		pinned.Unpin()
	}
}

func (c *testCluster) node(id clustermap.NodeID) *Node {
	return c.nodes[slices.IndexFunc(c.nodes, func(n *Node) bool { return n.id() == id })]
}

// awaitNothingHeld waits until nodes have no pins or reservations.
func awaitNothingHeld(t *testing.T, nodes ...*Node) {
	t.Helper()
	eventually(t, "the memory to be released", func() bool {
		return !slices.ContainsFunc(nodes, func(n *Node) bool { return n.store.Stats().Memory.Pool.Pinned != 0 })
	})
}

func randomBytes(size int) []byte {
	value := make([]byte, size)
	_, _ = rand.Read(value) // It never fails.
	return value
}
