package node

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto"
)

func (n *Node) aboutFolder(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("data folder %q: %w", n.config.Store.Dir, err)
}

// survey is a folder's label before the node opened it, and what the nodes at its address and at those to join said.
type survey struct {
	label     store.Label
	addresses []string
	// answers has one for each address, which is nil if none came.
	answers []*proto.MapResponse
}

// checkFolder refuses one that is not for this node, before anything in it has changed.
func (n *Node) checkFolder(ctx context.Context) (survey, error) {
	c, join := &n.config.Store, n.config.Membership.Join
	if c.Dir == "" {
		return survey{}, nil
	}
	label, err := c.Inspect()
	if err != nil || label.Address == "" {
		return survey{}, n.aboutFolder(err)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	addresses := append([]string{label.Address}, join...)
	answers := make([]*proto.MapResponse, len(addresses))
	parallel.Each(len(answers), func(i int) {
		// A node that is not up yet refuses this one later.
		answers[i], _ = control.Call(ctx, addresses[i], proto.NodeClient.Map, &proto.MapRequest{Cluster: label.Cluster, Version: math.MaxUint64})
	})
	// A copy has a lock of its own.
	if answers[0].GetIncarnation() == label.Node {
		return survey{}, n.aboutFolder(inUseAt(label.Address))
	}
	for i, answer := range answers[1:] {
		if other := answer.GetCluster(); other != 0 && label.Cluster != 0 && other != label.Cluster {
			return survey{}, n.aboutFolder(fmt.Errorf("it belongs to a node of another cluster than that at %s (%016x, not %016x); to join that one, name an empty folder",
				join[i], label.Cluster, other))
		}
	}
	return survey{label: label, addresses: addresses, answers: answers}, nil
}

// checkIdentity refuses an older copy of a running node's folder, which would vote under that node's name.
// Its label names an earlier run, so only the identity in the open store gives it away.
func (n *Node) checkIdentity(s survey) error {
	folder := n.store.Recovered().Folder
	for i, answer := range s.answers {
		if folder != 0 && answer.GetFolder() == folder {
			// The label names this node by now, so the next start would not know where to ask.
			err := n.config.Store.RestoreLabel(s.label)
			return n.aboutFolder(errors.Join(inUseAt(s.addresses[i]), err))
		}
	}
	return nil
}

func inUseAt(address string) error {
	return fmt.Errorf("another node is using it, or a copy of it, at %.300q; give each node its own", address)
}

func (n *Node) openStore() (err error) {
	c := n.config.Store
	if c.Dir != "" {
		c.Address, c.Boot, c.Logger = n.address, n.pageCacheID(), n.config.Logger
	}
	n.store, err = store.Open(n.space.Bytes, c)
	return n.aboutFolder(err)
}
