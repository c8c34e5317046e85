package node

import (
	"encoding/binary"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// heldWrites are puts that wait for a backup, which reads no frame from their primary until it is let go.
type heldWrites struct {
	client   *client.Client
	letGo    func()
	puts     errgroup.Group
	finished atomic.Int32
}

// holdUp stops a backup in the middle of the put of a key.
func holdUp(t *testing.T, c *client.Client, backup *Node, key string) *heldWrites {
	t.Helper()
	var stopped atomic.Bool
	released := make(chan struct{})
	h := &heldWrites{client: c, letGo: sync.OnceFunc(func() { close(released) })}
	t.Cleanup(h.letGo)
	// The goroutine that applies the change makes this call, and so reads no further frame.
	backup.store.OnChange(key, func() {
		stopped.Store(true)
		<-released
	})
	h.put(t, key)
	eventually(t, "the backup to stop", stopped.Load)
	return h
}

// put starts to put each key, with the key as its value, in a goroutine of its own.
func (h *heldWrites) put(t *testing.T, keys ...string) {
	for _, key := range keys {
		h.puts.Go(func() error {
			defer h.finished.Add(1)
			_, err := h.client.Put(t.Context(), key, []byte(key))
			return err
		})
	}
}

// putAndAwaitArrival is put, and returns once the primary has all the writes.
func (h *heldWrites) putAndAwaitArrival(t *testing.T, primary *Node, keys []string) {
	t.Helper()
	before := primary.counters.Writes.Load()
	h.put(t, keys...)
	eventually(t, "the writes to arrive", func() bool { return int(primary.counters.Writes.Load()-before) >= len(keys) })
}

// finish lets the backup go on, and waits for the puts. None may have ended before.
func (h *heldWrites) finish(t *testing.T) {
	t.Helper()
	if finished := h.finished.Load(); finished > 0 {
		t.Errorf("%d writes have ended without their backup", finished)
	}
	h.letGo()
	must(t, h.puts.Wait())
}

// framesToPeers returns how many frames a node has sent to other nodes.
func framesToPeers(n *Node) int {
	_, frames := n.peers.dialer.Counts()
	return int(frames)
}

func TestWaitingWritesShareRoundsAndHaveNoGoroutines(t *testing.T) {
	const writers = 200
	for replicas := 2; replicas <= 3; replicas++ {
		onClusters(t, clusterShape{nodes: replicas, replicas: replicas}, func(t *testing.T, c *testCluster) {
			primary, backups, keys, dialed := c.nodes[0], replicas-1, c.keysOn(writers), c.dial(t)
			goroutines, frames := runtime.NumGoroutine(), framesToPeers(primary)
			held := holdUp(t, dialed, c.nodes[1], keys[0])
			held.putAndAwaitArrival(t, primary, keys[1:])
			eventually(t, "a second round in flight", func() bool { return framesToPeers(primary)-frames >= 2*backups })
			// The writers are goroutines of this test.
			if added := runtime.NumGoroutine() - goroutines - writers; added > writers/4 {
				t.Errorf("%d waiting writes have added %d goroutines", writers, added)
			}
			held.finish(t)
			if rounds := (framesToPeers(primary) - frames) / backups; rounds > writers/8 {
				t.Errorf("%d writes took %d rounds", writers, rounds)
			}
			for _, key := range keys {
				c.wantOnReplicas(t, key, []byte(key))
			}
		})
	}
}

func TestWritesGoOnWhileAnotherBackupIsHeldUp(t *testing.T) {
	onClusters(t, clusterShape{nodes: 3, replicas: 2}, func(t *testing.T, c *testCluster) {
		dialed, stuck := c.dial(t), c.keysOn(50, c.nodes[1])
		held := holdUp(t, dialed, c.nodes[1], stuck[0])
		held.putAndAwaitArrival(t, c.nodes[0], stuck[1:])
		sizes := []int{1, 100, maxPipelined, maxPipelined + 1, minRelayed}
		for i, key := range c.keysOn(2*len(sizes), c.nodes[2]) {
			value := randomBytes(sizes[i%len(sizes)])
			_, err := dialed.Put(t.Context(), key, value)
			must(t, err)
			c.wantOnReplicas(t, key, value)
		}
		held.finish(t)
	})
}

func TestARoundThatStepsAsideFreesItsPlaceOnce(t *testing.T) {
	l := &pipeline{busy: map[int]*busyPartition{}}
	next := func() *round {
		l.add(&write{partition: len(l.busy) + len(l.queue)})
		return l.nextRound()
	}
	first := next()
	for range roundsInFlight - 1 {
		next()
	}
	// Each of two followers says that it has to wait, and then the round finishes.
	first.stepAside()
	first.stepAside()
	l.leaveFlight(first)
	if next() == nil {
		t.Error("no round has taken the place")
	}
	if next() != nil {
		t.Error("two rounds have taken the place")
	}
}

func TestAPrimaryClosesWhileItsWritesWaitForABackup(t *testing.T) {
	onClusters(t, clusterShape{nodes: 2, replicas: 2}, func(t *testing.T, c *testCluster) {
		dialed, keys := c.dial(t), c.keysOn(50)
		held := holdUp(t, dialed, c.nodes[1], keys[0])
		held.putAndAwaitArrival(t, c.nodes[0], keys[1:])
		must(t, c.nodes[0].Close())
		must(t, dialed.Close())
		if err := held.puts.Wait(); err == nil {
			t.Error("the writes were acknowledged without their backup")
		}
	})
}

// increment adds 1 to a counter by compare-and-swap.
func increment(t *testing.T, c *client.Client, key string) error {
	for {
		value, info, err := c.Get(t.Context(), key)
		if err != nil {
			return err
		}
		next := binary.LittleEndian.AppendUint64(nil, binary.LittleEndian.Uint64(value)+1)
		_, err = c.Put(t.Context(), key, next, kvstore.IfGeneration(info.Generation))
		if !errors.Is(err, kvstore.ErrConflict) {
			return err
		}
	}
}

func TestCountersInOnePartitionLoseNoIncrement(t *testing.T) {
	const counters, writersOfEach, increments = 3, 6, 10
	onClusters(t, clusterShape{nodes: 3, replicas: 3}, func(t *testing.T, c *testCluster) {
		clients, m := []*client.Client{c.dial(t), c.dial(t)}, c.nodes[0].replicator.Map()
		var keys []string
		for _, key := range c.keysOn(1000) {
			if len(keys) == 0 || len(keys) < counters && m.PartitionOf(key) == m.PartitionOf(keys[0]) {
				keys = append(keys, key)
				_, err := clients[0].Put(t.Context(), key, make([]byte, 8))
				must(t, err)
			}
		}
		var writers errgroup.Group
		for i := range counters * writersOfEach {
			writers.Go(func() (err error) {
				for done := 0; done < increments && err == nil; done++ {
					err = increment(t, clients[i%len(clients)], keys[i%counters])
				}
				return err
			})
		}
		must(t, writers.Wait())
		for _, key := range keys {
			c.wantOnReplicas(t, key, binary.LittleEndian.AppendUint64(nil, writersOfEach*increments))
		}
		awaitNothingHeld(t, c.nodes...)
	})
}
