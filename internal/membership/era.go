package membership

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/membership/consensus"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// An era is the life of one Raft group. A forced quorum starts a later one, while the nodes of the earlier
// may be running still, behind a cut. So every message between nodes carries its sender's era, and a node
// that hears of a later one is fenced: it drops its lease, halts its Raft server, and tells all that it knows.
// For the two sides to meet at all, the later one keeps greeting the members of the earlier.

// eras is the node's place in that order.
type eras struct {
	disk *consensus.Disk
	// resumed is the group that the data folder had at the start, or nil.
	resumed *consensus.GroupSpec
	// risen is signalled after latest has risen.
	risen chan struct{}

	// mu is held to raise latest and to take a lease, so that no lease of an earlier era is taken after the fence.
	mu     sync.Mutex
	latest atomic.Uint64

	// entering is held to start a Raft server, which waits for the disk.
	entering sync.Mutex
}

// recall reads what earlier runs knew of the cluster, before the member is shared.
func (m *Member) recall(past store.Recovered) (err error) {
	e := &m.eras
	e.risen = make(chan struct{}, 1)
	e.disk, err = consensus.OpenDisk(past.Notes, m.config.Store.SyncNotes)
	if err != nil {
		return fmt.Errorf("the data folder's Raft state is damaged: %w", err)
	}
	var newest *clustermap.Map
	e.resumed, newest = e.disk.Stored()
	if newest == nil || past.Map != nil && past.Map.Version > newest.Version {
		newest = past.Map
	}
	if newest != nil {
		m.restoration.recalled.Store(newest)
		m.cluster.Store(newest.Cluster)
		e.latest.Store(newest.Era())
	}
	if e.resumed != nil {
		m.cluster.Store(e.resumed.Cluster)
		e.latest.Store(max(e.latest.Load(), e.resumed.Era))
		m.former = slices.Clone(e.resumed.Former)
	}
	return nil
}

// fence ends this node's part in every era before one, and waits for nothing. informant is the address of a node in that era.
func (m *Member) fence(era uint64, informant string) {
	if !m.raiseEra(era) {
		return
	}
	m.config.Logger.Warn("the cluster has a new quorum, so this node stops serving until that takes it in", "era", era, "informant", informant)
	m.hear(informant, 0)
}

// raiseEra reports whether the era is later than any that the node knew of.
func (m *Member) raiseEra(era uint64) bool {
	e := &m.eras
	if era <= e.latest.Load() {
		return false
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if era <= e.latest.Load() {
		return false
	}
	e.latest.Store(era)
	m.replicator.DropLease()
	if g := m.group.Load(); g != nil && g.Era < era {
		g.Halt()
	}
	parallel.Wake(e.risen)
	return true
}

// acceptInEra ignores a grant that is not of the latest era.
func (m *Member) acceptInEra(era uint64, grant *peer.Grant, sent time.Duration) error {
	m.eras.mu.Lock()
	defer m.eras.mu.Unlock()
	if era != m.eras.latest.Load() {
		return nil
	}
	return m.replicator.ApplyGrant(grant, sent)
}

// followEras starts the Raft server that the data folder has, and then that of each later era.
func (m *Member) followEras() {
	enterLatest := func() {
		lease := m.Lease()
		if m.eras.resumed != nil {
			lease = m.eras.resumed.Lease
		}
		err := m.enter(m.eras.latest.Load(), lease, nil)
		if err != nil && m.alive.Err() == nil {
			m.config.Logger.Error("this node cannot vote", "error", err)
		}
	}
	if m.eras.resumed != nil {
		enterLatest()
	}
	for {
		select {
		case <-m.eras.risen:
		case <-m.alive.Done():
			return
		}
		// The greetings spread the fence, and must not wait for the disk.
		m.spawn(func() { m.greet(m.alive, m.acquaintances(), 0) })
		enterLatest()
	}
}

// enter starts this node's Raft server for an era, unless it has one or knows of a later era. With a first
// map it founds that era. The disk then has the map before any node hears of the era, so none is founded twice.
func (m *Member) enter(era uint64, lease time.Duration, first *clustermap.Map) error {
	e := &m.eras
	e.entering.Lock()
	defer e.entering.Unlock()
	old := m.group.Load()
	if era < e.latest.Load() || old != nil && old.Era >= era {
		return nil
	}
	if err := m.alive.Err(); err != nil {
		return err
	}
	if first == nil {
		m.raiseEra(era)
	}
	if old != nil {
		old.Halt()
	}
	g, err := consensus.Start(consensus.Config{
		GroupSpec: consensus.GroupSpec{Cluster: m.cluster.Load(), Era: era, Lease: lease, First: first, Former: m.noteFormer(era, first)},
		ID:        m.voter, Address: m.config.Address, Disk: e.disk, Locate: m.locate, Dial: m.dialer(raftStream),
		StaleVoters: len(m.hint.outgrownBy) > 0,
	})
	if err != nil {
		return err
	}
	m.group.Store(g)
	m.raiseEra(era)
	started := m.spawn(func() { m.runGroup(g) })
	if !started {
		g.Close()
		return m.alive.Err()
	}
	m.spawn(m.gossip.Update)
	return nil
}

// hungLeases is for how many leases a disk may finish nothing before its node's Raft server gives way.
const hungLeases = 2

// runGroup returns once the server has been halted or the member stopped, and closes the server.
func (m *Member) runGroup(g *consensus.Group) {
	ctx, cancel := context.WithCancel(m.alive)
	var standing sync.WaitGroup
	standing.Go(func() { m.stand(ctx, g) })
	var checks <-chan time.Time
	if m.config.Store.Durable() {
		checks = time.Tick(g.Lease / 4)
	}
	for ctx.Err() == nil {
		select {
		case <-checks:
			stuck := m.config.Store.Stuck()
			// This bound is the lower, so that of disks that stall together, all have passed it before the leader asks.
			m.diskStuck.Store(stuck > g.Lease/2)
			g.SetDiskHung(stuck > hungLeases*g.Lease, func() bool { return m.isReplaceable(ctx, g) })
		case <-g.Done():
			cancel()
		case <-ctx.Done():
		}
	}
	cancel()
	standing.Wait()
	g.Close()
}

// noteFormer adds the members from before an era to the former addresses, and returns all those.
func (m *Member) noteFormer(era uint64, first *clustermap.Map) []string {
	var members []clustermap.Member
	if known := m.newestMap(); known != nil && known.Era() < era {
		members = known.Members
	}
	if first != nil && era > 0 {
		members = slices.Concat(members, first.Members)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, member := range members {
		if member.Address != m.config.Address && !slices.Contains(m.former, member.Address) {
			m.former = append(m.former, member.Address)
		}
	}
	m.former = m.former[max(len(m.former)-clustermap.MaxMembers, 0):]
	return slices.Clone(m.former)
}

func (m *Member) formerAddresses() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.former)
}

// greetFormer forgets each address at which a node answers. If that node was of an earlier era, the greeting has fenced it.
func (m *Member) greetFormer(addresses []string) {
	for i, greeting := range m.greet(m.alive, addresses, 0) {
		if greeting.HelloResponse == nil {
			continue
		}
		m.mu.Lock()
		m.former = slices.DeleteFunc(m.former, func(address string) bool { return address == addresses[i] })
		m.mu.Unlock()
	}
}
