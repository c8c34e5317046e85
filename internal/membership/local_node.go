package membership

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/membership/gossip"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/proto/peer"
)

// maxRetryWait keeps a long lease from slowing down what need not wait for one.
const maxRetryWait = time.Second

// localNode is what all parts of a member share: who this node is, how it reaches others, and its goroutines.
type localNode struct {
	Config
	// voterID is the node's server ID in Raft. See [clustermap.Member.VoterID].
	voterID  clustermap.NodeID
	gossip   *gossip.Gossip
	channels control.Channels

	// cluster is 0 until the node has bootstrapped or joined a cluster. It never changes after that.
	cluster atomic.Uint64
	// era is the latest era that the node has heard of. Only the eraManager changes it.
	era atomic.Uint64
	// recoveredMap is the newest map that the node knows without a leader's word: from its data folder, from another
	// restarted node, or the one that it has started an era with. It is nil if there is none.
	recoveredMap atomic.Pointer[clustermap.Map]
	// waitReason has the string for [Member.WaitReason].
	waitReason atomic.Value
	// mapChanged wakes discovery after the node has taken a new map. removed is closed once a map has removed the node.
	mapChanged, removed chan struct{}

	// ctx ends when the member is stopped.
	ctx context.Context
	// spawnMu is held to cancel ctx and to spawn a goroutine, so that none starts once Close waits for them.
	spawnMu    sync.Mutex
	cancel     context.CancelFunc
	background sync.WaitGroup
}

// identity takes no lock, so gossip may call it under its own.
func (n *localNode) identity() *peer.Identity {
	return &peer.Identity{
		ProtocolMin: uint32(compat.Min), ProtocolMax: uint32(compat.Max), ActiveProtocol: uint32(n.activeProtocol()),
		ClusterName: n.Name, Cluster: n.cluster.Load(), Incarnation: uint64(n.ID), Address: n.Address,
		Capacity: n.Store.Capacity(), RegionDigest: n.RegionDigest, Zone: n.Zone, Host: n.Host, CanBootstrap: n.Expect > 0,
		Durable: n.Store.Durable(), Folder: n.Store.Recovered().Folder, Era: n.era.Load(),
	}
}

// activeProtocol returns the version in the map that the node has from a leader, or 0 if it has none.
func (n *localNode) activeProtocol() compat.Version {
	if current := n.Replicator.Map(); current != nil {
		return current.Protocol
	}
	return 0
}

// wasIncarnation reports whether id is a previous incarnation on this node's data folder.
func (n *localNode) wasIncarnation(id clustermap.NodeID) bool {
	matches := func(previous *peer.PreviousIncarnation) bool { return previous.GetIncarnation() == uint64(id) }
	return slices.ContainsFunc(n.Replicator.PreviousIncarnations(), matches)
}

// newestMap returns the map that the node has from a leader. If it has none, or recoveredMap is of a later era, it
// returns recoveredMap, which may be nil.
func (n *localNode) newestMap() *clustermap.Map {
	recovered, current := n.recoveredMap.Load(), n.Replicator.Map()
	if current != nil && (recovered == nil || current.Era() >= recovered.Era()) {
		return current
	}
	return recovered
}

func (n *localNode) hasLease() bool { return n.Replicator.LeaseLeft() > 0 }

// isAlone reports whether the node is the only member of its cluster.
func (n *localNode) isAlone() bool {
	current := n.Replicator.Map()
	return current != nil && len(current.Members) == 1
}

// leaseLength implements [Member.Lease].
func (n *localNode) leaseLength() time.Duration {
	if known := n.newestMap(); known != nil {
		return known.Lease
	}
	return n.Lease
}

// retryWait implements [Member.RetryWait].
func (n *localNode) retryWait(timesPerLease int) time.Duration {
	return min(n.leaseLength()/time.Duration(timesPerLease), maxRetryWait)
}

// idleWait implements [Member.IdleWait]. It is long for a node that is alone, since only a new map gives it any work.
func (n *localNode) idleWait() time.Duration {
	if n.isAlone() {
		return time.Minute
	}
	return n.leaseLength() / 4
}

// spawn runs work in the background, unless the member has been stopped.
func (n *localNode) spawn(work func()) (started bool) {
	n.spawnMu.Lock()
	defer n.spawnMu.Unlock()
	if n.stopped() {
		return false
	}
	n.background.Go(work)
	return true
}

func (n *localNode) stop() {
	n.spawnMu.Lock()
	defer n.spawnMu.Unlock()
	n.cancel()
}

func (n *localNode) stopped() bool { return n.ctx.Err() != nil }

// sleep returns early if the member is stopped.
func (n *localNode) sleep(d time.Duration) { _ = retry.Sleep(n.ctx, d) }

// logFailure logs err, unless it is nil or may just come from stopping the member.
func (n *localNode) logFailure(err error, message string, attributes ...any) {
	if err != nil && !n.stopped() {
		n.Logger.Error(message, append(attributes, "error", err)...)
	}
}

// call makes a call of the Peer service to the node at address. The call must be safe to repeat.
func call[Request, Response any](ctx context.Context, self *localNode, address string, timeout time.Duration,
	method func(peer.PeerClient, context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (response Response, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err = self.channels.Call(ctx, address, func(channel *control.Channel) (err error) {
		response, err = method(peer.NewPeerClient(channel), ctx, request)
		return err
	})
	return response, err
}

// gossipAddresses returns the address of each other node that gossip knows. Two incarnations may share one.
func (n *localNode) gossipAddresses() (addresses []string) {
	for _, other := range n.gossip.Peers() {
		addresses = append(addresses, other.GetAddress())
	}
	return addresses
}
