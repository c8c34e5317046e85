package membership

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// caller is a node that said hello, and when.
type caller struct {
	*peer.Identity
	at time.Time
}

// callerMemory is how long a hello counts.
const callerMemory = 3 * time.Second

// greeting is the answer of one address, which is nil if none came.
type greeting struct {
	*peer.HelloResponse
	refusal error
}

// greet says hello at all addresses, and gossips with those that are new. recalls is for the request.
func (m *Member) greet(ctx context.Context, addresses []string, recalls uint64) []greeting {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	greetings := make([]greeting, len(addresses))
	parallel.Each(len(addresses), func(i int) {
		address := addresses[i]
		response, err := call(ctx, &m.calls, address, peer.PeerClient.Hello, &peer.HelloRequest{From: m.Identity(), StoredMapVersion: recalls})
		if err != nil {
			greetings[i].refusal = denial(address, err)
			return
		}
		from := response.GetFrom()
		if greetings[i] = (greeting{response, m.meet(from)}); greetings[i].refusal != nil || from.GetIncarnation() == uint64(m.id) {
			return
		}
		if m.remember(from); !m.gossip.Knows(from.GetIncarnation()) {
			_ = m.gossip.Join(ctx, address) // the next greeting tries again
		}
	})
	return greetings
}

func (m *Member) remember(other *peer.Identity) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.replicator.Map() != nil || len(m.callers) >= clustermap.MaxMembers {
		return
	}
	if m.callers[other.GetIncarnation()] = (caller{other, time.Now()}); other.GetCluster() != 0 && m.leader == "" {
		m.leader = other.GetAddress()
		m.RenewLeaseSoon()
	}
}

// seek looks for the cluster, and later keeps inviting whoever is at the addresses that
// it knows: a node that was cut off, or one that was restarted and knows nobody.
func (m *Member) seek() {
	for m.alive.Err() == nil {
		select {
		case <-time.After(m.seekOnce()):
		case <-m.mapChanged:
		case <-m.alive.Done():
		}
	}
}

// seekOnce is one pass of [Member.seek]. It returns the pause before the next.
func (m *Member) seekOnce() time.Duration {
	current := m.replicator.Map()
	if recalled := m.newestMap(); current == nil && recalled != nil {
		m.tryToRestore()
		return 20 * time.Millisecond * time.Duration(1+len(recalled.Members)/2)
	}
	wait := 50 * time.Millisecond
	addresses := slices.Clone(m.config.Join)
	mayFound := m.cluster.Load() == 0 && m.config.Expect > 0
	if current != nil {
		m.writeHint(current)
		wait = max(current.Lease/3, wait) * time.Duration(1+len(current.Members)/16)
		addresses = append(addresses, m.absentees(current)...)
	} else if mayFound {
		var hinted []string
		hinted, mayFound = m.followHint()
		addresses = append(addresses, hinted...)
	}
	slices.Sort(addresses)
	addresses = slices.Compact(addresses)
	former := m.formerAddresses()
	if current != nil {
		m.keepCalls(current, slices.Concat(addresses, former))
	}
	for _, greeting := range m.greet(m.alive, addresses, 0) {
		if greeting.refusal != nil {
			m.complain(greeting.GetFrom(), greeting.refusal)
		}
	}
	m.greetFormer(former)
	if until := time.Until(m.config.NotBefore); mayFound && until > 0 {
		wait = min(wait, until)
	} else if mayFound {
		m.tryToFound()
	}
	if len(addresses)+len(former) == 0 && m.alone() {
		return m.IdleWait()
	}
	return wait
}

// absentees returns the addresses of the members that this node is out of touch with.
func (m *Member) absentees(current *clustermap.Map) (addresses []string) {
	for _, member := range current.Members {
		if member.ID != m.id && (member.Down || !m.gossip.Knows(uint64(member.ID))) {
			addresses = append(addresses, member.Address)
		}
	}
	if m.replicator.LeaseLeft() > 0 {
		return addresses
	}
	// The quorum may lack a voter that has come back at another address.
	for _, other := range m.gossip.Peers() {
		if voter := current.Voter(voterOf(other)); voter != nil && voter.Voter {
			addresses = append(addresses, other.GetAddress())
		}
	}
	return addresses
}

// keepCalls closes the connections to all but the members and these addresses.
func (m *Member) keepCalls(current *clustermap.Map, addresses []string) {
	m.calls.Keep(func(address string) bool {
		isMember := slices.ContainsFunc(current.Members, func(other clustermap.Member) bool { return other.Address == address })
		return isMember || slices.Contains(addresses, address)
	})
}

// founder returns the lowest node that would found a cluster, or 0 if some node has one. It needs mu.
func (m *Member) founder() (lowest uint64) {
	known := append(m.gossip.Peers(), m.Identity())
	for id, c := range m.callers {
		if time.Since(c.at) < callerMemory {
			known = append(known, c.Identity)
		} else {
			delete(m.callers, id)
		}
	}
	for _, node := range known {
		if node.GetCluster() != 0 {
			return 0
		} else if node.GetCanBootstrap() && (lowest == 0 || node.GetIncarnation() < lowest) {
			lowest = node.GetIncarnation()
		}
	}
	return lowest
}

// tryToFound starts the cluster if enough nodes are waiting, and all agree that it is for this
// one to do. Two that know of each other cannot both: the higher hears of the lower, or the lower of the cluster.
func (m *Member) tryToFound() {
	var addresses []string
	for _, other := range m.gossip.Peers() {
		addresses = append(addresses, other.GetAddress())
	}
	if len(addresses)+1 < m.config.Expect {
		return
	}
	slices.Sort(addresses)
	members := []clustermap.Member{coordinator.WithIdentity(clustermap.Member{}, m.Identity())}
	for _, g := range m.greet(m.alive, slices.Compact(addresses), 0) {
		if g.HelloResponse == nil || g.refusal != nil || g.GetFrom().GetIncarnation() == uint64(m.id) {
			continue
		} else if g.GetBootstrapper() != uint64(m.id) {
			return
		}
		members = append(members, coordinator.WithIdentity(clustermap.Member{}, g.GetFrom()))
	}
	cluster := rand.Uint64() | 1
	if len(members) < m.config.Expect || !m.claimFounding(cluster) {
		return
	}
	c := &m.config
	first := coordinator.Bootstrap(clustermap.Map{
		Name: c.Name, Cluster: cluster, Lease: c.Lease, Policies: clustermap.Policies{{Cache: c.Mode == clustermap.ModeCache}},
		Replicas: cmp.Or(c.Replicas, min(len(members), 2)), AutoReplicas: c.Replicas == 0,
	}, members, c.Partitions)
	err := m.enter(first.Era(), first.Lease, first)
	if err != nil && m.alive.Err() == nil {
		c.Logger.Error("could not start the cluster", "error", err)
	}
}

// claimFounding makes this node the first of a cluster, unless it has heard of a lower node or of
// another cluster. Every hello is answered wholly before that or wholly after it.
func (m *Member) claimFounding(cluster uint64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.founder() == uint64(m.id) && m.cluster.CompareAndSwap(0, cluster)
}
