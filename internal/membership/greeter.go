package membership

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

const (
	// helloTimeout bounds a hello to a node that may not be there.
	helloTimeout = time.Second
	// sightingLifetime is how long a hello counts in the choice of who bootstraps.
	sightingLifetime = 3 * time.Second
	// A refusal is logged again once it has not come up for refusalLifetime. At most maxRefusals are remembered.
	refusalLifetime, maxRefusals = 10 * time.Second, 16
)

// greeter says hello to other nodes, and checks the identity of every node that this one hears of. Until the node has
// a map, it also remembers whom it has met, to decide which of them bootstraps the cluster.
type greeter struct {
	self      *localNode
	addresses *addressBook
	leader    *leaderTracker
	eras      *eraManager
	refusals  refusalLog

	// mu guards recent. It is also held to answer a hello and to claim the bootstrap, so that each answer is made wholly
	// before that claim or wholly after it. The caller is put in recent before it is answered. So either the claim sees
	// the caller, or the caller's answer shows the new cluster.
	mu sync.Mutex
	// recent has the nodes that this one has lately exchanged a hello with, by incarnation. Gossip may not know them yet.
	recent map[uint64]sighting
}

type sighting struct {
	node *peer.Identity
	at   time.Time
}

// helloReply is the outcome of a hello to one address.
type helloReply struct {
	// HelloResponse is nil if no answer came.
	*peer.HelloResponse
	// refusal says why the node there cannot be in one cluster with this one, or is nil.
	refusal error
}

// greet says hello at all addresses at once, and starts to gossip with the nodes that are new. The replies are in the
// order of the addresses. storedMapVersion goes into the request.
func (g *greeter) greet(ctx context.Context, addresses []string, storedMapVersion uint64) []helloReply {
	ctx, cancel := context.WithTimeout(ctx, helloTimeout)
	defer cancel()
	replies := make([]helloReply, len(addresses))
	parallel.Each(len(addresses), func(i int) {
		request := &peer.HelloRequest{From: g.self.identity(), StoredMapVersion: storedMapVersion}
		response, err := call(ctx, g.self, addresses[i], helloTimeout, peer.PeerClient.Hello, request)
		if err != nil {
			replies[i].refusal = secretMismatch(addresses[i], err)
			return
		}
		from := response.GetFrom()
		replies[i] = helloReply{response, g.admit(from)}
		if replies[i].refusal != nil || from.GetIncarnation() == uint64(g.self.ID) {
			return
		}
		g.recordHello(from)
		if !g.self.gossip.Knows(from.GetIncarnation()) {
			_ = g.self.gossip.Join(ctx, addresses[i]) // the next hello tries again
		}
	})
	return replies
}

// secretMismatch returns an error if a call failed because the two nodes have different secrets, and otherwise nil.
func secretMismatch(address string, err error) error {
	if _, fromGRPC := status.FromError(err); fromGRPC {
		err = control.PlainError(err)
	}
	if !errors.Is(err, kvstore.ErrDenied) {
		return nil
	}
	return fmt.Errorf("the node at %s and this one have different secrets; see --secrets: %w", address, err)
}

// admitGossiped returns an error for a node that cannot be in one cluster with this one. If the node is of a later era
// of this cluster, this node is fenced. The identity may be out of date, as one from gossip is.
func (g *greeter) admitGossiped(other *peer.Identity) error {
	address, ours, theirs := other.GetAddress(), g.self.cluster.Load(), other.GetCluster()
	switch {
	case !compat.Own().Overlaps(compat.RangeOf(other)):
		return fmt.Errorf("the node at %.300q speaks %v, and this one %v; %s", address, compat.RangeOf(other), compat.Own(), upgradeAdvice)
	case other.GetClusterName() != g.self.Name:
		return fmt.Errorf("the node at %.300q belongs to cluster %.100q, and this one to %q; see --cluster",
			address, other.GetClusterName(), g.self.Name)
	case ours == 0 || theirs == 0:
		return nil
	case ours != theirs:
		return fmt.Errorf("the node at %.300q belongs to another cluster named %q (%016x, not %016x); restart one side with --join",
			address, g.self.Name, theirs, ours)
	}
	raised := g.eras.fence(other.GetEra())
	if raised {
		g.self.Logger.Warn("the cluster has a new quorum, so this node stops serving until that takes it in",
			"era", other.GetEra(), "informant", address)
		g.leader.observe(address, 0)
	}
	return nil
}

