package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/proto"
)

// stableRefresh is how often a client that is out of range asks for the nodes. It has no leases that would tell it of a change.
const stableRefresh = time.Second

// stableView is what a client that is out of range knows of its cluster, in place of the map. It does not change once calls can
// see it.
type stableView struct {
	// mismatch says why the client is out of range.
	mismatch error
	// cluster is 0 until the cluster has formed.
	cluster uint64
	nodes   []*proto.StoreNode
	// addresses are those at which to reach the nodes that are up.
	addresses []string
	// path describes the node that has answered last.
	path nodeconn.Path
	// incarnation is the latest one on the folder of the routes' rollbackDetector that has shown no rollback.
	incarnation clustermap.NodeID
	// gone is the error of all calls if the cluster has ended, and another store has its addresses.
	gone error
}

// view returns the routes' stableView. If the client is in range, it makes one from the map, for the calls that are still on
// the fallback.
func (r *routes) view() *stableView {
	if r.stable != nil {
		return r.stable
	}
	v := &stableView{gone: r.gone}
	if r.m == nil {
		return v
	}
	v.cluster, v.nodes = r.m.Cluster, stable.EncodeMembers(r.m)
	for _, node := range v.nodes {
		if node.GetUp() {
			v.addresses = append(v.addresses, node.GetAddress())
		}
	}
	return v
}

// capacity returns a size that no value in the cluster can exceed.
func (v *stableView) capacity() (total int64) {
	for _, node := range v.nodes {
		total += int64(node.GetCapacityBytes())
	}
	return total
}

// onlyFolder returns the data folder that is the whole cluster, or 0.
func (v *stableView) onlyFolder() uint64 { return onlyFolder(v.nodes, (*proto.StoreNode).GetFolder) }

// mismatchOf returns a [compat.ErrMismatch] if any member that is up would refuse this client. The map must be from a node
// with a lease.
func mismatchOf(m *clustermap.Map) error {
	// If a cluster has been restarted with a much later release, its map still has the earlier version and members for a moment.
	members, active := m.UpMembers(), m.Protocol
	for _, member := range members {
		active = max(active, member.Protocols.Min)
	}
	for _, member := range members {
		if active == 0 || !member.Protocols.Has(active) {
			continue
		}
		if _, err := compat.Agree(compat.Own(), member.Protocols, active); err != nil {
			return fmt.Errorf("%s: %w", member.Address, err)
		}
	}
	return nil
}

// publishView publishes routes that have a view, or with nil ends the fallback. The map and the connections stay, so a commit
// can still reach the node that has its bytes.
func (f *mapFollower) publishView(v *stableView) {
	next := *f.router.current.Load()
	next.stable, next.gone = v, nil
	if v != nil {
		next.gone = fmt.Errorf("%w: this call needs the private protocol, but %w", errors.ErrUnsupported, v.mismatch)
		next.rollback = rollbackDetectorFor(v.onlyFolder(), next.rollback)
	}
	f.router.publish(&next)
}

// leaveRange starts the fallback, unless mismatch is nil or the cluster has ended. address is that of a node that may still run.
func (f *mapFollower) leaveRange(mismatch error, address string) {
	current := f.router.current.Load()
	if mismatch == nil || current.gone != nil {
		return
	}
	v := current.view()
	v.mismatch, v.path = mismatch, nodeconn.Path{Address: address}
	home := f.homePath.Load()
	if home != nil {
		v.path.Checked, v.path.Encrypted = home.Checked, home.Encrypted
	}
	f.publishView(v)
	f.router.refresh()
}

// bootstrapOutOfRange ends a bootstrap that has found a mismatch at an address.
func (f *mapFollower) bootstrapOutOfRange(ctx context.Context, mismatch error, address string) error {
	ctx, cancel := context.WithTimeout(ctx, linkDialTimeout)
	defer cancel()
	f.leaveRange(mismatch, address)
	if err := f.fetchView(ctx); err != nil {
		return errors.Join(mismatch, err)
	}
	if f.router.current.Load().stable != nil && !f.fallback.allowed {
		return fmt.Errorf("%w, or choose the transport auto or grpc, which can fall back to the stable gRPC calls", mismatch)
	}
	return nil
}

// nodesAnswer is one node's response to a request for the nodes, or the failure to get one.
type nodesAnswer struct {
	address string
	*proto.NodesResponse
	encrypted bool
	err       error
}

func (f *mapFollower) askNodes(ctx context.Context, address string) nodesAnswer {
	a := nodesAnswer{address: address}
	a.err = f.channels.Call(ctx, address, func(c *control.Channel) (err error) {
		a.encrypted = c.Encrypted()
		a.NodesResponse, err = proto.NewStoreClient(c).Nodes(ctx, &proto.NodesRequest{})
		return err
	})
	_, called := status.FromError(a.err)
	if called && a.err != nil {
		a.err = fmt.Errorf("ask %s: %w", address, control.PlainError(a.err))
	}
	return a
}

// hasLease reports whether a node that has refused the client has a lease. Only then does its refusal count. A node without one
// may be too new for the cluster, which will never let it join.
func (f *mapFollower) hasLease(ctx context.Context, address string) bool {
	return f.askNodes(ctx, address).GetLeased()
}

