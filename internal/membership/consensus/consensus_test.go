package consensus

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/testutil/check"
)

var must = check.Must

// folder is a data folder's notes.
type folder struct {
	mu    sync.Mutex
	notes map[string][]byte
	// hang, unless it is nil, holds up every write until it is closed.
	hang chan struct{}
	err  error
}

func (f *folder) sync(notes map[string][]byte) error {
	f.mu.Lock()
	hang := f.hang
	f.mu.Unlock()
	if hang != nil {
		<-hang
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.err != nil {
		return f.err
	}
	maps.Copy(f.notes, notes)
	maps.DeleteFunc(f.notes, func(_ string, note []byte) bool { return note == nil })
	return nil
}

func (f *folder) change(edit func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit()
}

func (f *folder) clone() *folder {
	f.mu.Lock()
	defer f.mu.Unlock()
	return &folder{notes: maps.Clone(f.notes)}
}

func newFolder() *folder { return &folder{notes: map[string][]byte{}} }

func (f *folder) open(t *testing.T) *Disk {
	t.Helper()
	disk, err := OpenDisk(f.clone().notes, f.sync)
	must(t, err)
	return disk
}

func firstMap() *clustermap.Map {
	return &clustermap.Map{Cluster: 7, Version: 1, Replicas: 1, Lease: time.Second, Partitions: make([]clustermap.Partition, 2)}
}

// testGroup is servers on a network in memory. Each start of one is at a new address.
type testGroup struct {
	t       *testing.T
	folders map[clustermap.NodeID]*folder
	starts  int
	// dial, unless it is nil, wraps the streams that servers open.
	dial func(net.Conn) net.Conn

	mu      sync.Mutex
	servers map[clustermap.NodeID]*Group
}

// runGroup gives a test voters 1 to count, of which the first leads and has committed the first map.
func runGroup(t *testing.T, count clustermap.NodeID, dial func(net.Conn) net.Conn, test func(*testing.T, *testGroup)) {
	synctest.Test(t, func(t *testing.T) {
		g := &testGroup{t: t, dial: dial, folders: map[clustermap.NodeID]*folder{}, servers: map[clustermap.NodeID]*Group{}}
		defer func() {
			for id := range g.folders {
				g.stop(id)
			}
			time.Sleep(time.Minute)
		}()
		g.folders[1] = newFolder()
		leader := g.start(1)
		<-leader.Elected()
		_, err := leader.Commit(leader.Term(), firstMap().Encode(0))
		must(t, err)
		for id := clustermap.NodeID(2); id <= count; id++ {
			g.folders[id] = newFolder()
			must(t, leader.AddVoter(&clustermap.Member{ID: 100 + id, Folder: uint64(id), Address: g.start(id).Address}))
		}
		// Only a majority is sure to have the last configuration yet.
		time.Sleep(time.Second)
		test(t, g)
	})
}

func (g *testGroup) server(id clustermap.NodeID) *Group {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.servers[id]
}

func (g *testGroup) running() []*Group {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Values(g.servers))
}

func (g *testGroup) start(id clustermap.NodeID) *Group {
	g.t.Helper()
	g.starts++
	config := Config{
		GroupSpec: GroupSpec{Cluster: 7, Lease: time.Second}, ID: id, Address: fmt.Sprint("address", g.starts), Disk: g.folders[id].open(g.t),
		Locate: g.locate, Dial: g.connect,
	}
	if id == 1 {
		config.First = firstMap()
	}
	server, err := Start(config)
	must(g.t, err)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.servers[id] = server
	return server
}

func (g *testGroup) locate(id clustermap.NodeID) string {
	if server := g.server(id); server != nil {
		return server.Address
	}
	return ""
}

func (g *testGroup) connect(_ context.Context, address string) (net.Conn, error) {
	for _, server := range g.running() {
		if server.Address != address {
			continue
		}
		near, far := net.Pipe()
		go server.Accept(far)
		if g.dial != nil {
			near = g.dial(near)
		}
		return near, nil
	}
	return nil, net.ErrClosed
}

func (g *testGroup) stop(id clustermap.NodeID) {
	g.mu.Lock()
	server := g.servers[id]
	delete(g.servers, id)
	g.mu.Unlock()
	if server != nil {
		server.Close()
	}
}

func (g *testGroup) leader() *Group {
	g.t.Helper()
	for range 1000 {
		for _, server := range g.running() {
			if server.Term() != 0 {
				return server
			}
		}
		time.Sleep(10 * time.Millisecond)
	}
	g.t.Fatal("no server was elected")
	return nil
}

