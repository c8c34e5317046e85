// Package keyvalue serves the stable gRPC service of proto/store.proto on a node's port. It turns each call into calls of a
// [client.Client], so any node can serve every key.
//
// The package keeps these invariants:
//
//   - A put is committed only after its last request, so a broken stream never stores part of a value.
//   - A node that has no lease, or is not of the caller's cluster, refuses a call before it has any effect.
//   - It keeps nothing between calls, so a caller may send each call to another node.
//
// It has no locks.
package keyvalue

import (
	"context"
	"fmt"
	"strings"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/gateway/access"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// Node is the node that the service runs on.
type Node interface {
	// Address returns the advertised address.
	Address() string
	// Map returns nil until the node has joined a cluster.
	Map() *clustermap.Map
	// Leased reports whether the node has a lease from a quorum.
	Leased() bool
	// Incarnation identifies the node's process.
	Incarnation() clustermap.NodeID
	// Folder returns the identity of the data folder, or 0. It also returns how many changes the folder had saved when the node
	// started, and how many it has saved by now.
	Folder() (id, resumedChanges, savedChanges uint64)
}

type service struct {
	proto.UnimplementedStoreServer
	cluster access.Cluster
	node    Node
}

// NewService returns the service. Its server must have checked each caller's token, and the role that the call needs.
func NewService(cluster access.Cluster, node Node) proto.StoreServer {
	return &service{cluster: cluster, node: node}
}

var (
	errNoLease      = fmt.Errorf("%w: the node has not joined a cluster, has left it, or is cut off from its quorum", kvstore.ErrUnavailable)
	errOtherCluster = fmt.Errorf("%w: the node belongs to another cluster", kvstore.ErrUnavailable)
)

// checkNode refuses a call that another node should serve. cluster is that of the request.
func (s *service) checkNode(cluster uint64) error {
	m := s.node.Map()
	if m == nil || !s.node.Leased() {
		return errNoLease
	}
	if cluster != 0 && cluster != m.Cluster {
		return errOtherCluster
	}
	return nil
}

// keyRequest is a request that concerns one key.
type keyRequest interface {
	GetCluster() uint64
	GetKey() []byte
}

// clientFor returns the client if this node may serve a request, and the caller has a role for its key.
func (s *service) clientFor(ctx context.Context, role auth.Role, req keyRequest) (*client.Client, error) {
	if err := s.checkNode(req.GetCluster()); err != nil {
		return nil, err
	}
	return s.cluster.ClientForKey(ctx, role, string(req.GetKey()))
}

// statusOf returns the status for an error that describes no value.
func statusOf(err error) error { return stable.EncodeError(err, kvstore.Info{}) }

func (s *service) Nodes(ctx context.Context, _ *proto.NodesRequest) (*proto.NodesResponse, error) {
	response := &proto.NodesResponse{Address: s.node.Address(), Leased: s.node.Leased(), Limited: s.cluster.Callers.Grant(ctx).Limited()}
	response.Incarnation = uint64(s.node.Incarnation())
	response.Folder, response.ResumedChanges, response.SavedChanges = s.node.Folder()
	m := s.node.Map()
	if m != nil {
		response.Cluster, response.Nodes = m.Cluster, stable.EncodeMembers(m)
	}
	return response, nil
}

func (s *service) List(ctx context.Context, req *proto.ListRequest) (*proto.ListResponse, error) {
	if err := s.checkNode(req.GetCluster()); err != nil {
		return nil, statusOf(err)
	}
	q := stable.DecodeQuery(req)
	c, err := s.cluster.ClientForQuery(ctx, auth.ReadOnly, q)
	if err != nil {
		return nil, statusOf(err)
	}
	page, err := c.List(ctx, q)
	return stable.EncodePage(page), statusOf(err)
}

// Flush leaves it to the caller to find out whether a crash has lost its writes. The node's client has the writes of all
// callers, so it cannot tell.
func (s *service) Flush(ctx context.Context, req *proto.FlushRequest) (*proto.FlushResponse, error) {
	if err := s.checkNode(req.GetCluster()); err != nil {
		return nil, statusOf(err)
	}
	prefixes := s.flushedPrefixes(ctx, string(req.GetPrefix()))
	c, err := s.cluster.Connect(ctx)
	if err != nil {
		return nil, statusOf(err)
	}
	lastLoss, err := c.Nodes().Flush(ctx, prefixes...)
	return &proto.FlushResponse{LastLossVersion: lastLoss}, statusOf(err)
}

// flushedPrefixes cuts a flush's prefix down to the keys that the caller may use. The caller must not wait for the buckets of
// other keys, nor learn their names from an error.
func (s *service) flushedPrefixes(ctx context.Context, prefix string) (within []string) {
	grant := s.cluster.Callers.Grant(ctx)
	if grant.May(auth.ReadWrite, prefix) == nil {
		return []string{prefix}
	}
	for _, granted := range grant.Prefixes {
		if strings.HasPrefix(granted, prefix) {
			within = append(within, granted)
		}
	}
	return within
}

func (s *service) Wait(ctx context.Context, req *proto.WaitRequest) (*proto.Info, error) {
	c, err := s.clientFor(ctx, auth.ReadOnly, req)
	if err != nil {
		return nil, statusOf(err)
	}
	info, err := c.Wait(ctx, string(req.GetKey()), stable.DecodeGeneration(req.GetSeen()))
	return stable.EncodeInfo(info), statusOf(err)
}
