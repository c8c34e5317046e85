package server

import (
	"context"
	"runtime/metrics"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/internal/version"
	"github.com/remotedram/remotedram/proto"
)

func (v service) Status(context.Context, *proto.StatusRequest) (*proto.StatusResponse, error) {
	return &proto.StatusResponse{Nodes: []*proto.NodeStatus{v.node.status()}}, nil
}

func (n *Node) status() *proto.NodeStatus {
	paths := []string{"shm", "grpc"}
	if ucx.Built {
		paths = slices.Insert(paths, 1, "ucx")
	}
	n.mu.Lock()
	sessions := len(n.sessions)
	n.mu.Unlock()
	heap := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	metrics.Read(heap)
	stats, space := n.engine.Stats(), n.space.Stats
	return &proto.NodeStatus{
		Address:       n.Addr(),
		Version:       version.String(),
		Incarnation:   n.incarnation(),
		UptimeSeconds: uint64(time.Since(n.started).Seconds()),
		Keys:          stats.Keys,
		UnindexedKeys: stats.Unindexed,
		Paths:         paths,
		RdmaDevices:   n.ucx.Devices(),
		Sessions:      uint32(sessions),
		Memory: &proto.MemoryStatus{
			TotalBytes:    uint64(n.config.Memory),
			IndexBytes:    stats.IndexBytes,
			HugePageBytes: space.HugeBytes,
			Regions:       uint32(max(n.ucx.Regions(), 1)),
			Pinned:        space.PinError == nil,
			Numa:          space.NUMA.String(),
			HeapBytes:     heap[0].Value.Uint64(),
		},
		Pool: &proto.PoolStatus{
			CapacityBytes:    stats.Pool.Capacity,
			UsedBytes:        stats.Pool.Used,
			PayloadBytes:     stats.PayloadBytes,
			HeldBytes:        stats.Pool.Held,
			QuarantinedBytes: uint64(n.quarantined.Load()),
			Compactions:      stats.Pool.Compactions,
			MovedBytes:       stats.Pool.Moved,
		},
	}
}