// advance commits the given number of versions, and returns the last.
func (g *testGroup) advance(versions int) uint64 {
	g.t.Helper()
	leader := g.leader()
	current, err := leader.Commit(leader.Term(), nil)
	must(g.t, err)
	for range versions {
		d := current.Draft()
		d.RecordLoss()
		current, err = leader.Commit(leader.Term(), d.Encode(current.Version))
		must(g.t, err)
	}
	return current.Version
}

func (g *testGroup) storedVersion(id clustermap.NodeID) uint64 {
	_, stored := g.folders[id].open(g.t).Stored()
	return stored.Version
}

// forLogAndSnapshot runs a test with a history that is all in the log, and with one that was compacted.
func forLogAndSnapshot(t *testing.T, test func(t *testing.T, g *testGroup, versions int)) {
	for name, versions := range map[string]int{"log": 5, "snapshot": 600} {
		t.Run(name, func(t *testing.T) {
			runGroup(t, 3, nil, func(t *testing.T, g *testGroup) { test(t, g, versions) })
		})
	}
}

func TestAMajorityOfFoldersRestartsAtOtherAddresses(t *testing.T) {
	forLogAndSnapshot(t, func(t *testing.T, g *testGroup, versions int) {
		want := g.advance(versions)
		time.Sleep(time.Minute)
		for id := range g.folders {
			g.stop(id)
		}
		if notes := len(g.folders[2].notes); notes > 300 {
			t.Errorf("the folder has %d notes", notes)
		}
		alone := g.start(2)
		time.Sleep(time.Minute)
		if alone.Term() != 0 {
			t.Fatal("one voter of three leads")
		}
		g.start(3)
		if got := g.advance(0); got != want {
			t.Fatalf("the map has version %d, want %d", got, want)
		}
	})
}

// The first folder goes back to when its server was the only voter.
func TestARolledBackVoterCatchesUp(t *testing.T) {
	forLogAndSnapshot(t, func(t *testing.T, g *testGroup, versions int) {
		early := g.folders[1].clone()
		maps.DeleteFunc(early.notes, func(name string, _ []byte) bool { return name == entryNote(4) || name == entryNote(5) })
		g.stop(1)
		g.leader()
		g.start(1)
		want := g.advance(versions)
		time.Sleep(time.Minute)
		g.stop(1)
		time.Sleep(time.Minute)

		g.folders[1] = early
		if voters := g.start(1).Voters(); len(voters) != 1 {
			t.Fatalf("the folder has voters %v", voters)
		}
		time.Sleep(time.Second)
		if got := g.storedVersion(1); got != want || g.leader().ID == 1 {
			t.Fatalf("the folder has version %d, want %d; the leader is %v", got, want, g.leader().ID)
		}
		g.stop(g.leader().ID)
		if got := g.advance(1); got != want+1 {
			t.Fatalf("the map has version %d, want %d", got, want+1)
		}
	})
}

func TestALeaderWhoseDiskHangsGivesWay(t *testing.T) {
	runGroup(t, 3, nil, func(t *testing.T, g *testGroup) {
		hang, old := make(chan struct{}), g.leader()
		g.folders[1].change(func() { g.folders[1].hang = hang })
		go func() { _, _ = old.Commit(old.Term(), nil) }()
		time.Sleep(5 * time.Second)
		if g.leader() != old {
			t.Error("the others have noticed by themselves")
		}
		old.SetDiskHung(true, func() bool { return false })
		time.Sleep(5 * time.Second)
		if old.Term() == 0 {
			t.Error("it has given way to nobody")
		}
		replaceable := func() bool { return true }
		old.SetDiskHung(true, replaceable)
		want := g.advance(3)
		close(hang)
		old.SetDiskHung(false, replaceable)
		time.Sleep(5 * time.Second)
		if got := g.storedVersion(1); got != want {
			t.Fatalf("the folder has version %d, want %d", got, want)
		}
	})
}

func TestAServerWhoseDiskFailsFallsSilent(t *testing.T) {
	runGroup(t, 3, nil, func(t *testing.T, g *testGroup) {
		g.folders[2].change(func() { g.folders[2].err = errors.New("broken") })
		g.stop(1)
		time.Sleep(time.Minute)
		select {
		case <-g.server(2).Done():
		default:
			t.Error("the server has not halted")
		}
		if g.server(2).Term()+g.server(3).Term() != 0 {
			t.Fatal("a vote counted that no disk has")
		}
	})
}