// fetchView is fetchMap for a client that is out of range. It returns an error if no node of the cluster has answered.
func (f *mapFollower) fetchView(ctx context.Context) error {
	known := f.router.current.Load().stable
	var own, foreign *nodesAnswer
	var failures []error
	askInTurn(ctx, f.pickAmong(known.addresses), refreshStagger, f.askNodes, func(a nodesAnswer) bool {
		isSeed := slices.Contains(f.seeds, a.address)
		switch {
		case a.err != nil:
			failures = append(failures, a.err)
			return false
		case known.cluster != 0 && a.GetCluster() != known.cluster:
			if isSeed && a.GetLeased() {
				foreign = &a
			}
		case own == nil || a.GetLeased():
			own = &a
		}
		if isSeed {
			f.advertised[a.address] = a.GetAddress()
		}
		return own != nil && own.GetLeased()
	})
	switch {
	case own != nil && f.router.current.Load().showsRollback(own):
		f.failStableCalls(errRolledBack)
		return nil
	case own != nil:
		f.adoptView(ctx, own)
		return nil
	case foreign == nil:
	case len(known.nodes) == 1 && !known.nodes[0].GetDurable():
		// A single node that restarts without a data folder is expected to be empty.
		f.adoptView(ctx, foreign)
	case known.gone == nil && f.hasEnded(known):
		f.failStableCalls(errNewCluster)
	}
	return errors.Join(failures...)
}

// failStableCalls has all calls of a client that is out of range fail with an error, until a later view replaces this one.
func (f *mapFollower) failStableCalls(gone error) {
	ended := *f.router.current.Load().stable
	ended.gone = gone
	f.publishView(&ended)
}

// adoptView follows a node's answer, and ends the fallback if the client is in range again.
func (f *mapFollower) adoptView(ctx context.Context, a *nodesAnswer) {
	next := *f.router.current.Load().stable
	next.path = nodeconn.Path{Address: a.address, Checked: a.GetLimited(), Encrypted: a.encrypted}
	// A node without a lease may know less than the client does.
	if a.GetLeased() || next.cluster == 0 {
		next.cluster, next.nodes, next.addresses, next.gone = a.GetCluster(), a.GetNodes(), nil, nil
		var down []string
		for _, node := range next.nodes {
			if node.GetUp() {
				next.addresses = append(next.addresses, f.aliasOf(node.GetAddress()))
			} else {
				down = append(down, f.aliasOf(node.GetAddress()))
			}
		}
		// A node that has been restarted has the address of a member that is down.
		f.fallback.links.closeTo(slices.DeleteFunc(down, func(address string) bool { return slices.Contains(next.addresses, address) }))
	}
	isOnlyFolder := next.onlyFolder() == a.GetFolder()
	if isOnlyFolder {
		next.incarnation = clustermap.NodeID(a.GetIncarnation())
	}
	f.publishView(&next)
	if isOnlyFolder {
		f.router.current.Load().rollback.noteSaved(a.GetSavedChanges())
	}
	if a.GetLeased() && f.rejoinRange(ctx, a.address, next.cluster) {
		f.publishView(nil)
	}
}

// aliasOf returns the seed at which the node with an advertised address was reached, or else that address.
func (f *mapFollower) aliasOf(advertised string) string {
	for _, seed := range f.seeds {
		if f.advertised[seed] == advertised {
			return seed
		}
	}
	return advertised
}

// rejoinRange follows the map of the node at address, if that node gives it out. It reports whether every member accepts the
// client, and a session with that node works.
func (f *mapFollower) rejoinRange(ctx context.Context, address string, cluster uint64) bool {
	known, req := f.router.current.Load().m, control.NewMapRequest(0, 0)
	if known != nil && known.Cluster == cluster {
		req.Cluster, req.Version = known.Cluster, known.Version
	} else {
		known = nil
	}
	a, err := control.CallOver(ctx, &f.channels, address, proto.NodeClient.Map, req)
	if err != nil || !a.GetLeased() || a.GetCluster() != cluster {
		return false
	}
	// The node may have been restarted just now. The next refresh judges it.
	if f.router.current.Load().isUnjudged(a) {
		return false
	}
	id := clustermap.NodeID(a.GetIncarnation())
	if slices.Contains(f.seeds, address) {
		f.aliases[id] = address
	}
	if len(a.GetMap()) > 0 && f.adopt(known, a.GetMap()) != nil {
		return false
	}
	current := f.router.current.Load()
	if current.nodes[id] == nil || mismatchOf(current.m) != nil {
		return false
	}
	err = onNode(ctx, current.nodes[id], func(s *nodeconn.Session) error {
		f.homePath.Store(new(s.Path))
		return nil
	})
	return err == nil
}

// describe returns the path of a client that has this view.
func (v *stableView) describe() Path {
	p := Path(v.path)
	p.Name, p.Skipped = "grpc", []string{"the private protocol, for the stable gRPC calls: " + v.mismatch.Error()}
	return p
}
