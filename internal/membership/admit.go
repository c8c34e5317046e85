package membership

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// admit refuses a node of another cluster.
func (m *Member) admit(other *peer.Identity) error {
	switch ours := m.cluster.Load(); {
	case other.GetProtocol() != protocol:
		return fmt.Errorf("the node at %.300q speaks protocol %d, and this one %d; upgrade the older", other.GetAddress(), other.GetProtocol(), protocol)
	case other.GetClusterName() != m.config.Name:
		return fmt.Errorf("the node at %.300q belongs to cluster %.100q, and this one to %q; see --cluster", other.GetAddress(), other.GetClusterName(), m.config.Name)
	case ours != 0 && other.GetCluster() != 0 && ours != other.GetCluster():
		return fmt.Errorf("the node at %.300q belongs to another cluster named %q (%016x, not %016x); restart one side with --join",
			other.GetAddress(), m.config.Name, other.GetCluster(), ours)
	default:
		return nil
	}
}

// admitRumor is [Member.admit] for what gossip says of a node, which may be out of date. It also follows that node into a later era.
func (m *Member) admitRumor(other *peer.Identity) error {
	if err := m.admit(other); err != nil {
		return err
	}
	if other.GetCluster() != 0 && other.GetCluster() == m.cluster.Load() {
		m.fence(other.GetEra(), other.GetAddress())
	}
	return nil
}

// meet is [Member.admitRumor] for a node that has just spoken for itself. It also notes where that node is.
func (m *Member) meet(other *peer.Identity) error {
	if err := m.admitRumor(other); err != nil {
		return err
	}
	address := other.GetAddress()
	if current := m.replicator.Map(); current != nil && m.replicator.LeaseLeft() > 0 {
		address = folderAddress(current, other)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	// A node without a data folder has one address for as long as it has its name.
	if folder := clustermap.NodeID(other.GetFolder()); folder != 0 {
		if len(m.located) == 2*clustermap.MaxMembers {
			clear(m.located) // those that matter speak again within a lease
		}
		m.located[folder] = address
	}
	return nil
}

// folderAddress returns where a node's folder is, by a map that is current. While a member is up with that folder,
// a node elsewhere may have only a copy. One that has really moved is believed once the member is down.
func folderAddress(current *clustermap.Map, node *peer.Identity) string {
	address := node.GetAddress()
	for _, member := range current.Members {
		if member.Down || member.VoterID() != voterOf(node) {
			continue
		}
		if member.Address == node.GetAddress() {
			return member.Address
		}
		address = member.Address
	}
	return address
}

// CheckCaller is [Member.meet] for a call that a node of an earlier era must not make.
func (m *Member) CheckCaller(other *peer.Identity) error {
	if err := m.meet(other); err != nil {
		return err
	}
	if era := m.eras.latest.Load(); other.GetEra() < era {
		return fmt.Errorf("the node at %.300q is in era %d, which era %d has replaced", other.GetAddress(), other.GetEra(), era)
	}
	return nil
}

// locate returns where the node with a data folder is, or "" if nothing has been heard of it.
func (m *Member) locate(voter clustermap.NodeID) string {
	m.mu.Lock()
	address := m.located[voter]
	m.mu.Unlock()
	if address != "" {
		return address
	}
	for _, other := range m.gossip.Peers() {
		if voterOf(other) == voter {
			return other.GetAddress()
		}
	}
	return ""
}

// voterOf returns a node's name in Raft.
func voterOf(node *peer.Identity) clustermap.NodeID {
	return clustermap.NodeID(cmp.Or(node.GetFolder(), node.GetIncarnation()))
}

// denial returns nil unless a call failed because the two nodes have different secrets.
func denial(address string, err error) error {
	if _, fromGRPC := status.FromError(err); fromGRPC {
		err = control.PlainError(err)
	}
	if !errors.Is(err, kvstore.ErrDenied) {
		return nil
	}
	return fmt.Errorf("the node at %s and this one have different secrets; see --secrets: %w", address, err)
}

// A refusal is news again after so long, and so many are remembered.
const refusalMemory, maxRefusals = 10 * time.Second, 16

// complain logs a refusal, unless it is a repeat.
func (m *Member) complain(of *peer.Identity, refusal error) {
	text := refusal.Error()
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.refusals, func(_ string, c complaint) bool { return time.Since(c.at) > refusalMemory })
	if _, repeated := m.refusals[text]; !repeated && len(m.refusals) == maxRefusals {
		return
	} else if !repeated {
		m.config.Logger.Error("a node was refused", "reason", refusal)
	}
	m.refusals[text] = complaint{time.Now(), of.GetClusterName() == m.config.Name}
}

type complaint struct {
	at time.Time
	// ours is false for what is only somebody else's mistake.
	ours bool
}

// Refusals returns the recent ones that an operator of this cluster must act on.
func (m *Member) Refusals() (texts []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for text, c := range m.refusals {
		if time.Since(c.at) < refusalMemory && c.ours {
			texts = append(texts, text)
		}
	}
	slices.Sort(texts)
	return texts
}
