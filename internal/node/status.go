package node

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"runtime/metrics"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/base/version"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
)

const (
	// A node waits statusTimeout for the others' statuses, and statusTimePerNode longer for each, since it must connect to them all.
	statusTimeout, statusTimePerNode = time.Second, 4 * time.Millisecond
	// These bound the lists in a status, so that it fits in a message.
	maxLostKeyNames, maxHolders = 1000, 16
)

// Status describes this node and, unless the caller asks for that alone, the other nodes and the cluster's health.
func (v service) Status(ctx context.Context, req *proto.StatusRequest) (*proto.StatusResponse, error) {
	n := v.node
	m, response := n.replicator.Map(), &proto.StatusResponse{Nodes: []*proto.NodeStatus{n.status()}}
	if !req.GetAlone() && m != nil {
		response.Nodes = append(response.Nodes, v.askOthers(ctx, m)...)
	}
	isAdmin, namesLeft := callOf(ctx).grant.HasEverywhere(auth.Admin) == nil, maxLostKeyNames
	for _, node := range response.GetNodes() {
		if !isAdmin {
			// Only an admin of every key may see the names of keys and of other clients.
			node.Holders, node.LostKeyNames = nil, nil
			for _, use := range node.GetUses() {
				use.WriteBackError = ""
			}
		}
		node.LostKeyNames = node.GetLostKeyNames()[:min(len(node.GetLostKeyNames()), namesLeft)]
		namesLeft -= len(node.GetLostKeyNames())
	}
	switch {
	case req.GetAlone():
	case m == nil:
		response.Cluster = v.formingStatus()
	default:
		response.Cluster = monitor.Assess(m, response.GetNodes(), n.member.Refusals())
	}
	return response, nil
}

// formingStatus says why the node is not in a cluster yet.
func (v service) formingStatus() *proto.ClusterStatus {
	n, peers := v.node, v.node.member.Peers()
	problem := fmt.Sprintf("this node knows %d others, and waits for a cluster to join", len(peers))
	if obstacle := n.member.WaitReason(); obstacle != "" {
		problem = obstacle
	} else if slices.ContainsFunc(peers, func(other *peer.Identity) bool { return other.GetCluster() != 0 }) {
		problem = "this node has found its cluster, which has not taken it in; ask a member for its status"
	} else if n.config.Membership.Expect > 0 {
		problem = fmt.Sprintf("%d of the %d nodes that start the cluster are here", len(peers)+1, n.config.Membership.Expect)
	}
	return &proto.ClusterStatus{Name: n.config.Membership.Name, Health: "forming", Problems: append(n.member.Refusals(), problem)}
}

// askOthers returns a status for each other member, with only its name if it does not answer.
func (v service) askOthers(ctx context.Context, m *clustermap.Map) []*proto.NodeStatus {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout+time.Duration(len(m.Members))*statusTimePerNode)
	defer cancel()
	others := slices.DeleteFunc(slices.Clone(m.Members), func(member clustermap.Member) bool { return member.ID == v.node.id() })
	nodes := make([]*proto.NodeStatus, len(others))
	parallel.Each(len(others), func(i int) {
		member := others[i]
		nodes[i] = &proto.NodeStatus{Address: member.Address, Incarnation: member.ID.String()}
		if member.Down {
			return
		}
		answer, _ := control.Call(ctx, member.Address, proto.NodeClient.Status, &proto.StatusRequest{Alone: true})
		if len(answer.GetNodes()) == 1 && answer.GetNodes()[0].GetIncarnation() == member.ID.String() {
			nodes[i] = answer.GetNodes()[0]
		}
	})
	return nodes
}