// admit is admitGossiped for a node that has just spoken for itself. It also records where that node is.
func (g *greeter) admit(other *peer.Identity) error {
	err := g.admitGossiped(other)
	if err == nil {
		err = checkActiveProtocol(g.self.identity(), other)
	}
	if err == nil {
		g.addresses.record(other)
	}
	return err
}

const upgradeAdvice = `see "Upgrading" in docs/cluster.md`

// checkActiveProtocol returns an error if one of two nodes has not joined yet, and does not speak the version that is active for
// the other. Two members are never refused, because the map of either may be out of date.
func checkActiveProtocol(a, b *peer.Identity) error {
	member, joiner := a, b
	if a.GetActiveProtocol() == 0 {
		member, joiner = b, a
	}
	active, spoken := compat.Version(member.GetActiveProtocol()), compat.RangeOf(joiner)
	if active == 0 || joiner.GetActiveProtocol() != 0 || spoken.Has(active) {
		return nil
	}
	return fmt.Errorf("the node at %.300q speaks %v, and the cluster uses protocol %d; %s", joiner.GetAddress(), spoken, active, upgradeAdvice)
}

// admitInEra is admit for a call that a node of an earlier era must not make.
func (g *greeter) admitInEra(other *peer.Identity) error {
	if err := g.admit(other); err != nil {
		return err
	}
	if era := g.self.era.Load(); other.GetEra() < era {
		return fmt.Errorf("the node at %.300q is in era %d, which era %d has replaced", other.GetAddress(), other.GetEra(), era)
	}
	return nil
}

// recordHello remembers another node that has been admitted, as long as this one has no map. If the other is in a
// cluster, this node asks it for a lease.
func (g *greeter) recordHello(other *peer.Identity) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.self.Replicator.Map() != nil || len(g.recent) >= clustermap.MaxMembers {
		return
	}
	g.recent[other.GetIncarnation()] = sighting{other, time.Now()}
	if other.GetCluster() != 0 {
		g.leader.suggest(other.GetAddress())
	}
}

// helloResponse returns the part of the answer to a hello that concerns bootstrapping.
func (g *greeter) helloResponse() *peer.HelloResponse {
	g.mu.Lock()
	defer g.mu.Unlock()
	response := &peer.HelloResponse{From: g.self.identity()}
	if g.self.cluster.Load() == 0 {
		response.Bootstrapper = g.bootstrapperLocked()
	}
	return response
}

// claimBootstrap makes this node the first of a new cluster with the given ID. It fails if the node has heard of a
// lower one that can bootstrap, or of a cluster.
func (g *greeter) claimBootstrap(cluster uint64) (claimed bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.bootstrapperLocked() == uint64(g.self.ID) && g.self.cluster.CompareAndSwap(0, cluster)
}

// bootstrapperLocked returns the lowest incarnation among the known nodes that can bootstrap, or 0 if any known node
// is in a cluster. It needs mu.
func (g *greeter) bootstrapperLocked() (lowest uint64) {
	known := append(g.self.gossip.Peers(), g.self.identity())
	maps.DeleteFunc(g.recent, func(_ uint64, s sighting) bool { return time.Since(s.at) >= sightingLifetime })
	for _, s := range g.recent {
		known = append(known, s.node)
	}
	for _, node := range known {
		if node.GetCluster() != 0 {
			return 0
		}
		if node.GetCanBootstrap() && (lowest == 0 || node.GetIncarnation() < lowest) {
			lowest = node.GetIncarnation()
		}
	}
	return lowest
}

// refusalLog has the recent refusals between this node and others. A refused node keeps trying, so the log shows each
// refusal only once, and the node's status shows it for as long as it recurs.
type refusalLog struct {
	// mu guards byText.
	mu     sync.Mutex
	byText map[string]refusal
}

type refusal struct {
	at time.Time
	// sameName is false if the other node's cluster has another name. That is somebody else's mistake to mend.
	sameName bool
}

// add logs why a node was refused, unless that is a repeat.
func (l *refusalLog) add(self *localNode, refused *peer.Identity, reason error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.byText, func(_ string, r refusal) bool { return time.Since(r.at) > refusalLifetime })
	if _, repeated := l.byText[reason.Error()]; !repeated {
		if len(l.byText) == maxRefusals {
			return
		}
		self.Logger.Error("a node was refused", "reason", reason)
	}
	l.byText[reason.Error()] = refusal{time.Now(), refused.GetClusterName() == self.Name}
}

// recent implements [Member.Refusals].
func (l *refusalLog) recent() (texts []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for text, r := range l.byText {
		if time.Since(r.at) < refusalLifetime && r.sameName {
			texts = append(texts, text)
		}
	}
	slices.Sort(texts)
	return texts
}
