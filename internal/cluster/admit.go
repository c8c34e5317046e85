package cluster

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/control"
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

// denial returns nil unless a call failed because the two nodes have different secrets.
func denial(address string, err error) error {
	if _, fromGRPC := status.FromError(err); fromGRPC {
		err = control.Plain(err)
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
