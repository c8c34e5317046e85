package membership

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
)

// discovery looks for the cluster, and bootstraps one if there is none. Once the node is a member, it keeps greeting
// the nodes that are out of touch, which invites back one that was cut off, or that has restarted and knows nobody.
type discovery struct {
	self      *localNode
	peersFile *peersFile
	addresses *addressBook
	eras      *eraManager
	greeter   *greeter
	forcer    *quorumForcer
	joinList  *joinList
}

// channelIdleTime is how long a connection to another node is kept for the next call.
const channelIdleTime = 10 * time.Second

// checkWelcome greets some of the addresses to join, and some of the members that the data folder names. It returns the reason if
// this node is refused.
//
// It must come before the Raft server starts, since Raft checks no versions. A voter that the others refuse could be elected, and no
// node would then get a lease.
func (d *discovery) checkWelcome(ctx context.Context) error {
	given := someOf(d.self.Join)
	var remembered []string
	if recovered := d.self.newestMap(); recovered != nil {
		remembered = someOf(addressesOf(recovered.UpMembers()))
	}
	addresses := sortedSet(given, remembered)
	for i, reply := range d.greeter.greet(ctx, addresses, 0) {
		// Some other cluster may have a remembered address by now, which is no fault of this node.
		isMember := reply.GetFrom().GetCluster() == d.self.cluster.Load() && reply.GetFrom().GetActiveProtocol() != 0
		lacksProtocol := isMember && !compat.Own().Has(compat.Version(reply.GetFrom().GetActiveProtocol()))
		if reply.refusal != nil && (lacksProtocol || slices.Contains(given, addresses[i])) {
			return reply.refusal
		}
	}
	return nil
}

// run greets other nodes until the member is stopped.
func (d *discovery) run() {
	for !d.self.stopped() {
		wait := d.step()
		retry.SleepUnless(d.self.ctx, wait, d.self.mapChanged)
	}
}

// step is one pass of run. It returns the pause before the next. The pauses grow with the size of the cluster, since
// all nodes may be greeting the same ones.
func (d *discovery) step() time.Duration {
	self := d.self
	current := self.Replicator.Map()
	if recovered := self.newestMap(); current == nil && recovered != nil {
		d.forcer.stepAfterRestart()
		return 20 * time.Millisecond * time.Duration(1+len(recovered.Members)/2)
	}
	wait := 50 * time.Millisecond * time.Duration(1+max(len(self.Join), self.Expect)/8)
	mayBootstrap := self.cluster.Load() == 0 && self.Expect > 0
	var wanted []string
	if current != nil {
		d.peersFile.update(current)
		wait = max(current.Lease/3, 50*time.Millisecond) * time.Duration(1+len(current.Members)/16)
		wanted = d.outOfTouch(current)
	} else if mayBootstrap {
		wanted, mayBootstrap = d.peersFile.probe()
	}
	self.channels.DropUnused(channelIdleTime)
	addresses, former := sortedSet(d.joinList.due(), wanted), d.addresses.formerAddresses()
	replies := d.greeter.greet(self.ctx, addresses, 0)
	d.joinList.record(addresses, replies)
	for _, reply := range replies {
		if reply.refusal != nil {
			d.greeter.refusals.add(self, reply.GetFrom(), reply.refusal)
		}
	}
	// If a node that answers was of an earlier era, the hello has fenced it.
	for i, reply := range d.greeter.greet(self.ctx, former, 0) {
		if reply.HelloResponse != nil {
			d.addresses.forgetFormer(former[i])
		}
	}
	if until := time.Until(self.NotBefore); mayBootstrap && until > 0 {
		wait = min(wait, until)
	} else if mayBootstrap {
		d.tryBootstrap()
	}
	if len(self.Join)+len(addresses)+len(former) == 0 && self.isAlone() {
		return self.idleWait()
	}
	return wait
}

// outOfTouch returns the addresses of some of the members that are down, or that gossip does not know. Without a lease it
// returns them all.
func (d *discovery) outOfTouch(current *clustermap.Map) []string {
	addresses := addressesOf(current.MembersWhere(func(member *clustermap.Member) bool {
		return member.ID != d.self.ID && (member.Down || !d.self.gossip.Knows(uint64(member.ID)))
	}))
	if d.self.hasLease() {
		return someOf(addresses)
	}
	// The quorum may lack a voter that has come back at another address. A hello puts that in the address book.
	for _, other := range d.self.gossip.Peers() {
		if member := current.Voter(voterIDOf(other)); member != nil && member.Voter {
			addresses = append(addresses, other.GetAddress())
		}
	}
	return addresses
}

// tryBootstrap starts a cluster if enough nodes are waiting, and all name this one as the bootstrapper.
//
// Two nodes that know of each other cannot both do so. The higher one greets the lower before it claims the bootstrap,
// and learns of either a lower node or a cluster. The lower one learns of the cluster if the higher was quicker.
//
// The node also greets all the addresses that it was given, since any of them may have the cluster.
func (d *discovery) tryBootstrap() {
	self, addresses := d.self, d.self.gossipAddresses()
	if len(addresses)+1 < self.Expect || d.greeter.helloResponse().GetBootstrapper() != uint64(self.ID) {
		return
	}
	d.greeter.greet(self.ctx, self.Join, 0)
	members := []clustermap.Member{coordinator.WithIdentity(clustermap.Member{}, self.identity())}
	for _, reply := range d.greeter.greet(self.ctx, sortedSet(addresses), 0) {
		if reply.HelloResponse == nil || reply.refusal != nil || reply.GetFrom().GetIncarnation() == uint64(self.ID) {
			continue
		}
		if reply.GetBootstrapper() != uint64(self.ID) {
			return
		}
		members = append(members, coordinator.WithIdentity(clustermap.Member{}, reply.GetFrom()))
	}
	if len(members) < self.Expect {
		return
	}
	cluster := rand.Uint64() | 1 // 0 means no cluster
	if claimed := d.greeter.claimBootstrap(cluster); !claimed {
		return
	}
	first := coordinator.Bootstrap(clustermap.Map{
		Name: self.Name, Cluster: cluster, Lease: self.Lease, Policies: clustermap.Policies{{Cache: self.Mode == clustermap.ModeCache}},
		Replicas: cmp.Or(self.Replicas, min(len(members), 2)), AutoReplicas: self.Replicas == 0,
	}, members, self.Partitions)
	err := d.eras.enter(first.Era(), first.Lease, first)
	self.logFailure(err, "could not start the cluster")
}

// followEras starts the Raft server that the data folder has. Whenever the node hears of a later era, it passes the
// news on, and starts that era's server. It has a goroutine of its own, since it waits for the disk.
func (d *discovery) followEras() {
	if d.eras.stored != nil {
		d.eras.enterLatest()
	}
	for {
		select {
		case <-d.eras.raised:
		case <-d.self.ctx.Done():
			return
		}
		// The hellos spread the fence, and must not wait for the disk.
		d.self.spawn(func() { d.greeter.greet(d.self.ctx, d.eras.knownAddresses(), 0) })
		d.eras.enterLatest()
	}
}
