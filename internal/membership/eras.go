package membership

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/membership/consensus"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// An era is the life of one Raft group. A cluster starts in era 0, and each forced quorum starts a later one.
//
// The nodes of the earlier era may still be running behind a network cut, and Raft cannot stop them, since the two
// groups share nothing. So every message between nodes carries its sender's era, and a node that hears of a later one
// is fenced. It drops its lease, halts its Raft server, and greets every node that it knows, which fences those too. It
// serves again once the later era's leader gives it a lease.
//
// Nothing in the earlier era leads to the later one. So the nodes of the later era keep greeting the former members
// until each address has answered.

// eraManager moves the node from era to era.
type eraManager struct {
	self      *localNode
	peersFile *peersFile
	addresses *addressBook
	// run supervises a Raft server until that is halted, and then closes it.
	run  func(*consensus.Group)
	disk *consensus.Disk
	// stored is the Raft group that the data folder had at the start, or nil.
	stored *consensus.GroupSpec
	// raised is signalled after localNode.era has risen.
	raised chan struct{}

	// fenceMu is held to raise localNode.era and to take a lease, so that no lease of an earlier era is taken after the
	// fence.
	fenceMu sync.Mutex

	// enterMu is held to replace group, which waits for the disk. Readers need no lock.
	enterMu sync.Mutex
	// group is the node's Raft server, or nil until it has one. After a fence it is a halted one, until the next starts.
	group atomic.Pointer[consensus.Group]
}

// load reads what the data folder knows of the cluster. It runs before the member is shared.
func (e *eraManager) load(recovered store.Recovered) (err error) {
	e.disk, err = consensus.OpenDisk(recovered.Notes, e.self.Store.SyncNotes)
	if err != nil {
		return fmt.Errorf("the data folder's Raft state is damaged: %w", err)
	}
	var newest *clustermap.Map
	e.stored, newest = e.disk.Stored()
	if newest == nil || recovered.Map != nil && recovered.Map.Version > newest.Version {
		newest = recovered.Map
	}
	// What a later version has stored may mean something else to this release.
	if newest != nil && newest.Protocol > compat.Max {
		return fmt.Errorf("the data folder's cluster uses protocol %d, and this node speaks %v; %s", newest.Protocol, compat.Own(), upgradeAdvice)
	}
	if newest != nil {
		e.self.recoveredMap.Store(newest)
		e.self.cluster.Store(newest.Cluster)
		e.self.era.Store(newest.Era())
	}
	if e.stored != nil {
		e.self.cluster.Store(e.stored.Cluster)
		e.self.era.Store(max(e.self.era.Load(), e.stored.Era))
		e.addresses.former = slices.Clone(e.stored.Former)
	}
	return nil
}

// fence ends this node's part in all eras before the given one, and reports whether that era was news. It waits for
// neither the disk nor the network.
func (e *eraManager) fence(era uint64) (raised bool) {
	// Every message comes through here, so the usual case takes no lock.
	if era <= e.self.era.Load() {
		return false
	}
	e.fenceMu.Lock()
	defer e.fenceMu.Unlock()
	if era <= e.self.era.Load() {
		return false
	}
	e.self.era.Store(era)
	e.self.Replicator.DropLease()
	if g := e.group.Load(); g != nil && g.Era < era {
		g.Halt()
	}
	parallel.Wake(e.raised)
	return true
}

// applyGrant passes a grant from the given era to the replicator. It ignores the grant unless that era is the latest.
func (e *eraManager) applyGrant(era uint64, grant *peer.Grant, sent time.Duration) error {
	e.fenceMu.Lock()
	defer e.fenceMu.Unlock()
	if era != e.self.era.Load() {
		return nil
	}
	return e.self.Replicator.ApplyGrant(grant, sent)
}

// enter starts this node's Raft server for an era, unless it has one or knows of a later era.
//
// If first is not nil, the node bootstraps the era with that map, as its only voter. It then raises its era only after
// the map is on its disk. No other node hears of the era before that, so a crash cannot lead to starting it twice.
func (e *eraManager) enter(era uint64, lease time.Duration, first *clustermap.Map) error {
	e.enterMu.Lock()
	defer e.enterMu.Unlock()
	self, old := e.self, e.group.Load()
	if era < self.era.Load() || old != nil && old.Era >= era {
		return nil
	}
	if self.stopped() {
		return self.ctx.Err()
	}
	if first == nil {
		e.fence(era)
	}
	if old != nil {
		old.Halt()
	}
	var formerMembers []clustermap.Member
	if known := self.newestMap(); known != nil && known.Era() < era {
		formerMembers = known.Members
	}
	if first != nil && era > 0 {
		formerMembers = slices.Concat(formerMembers, first.Members)
	}
	former := e.addresses.addFormer(formerMembers)
	g, err := consensus.Start(consensus.Config{
		GroupSpec: consensus.GroupSpec{Cluster: self.cluster.Load(), Era: era, Lease: lease, First: first, Former: former},
		ID:        self.voterID, Address: self.Address, Disk: e.disk, StaleVoters: len(e.peersFile.newerPeers) > 0,
		Locate: e.addresses.locate, Dial: dialer(self.Keyring, raftStream),
	})
	if err != nil {
		return err
	}
	e.group.Store(g)
	// This raises the era of a node that bootstraps it. If the node has heard of a still later era meanwhile, that fence
	// has missed g. But g cannot lead or confirm a leader then, and followEras is about to replace it.
	e.fence(era)
	started := self.spawn(func() { e.run(g) })
	if !started {
		g.Close()
		return self.ctx.Err()
	}
	self.spawn(self.gossip.Update)
	return nil
}

// enterLatest starts the Raft server of the latest era that the node has heard of. The node need not have a map of
// that era, and its vote may be needed before there is a leader to send one.
func (e *eraManager) enterLatest() {
	lease := e.self.leaseLength()
	if e.stored != nil {
		lease = e.stored.Lease
	}
	err := e.enter(e.self.era.Load(), lease, nil)
	e.self.logFailure(err, "this node cannot vote")
}

// knownAddresses returns every address at which another member of this or an earlier era may be now.
func (e *eraManager) knownAddresses() []string {
	addresses := slices.Concat(e.self.Join, e.peersFile.newerPeers, e.addresses.formerAddresses())
	if known := e.self.newestMap(); known != nil {
		addresses = append(addresses, addressesOf(known.Members)...)
	}
	if g := e.group.Load(); g != nil {
		addresses = slices.AppendSeq(addresses, maps.Values(g.Addresses()))
	}
	addresses = sortedSet(addresses, e.self.gossipAddresses())
	return slices.DeleteFunc(addresses, func(address string) bool { return address == e.self.Address })
}

// voters returns the voters that this node's Raft server knows of.
func (e *eraManager) voters() (ids []uint64) {
	if g := e.group.Load(); g != nil {
		for _, id := range g.Voters() {
			ids = append(ids, uint64(id))
		}
	}
	return ids
}
