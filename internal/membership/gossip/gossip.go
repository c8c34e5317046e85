// Package gossip tells nodes of each other, by hashicorp/memberlist on their one
// port. It only finds nodes: whether one is alive is decided by its lease.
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

// Config ties gossip to a node.
type Config struct {
	// Self returns what to say of this node.
	Self func() *peer.Identity
	// Admit refuses a node that does not belong here.
	Admit func(*peer.Identity) error
	// Changed is told what was known of a node, when its address turns out to have other regions. It must not block.
	Changed func(*peer.Identity)
	// Packets is closed with the gossip. Dial opens a stream that the other node will pass to [Gossip.Accept].
	Packets net.PacketConn
	Dial    func(ctx context.Context, address string) (net.Conn, error)
	// Key, if set, encrypts and authenticates all that is said.
	Key []byte
}

// Gossip is safe for concurrent use.
type Gossip struct {
	config Config
	list   *memberlist.Memberlist
	port   *port

	mu    sync.Mutex
	peers map[uint64]*peer.Identity
}

// Start begins to gossip, as yet with nobody.
func Start(ctx context.Context, config Config) (*Gossip, error) {
	self := config.Self()
	advertised, err := resolve(ctx, self.GetAddress())
	if err != nil {
		return nil, fmt.Errorf("find the address to advertise: %w", err)
	}
	g := &Gossip{config: config, port: newPort(config, advertised), peers: map[uint64]*peer.Identity{}}
	settings := memberlist.DefaultLANConfig()
	settings.Name, settings.LogOutput, settings.TCPTimeout = clustermap.NodeID(self.GetIncarnation()).String(), io.Discard, 2*time.Second
	settings.SecretKey = config.Key
	settings.GossipInterval = time.Second // nothing urgent travels by it
	settings.Transport, settings.Delegate, settings.Events, settings.Alive = g.port, delegate{g}, delegate{g}, delegate{g}
	if g.list, err = memberlist.Create(settings); err != nil {
		_ = g.port.Shutdown()
		return nil, fmt.Errorf("start gossip: %w", err)
	}
	return g, nil
}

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

// Join trades what is known with the node at address.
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

// Accept takes a stream from another node.
func (g *Gossip) Accept(conn net.Conn) { g.port.accept(conn) }

// Close stops gossiping.
func (g *Gossip) Close() { _ = g.list.Shutdown() }

// delegate is how memberlist calls back.
type delegate struct{ *Gossip }

func identityOf(node *memberlist.Node) *peer.Identity {
	identity := new(peer.Identity)
	if proto.Unmarshal(node.Meta, identity) != nil {
		return nil
	}
	return identity
}

func (d delegate) NodeMeta(int) []byte {
	meta, _ := proto.Marshal(d.config.Self()) // its strings were checked, and their limits keep it short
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
