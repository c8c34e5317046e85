package client

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// connsByNode has a connection for each node of one map that is up.
type connsByNode = map[clustermap.NodeID]*nodeconn.Conn

// nodeConns opens and closes a client's connections as nodes come and go. Calls find a connection in their [routes], so
// they never come here. Only the [mapFollower] does, which is why no lock is needed.
type nodeConns struct {
	dialer *nodeconn.Dialer
	// aliases has the addresses at which seeds were reached. Behind a tunnel or a load balancer, those differ from the
	// addresses that the nodes advertise.
	aliases map[clustermap.NodeID]string
	// home is the node that answered at Dial. It is set before the first session, and never changes.
	home clustermap.NodeID
	// homePath is the path of the latest session with home, or with a restarted node at the same address.
	homePath atomic.Pointer[nodeconn.Path]
}

// open returns the connections for a map, and reuses those in old. A new one connects at its first use.
func (n *nodeConns) open(m *clustermap.Map, old connsByNode) connsByNode {
	conns := connsByNode{}
	for _, member := range m.Members {
		if member.Down {
			continue
		}
		conns[member.ID] = old[member.ID]
		if conns[member.ID] == nil {
			conns[member.ID] = n.dialer.NewConn(member.ID, member.Address, n.aliases[member.ID])
		}
	}
	return conns
}

// closeUnused closes those of the old connections whose nodes are down in m, or have left it.
func (n *nodeConns) closeUnused(m *clustermap.Map, old connsByNode) {
	for id, conn := range old {
		if m.Member(id) == nil {
			// A node that has left in good order still answers for a moment. Waiting for that keeps writes out of doubt.
			time.AfterFunc(m.Lease/4, conn.Close)
			delete(n.aliases, id)
		} else if !m.Up(id) {
			conn.Close()
		}
	}
}

// addressOf returns the address at which this client is most likely to reach a member.
func (n *nodeConns) addressOf(member clustermap.Member) string {
	return cmp.Or(n.aliases[member.ID], member.Address)
}

// onConnect is called for each new session, on the goroutine that made it.
func (n *nodeConns) onConnect(id clustermap.NodeID, path nodeconn.Path) {
	if last := n.homePath.Load(); id == n.home || last != nil && last.Address == path.Address {
		n.homePath.Store(&path)
	}
}

// Path says how a client really reaches a node.
type Path struct {
	// Address is the node's, as HOST:PORT.
	Address string
	// Name is "shm", "ucx" or "grpc".
	Name string
	// OneSided is whether the client reads and writes the node's memory itself.
	OneSided bool
	// UCXTransports is what UCX chose, each as "transport/device".
	UCXTransports []string
	// Skipped says, for each better path that was tried, why it did not work.
	Skipped []string
	// Checked is whether the token is limited, so that the node checks each request and grants no read lease.
	Checked bool
	// Encrypted is whether keys and values travel by TLS.
	Encrypted bool
}

// String returns a line such as "ucx (one-sided, rc_verbs/mlx5_0:1)".
func (p Path) String() string {
	traits := append([]string{"two-sided"}, p.UCXTransports...)
	if p.OneSided {
		traits[0] = "one-sided"
	}
	if p.Checked {
		traits = append(traits, "checked")
	}
	if p.Encrypted {
		traits = append(traits, "encrypted")
	}
	return fmt.Sprintf("%s (%s)", p.Name, strings.Join(traits, ", "))
}

// Path returns the path of the latest session with the node that answered at [Dial].
// Each other node is reached by the best path to it.
func (c *Client) Path() Path {
	p := Path(*c.nodes.homePath.Load())
	p.UCXTransports, p.Skipped = slices.Clone(p.UCXTransports), slices.Clone(p.Skipped)
	return p
}