// status describes this node. It asks no other.
func (n *Node) status() *proto.NodeStatus {
	paths := []string{"shm", "tcp", "grpc"}
	if n.config.RequireEncryption {
		paths = paths[1:]
	} else if ucx.Built {
		paths = slices.Insert(paths, 1, "ucx")
	}
	// Only the first holders are shown, so quarantined sessions come first, and then those with the most memory.
	sessions, live, quarantined := n.sessions.status()
	live = append(live, n.guard.holders()...)
	largestFirst := func(a, b *proto.Holder) int { return cmp.Compare(b.GetHeldBytes(), a.GetHeldBytes()) }
	slices.SortFunc(live, largestFirst)
	slices.SortFunc(quarantined, largestFirst)
	holders := slices.Concat(quarantined, live)
	heap := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	metrics.Read(heap)
	stats, space, nics := n.store.Stats(), n.space, n.ucx.NICs()
	var devices []string
	for _, nic := range nics {
		devices = append(devices, nic.GetName())
	}
	status := &proto.NodeStatus{
		Address:       n.Addr(),
		Version:       version.String(),
		ProtocolMin:   uint32(compat.Min),
		ProtocolMax:   uint32(compat.Max),
		Incarnation:   n.id().String(),
		UptimeSeconds: uint64(time.Since(n.started).Seconds()),
		Keys:          stats.Keys,
		UnindexedKeys: stats.Memory.Unindexed,
		Paths:         paths,
		RdmaDevices:   devices,
		Nics:          ucx.MergeNICs(nics, n.peers.dialer.NICs()),
		Sessions:      uint32(sessions),
		State:         "joining",
		Zone:          n.config.Membership.Zone,
		Leader:        n.member.IsLeader(),
		Leased:        n.replicator.LeaseLeft() > 0,
		Disk:          stats.Disk,
		EvictedKeys:   n.replicator.Evictor.Evicted(),
		ExpiredKeys:   n.replicator.Evictor.Expired(),
		CopiedBytes:   n.peers.copied.Load(),
		PeerPaths:     n.peers.paths(),
		Holders:       holders[:min(len(holders), maxHolders)],
		ClockMillis:   time.Now().UnixMilli(),
		NeedsToken:    n.config.Keyring.HasTokens(),
		Rates:         n.counters.Rates.Load(),
		Memory: &proto.MemoryStatus{
			TotalBytes:    uint64(n.config.Memory),
			IndexBytes:    stats.Memory.IndexBytes,
			HugePageBytes: space.HugeBytes,
			Regions:       uint32(max(n.ucx.Regions(), 1)),
			Pinned:        space.PinError == nil,
			Numa:          space.NUMA.String(),
			HeapBytes:     heap[0].Value.Uint64(),
		},
		Pool: &proto.PoolStatus{
			CapacityBytes:    stats.Memory.Pool.Capacity,
			UsedBytes:        stats.Memory.Pool.Used,
			PayloadBytes:     stats.Memory.PayloadBytes,
			HeldBytes:        stats.Memory.Pool.Pinned,
			QuarantinedBytes: uint64(n.sessions.quarantinedBytes.Load()),
			Compactions:      stats.Memory.Pool.Compactions,
			MovedBytes:       stats.Memory.Pool.Moved,
		},
	}
	m := n.replicator.Map()
	if m != nil {
		status.MapVersion = m.Version
	}
	lost, names := n.replicator.LostKeys.List(maxLostKeyNames)
	status.LostKeys = uint64(lost)
	for _, name := range names {
		status.LostKeyNames = append(status.LostKeyNames, []byte(hidden.Owner(name)))
	}
	status.LostKeyNames = slices.CompactFunc(status.GetLostKeyNames(), bytes.Equal)
	status.StagedBytes, status.RetainedBytes = n.gateway.Uncommitted()
	if n.config.Keyring.HasTLS() {
		status.CertificateExpires = n.config.Keyring.Expires().Unix()
	}
	for _, use := range n.store.Counts().PrefixUsage() {
		blocks := n.counters.Blocks.Of(use.Prefix)
		backing := n.replicator.Backing.Use(use.Prefix)
		var stuckOn string
		if backing.StuckOn != nil {
			stuckOn = parse.Quote(backing.StuckOn.Error())
		}
		status.Uses = append(status.Uses, &proto.PrefixUse{
			DirtyKeys: backing.DirtyKeys, DirtyBytes: backing.DirtyBytes, StuckKeys: backing.StuckKeys, WriteBackError: stuckOn,
			FetchedKeys: backing.FetchedKeys, FetchedBytes: backing.FetchedBytes,
			WrittenBackKeys: backing.WrittenBackKeys, WrittenBackBytes: backing.WrittenBackBytes,
			Prefix: []byte(use.Prefix), Keys: uint64(use.Keys - use.Hidden), Bytes: uint64(use.Bytes), Counting: !use.Counted,
			BlockHits: blocks.Hits, BlockMisses: blocks.Misses, BlockLoadedBytes: blocks.LoadedBytes, BlockStoredBytes: blocks.StoredBytes,
		})
		status.PrimaryKeys = status.GetUses()[0].GetKeys() // The first prefix is the empty one.
	}
	return status
}
