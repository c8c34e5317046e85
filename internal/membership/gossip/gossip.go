// Package gossip lets nodes discover each other, with hashicorp/memberlist on each node's one port.
//
// Each node spreads its [peer.Identity]. Gossip only finds nodes, and no guarantee depends on it: whether a node is a
// member, and whether it is alive, are decided by the leader and its leases.
//
// The package has two locks, Gossip.mu and port.mu, and never holds both. memberlist calls back with its own lock held,
// so the functions in [Config] must not call into memberlist, as [Gossip.Join] and [Gossip.Update] do.
package gossip

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"
	"google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// Config connects gossip to its node.
type Config struct {
	// Self returns this node's current identity.
	Self func() *peer.Identity
	// Admit returns an error for a node that does not belong in this cluster. The identity is nil if it is malformed.
	Admit func(*peer.Identity) error
	// Changed is called with a node's old identity when its address turns up with other memory regions, so that the old
	// rkeys can be dropped. It runs with Gossip.mu held, and must not block.
	Changed func(*peer.Identity)
	// Packets is the node's UDP socket. [Gossip.Close] closes it.
	Packets net.PacketConn
	// Dial opens a stream that the other node will pass to [Gossip.Accept].
	Dial func(ctx context.Context, address string) (net.Conn, error)
	// Key, if set, encrypts and authenticates all gossip.
	Key []byte
}

// Gossip is one node's part in the gossip. It is safe for concurrent use.
type Gossip struct {
	config Config
	list   *memberlist.Memberlist
	port   *port

	// mu guards peers, which has the other nodes that seem alive, by incarnation.
	mu    sync.Mutex
	peers map[uint64]*peer.Identity
}

// Start starts gossiping. The node knows no other until it calls [Gossip.Join], or another joins it.
func Start(ctx context.Context, config Config) (*Gossip, error) {
	self := config.Self()
	advertised, err := resolve(ctx, self.GetAddress())
	if err != nil {
		return nil, fmt.Errorf("find the address to advertise: %w", err)
	}
	g := &Gossip{config: config, port: newPort(config, advertised), peers: map[uint64]*peer.Identity{}}
	settings := memberlist.DefaultLANConfig()
	settings.Name = clustermap.NodeID(self.GetIncarnation()).String()
	settings.LogOutput = io.Discard
	settings.TCPTimeout = 2 * time.Second
	settings.SecretKey = config.Key
	settings.GossipInterval = time.Second // nothing urgent travels by gossip
	settings.Transport, settings.Delegate, settings.Events, settings.Alive = g.port, delegate{g}, delegate{g}, delegate{g}
	g.list, err = memberlist.Create(settings)
	if err != nil {
		_ = g.port.Shutdown()
		return nil, fmt.Errorf("start gossip: %w", err)
	}
	return g, nil
}

// resolve turns host:port into the IP address and port that memberlist needs.
func resolve(ctx context.Context, address string) (netip.AddrPort, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return netip.AddrPort{}, err
	}
	// As a listener does, prefer IPv4.
	ip := ips[max(slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Unmap().Is4() }), 0)]
	return netip.ParseAddrPort(net.JoinHostPort(ip.Unmap().String(), port))
}

// Join exchanges the lists of known nodes with the node at address. ctx bounds only the lookup of the name.
func (g *Gossip) Join(ctx context.Context, address string) error {
	resolved, err := resolve(ctx, address)
	if err == nil {
		_, err = g.list.Join([]string{resolved.String()})
	}
	return err
}

// Update spreads a change of [Config.Self], without waiting for it to arrive.
func (g *Gossip) Update() { _ = g.list.UpdateNode(time.Millisecond) }

// Peers returns the other nodes that seem alive.
func (g *Gossip) Peers() []*peer.Identity {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Values(g.peers))
}

// Knows reports whether a node is among the peers.
func (g *Gossip) Knows(incarnation uint64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.peers[incarnation] != nil
}

// Accept takes ownership of a stream that another node has dialed.
func (g *Gossip) Accept(conn net.Conn) { g.port.accept(conn) }

// Close stops gossiping.
func (g *Gossip) Close() { _ = g.list.Shutdown() }

// delegate implements memberlist's callbacks. All that a node gossips is in its metadata, so the callbacks for user
// messages and state do nothing.
type delegate struct{ *Gossip }

// identityOf decodes a node's metadata. It returns nil if that is malformed.
func identityOf(node *memberlist.Node) *peer.Identity {
	identity := new(peer.Identity)
	if proto.Unmarshal(node.Meta, identity) != nil {
		return nil
	}
	return identity
}

func (d delegate) NodeMeta(int) []byte {
	meta, _ := proto.Marshal(d.config.Self()) // the identity's strings were validated, and their limits keep it short
	return meta
}

func (d delegate) NotifyAlive(node *memberlist.Node) error { return d.config.Admit(identityOf(node)) }
func (d delegate) NotifyJoin(node *memberlist.Node)        { d.NotifyUpdate(node) }

func (d delegate) NotifyUpdate(node *memberlist.Node) {
	identity := identityOf(node)
	if identity.GetIncarnation() == d.config.Self().GetIncarnation() {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, known := range d.peers {
		if known.GetAddress() == identity.GetAddress() && known.GetRegionDigest() != identity.GetRegionDigest() {
			d.config.Changed(known)
		}
	}
	d.peers[identity.GetIncarnation()] = identity
}

func (d delegate) NotifyLeave(node *memberlist.Node) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.peers, identityOf(node).GetIncarnation())
}

func (delegate) NotifyMsg([]byte)                {}
func (delegate) GetBroadcasts(int, int) [][]byte { return nil }
func (delegate) LocalState(bool) []byte          { return nil }
func (delegate) MergeRemoteState([]byte, bool)   {}
