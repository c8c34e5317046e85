package monitor

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// Metrics is a node's [prometheus.Collector]. It reads the node's state at each scrape, and asks no other node.
type Metrics struct {
	ClusterName string
	MaxSessions int
	Counters    *Counters
	Status      func() *proto.NodeStatus
	// Map returns nil until the node has joined a cluster.
	Map func() *clustermap.Map
	// TensorStoreCalls returns the number of calls of stock TensorStore that are under way.
	TensorStoreCalls func() int64
}

// Describe names nothing, since some metrics come and go with the map.
func (*Metrics) Describe(chan<- *prometheus.Desc) {}

// Collect sends every metric.
func (c *Metrics) Collect(out chan<- prometheus.Metric) {
	s, to := c.Status(), sink(out)
	c.collectWork(to, s)
	collectMemory(to, s)
	if s.GetDisk() != nil {
		collectDisk(to, s.GetDisk())
	}
	if m := c.Map(); m != nil {
		collectCluster(to, m, s)
	}
}

// sink takes the metrics of one scrape.
type sink chan<- prometheus.Metric

// send sends one metric. labels has names and values in turn.
func (s sink) send(kind prometheus.ValueType, name, help string, value float64, labels ...string) {
	set := prometheus.Labels{}
	for i := 0; i < len(labels); i += 2 {
		set[labels[i]] = labels[i+1]
	}
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc("remotedram_"+name, help, nil, set), kind, value)
}

func (s sink) gauge(name, help string, value uint64, labels ...string) {
	s.send(prometheus.GaugeValue, name, help, float64(value), labels...)
}

func (s sink) counter(name, help string, value uint64, labels ...string) {
	s.send(prometheus.CounterValue, name+"_total", help, float64(value), labels...)
}

// flag sends a gauge that is 1 or 0.
func (s sink) flag(name, help string, set bool) {
	var value uint64
	if set {
		value = 1
	}
	s.gauge(name, help, value)
}

// collectWork sends the node's role, its callers, and the counts of what it has done.
func (c *Metrics) collectWork(to sink, s *proto.NodeStatus) {
	to.gauge("info", "Always 1.", 1, "version", parse.Quote(s.GetVersion()), "cluster_name", c.ClusterName, "zone", s.GetZone())
	to.flag("leased", "Whether the node has a lease from a quorum, and so serves.", s.GetLeased())
	to.flag("leader", "Whether the node leads Raft.", s.GetLeader())
	to.gauge("keys", "Keys on the node, backups included.", s.GetKeys())
	to.gauge("unindexed_keys", "Keys that the index had no room for, so that their gets need the node.", s.GetUnindexedKeys())
	to.gauge("sessions", "Open sessions, other nodes' included.", uint64(s.GetSessions()))
	to.gauge("max_sessions", "The limit of clients' sessions.", uint64(c.MaxSessions))
	to.counter("stable_calls", "Calls of the stable gRPC service, to which clients of a distant release fall back.", c.Counters.StableCalls.Load())
	to.gauge("tensorstore_streams", "Calls of stock TensorStore under way.", uint64(c.TensorStoreCalls()))
	to.counter("reads", "Gets by request. A node never sees one-sided ones.", c.Counters.Reads.Load())
	to.counter("writes", "Puts and deletes that came to the node as a primary.", c.Counters.Writes.Load())
	to.counter("written_bytes", "Bytes of those puts.", c.Counters.WrittenBytes.Load())
	to.counter("copied_bytes", "Bytes sent to nodes that were catching up.", s.GetCopiedBytes())
	to.counter("evicted_keys", "Keys evicted, as a primary.", s.GetEvictedKeys())
	to.counter("expired_keys", "Keys expired, as a primary.", s.GetExpiredKeys())
	for r, label := range reasonLabels {
		to.counter("refusals", "Calls refused, for their credentials or past a limit.", c.Counters.refusals[r].Load(), "reason", label)
	}
	to.flag("reload_failed", "Whether the last reload of tokens and certificates failed.", c.Counters.ReloadFailed.Load())
	if end := s.GetCertificateExpires(); end != 0 {
		to.gauge("certificate_expiry_timestamp_seconds", "When the node's certificate expires.", uint64(end))
	}
}

func collectMemory(to sink, s *proto.NodeStatus) {
	memory, pool := s.GetMemory(), s.GetPool()
	to.gauge("memory_bytes", "Memory for values, keys and index.", memory.GetTotalBytes())
	to.gauge("memory_used_bytes", "What records and the index take of it.", pool.GetUsedBytes()+memory.GetIndexBytes())
	to.gauge("memory_huge_page_bytes", "What is on huge pages of it.", memory.GetHugePageBytes())
	to.flag("memory_pinned", "Whether it is pinned.", memory.GetPinned())
	to.gauge("held_bytes", "Memory in views, streams and reservations.", pool.GetHeldBytes())
	to.gauge("quarantined_bytes", "Memory held by ended sessions whose clients are not fenced.", pool.GetQuarantinedBytes())
	to.gauge("staged_bytes", "Pieces that writers have stored and not yet committed, as a primary.", s.GetStagedBytes())
	to.gauge("retained_bytes", "Pieces of replaced values and dropped versions that readers have open, as a primary.", s.GetRetainedBytes())
	to.counter("compacted_bytes", "Bytes moved to gather free memory.", pool.GetMovedBytes())
}

func collectDisk(to sink, disk *proto.DiskStatus) {
	to.gauge("disk_bytes", "What the data folder may hold.", disk.GetLimitBytes())
	to.gauge("disk_used_bytes", "What the node's keys take of it.", disk.GetUsedBytes())
	to.gauge("disk_cold_keys", "Keys that are not in memory.", disk.GetColdKeys())
	to.gauge("disk_pending_writes", "Writes and deletes on their way to the disk.", disk.GetPendingWrites())
	to.flag("disk_stuck", "Whether the disk holds up writes.", disk.GetProblem() != "")
	to.counter("disk_spilled_bytes", "Bytes that have left memory for the disk.", disk.GetSpilledBytes())
	to.counter("disk_loaded_bytes", "Bytes read back.", disk.GetLoadedBytes())
	to.counter("disk_damaged_reads", "Reads that found damage.", disk.GetDamagedReads())
}

// collectCluster sends what the node's own map says about the cluster, and the node's use of each policy's prefix.
func collectCluster(to sink, m *clustermap.Map, s *proto.NodeStatus) {
	var down uint64
	nodes := map[clustermap.NodeID]*proto.NodeStatus{}
	for _, member := range m.Members {
		nodes[member.ID] = new(proto.NodeStatus)
		if stopped := member.Leaving && !m.HasPartitionsOn(member.ID); member.Down && !stopped {
			down++
		}
	}
	c := new(proto.ClusterStatus)
	countPartitions(m, c, nodes)
	to.gauge("cluster_protocol", "The active version of the protocol, by this node's map.", uint64(m.Protocol))
	to.gauge("cluster_nodes", "Members of the cluster, by this node's map.", uint64(len(m.Members)))
	to.gauge("cluster_down_nodes", "Those of them that are down, and did not stop in good order.", down)
	to.gauge("cluster_lost_partitions", "Partitions with no replica that is up.", uint64(c.GetLostPartitions()))
	to.gauge("lost_keys", "Keys of this node's primaries whose latest writes are lost.", s.GetLostKeys())
	to.gauge("cluster_under_replicated_partitions", "Partitions that lack some replicas.", uint64(c.GetUnderReplicatedPartitions()))
	to.gauge("cluster_moving_partitions", "Partitions on their way between nodes.", uint64(c.GetMovingPartitions()))
	for _, p := range sumUses(m, []*proto.NodeStatus{s}) {
		to.gauge("prefix_keys", "Keys under a policy's prefix that the node is the primary of.", p.GetUse().GetKeys(), "prefix", p.GetPrefix())
		to.gauge("prefix_bytes", "Their bytes.", p.GetUse().GetBytes(), "prefix", p.GetPrefix())
		collectBlocks(to, p.GetPrefix(), p.GetUse())
		collectBacking(to, p.GetPrefix(), p.GetUse())
		if p.GetQuotaBytes() > 0 {
			to.gauge("prefix_quota_bytes", "The prefix's quota, for the whole cluster.", uint64(p.GetQuotaBytes()), "prefix", p.GetPrefix())
		}
	}
}

// collectBlocks sends what the KV caches under one policy have reported to this node.
func collectBlocks(to sink, prefix string, use *proto.PrefixUse) {
	to.counter("block_hits", "Blocks that KV caches have loaded, as reported to this node.", use.GetBlockHits(), "prefix", prefix)
	to.counter("block_misses", "Blocks that they have asked for in vain.", use.GetBlockMisses(), "prefix", prefix)
	to.counter("block_loaded_bytes", "Bytes that they have loaded.", use.GetBlockLoadedBytes(), "prefix", prefix)
	to.counter("block_stored_bytes", "Bytes that they have stored.", use.GetBlockStoredBytes(), "prefix", prefix)
}

// collectBacking sends the state of the node's keys under one prefix, and its traffic with that prefix's bucket. Without one, all are 0.
func collectBacking(to sink, prefix string, use *proto.PrefixUse) {
	to.gauge("dirty_keys", "Keys whose latest writes their bucket lacks, as a primary.", use.GetDirtyKeys(), "prefix", prefix)
	to.gauge("dirty_bytes", "The bytes of their values.", use.GetDirtyBytes(), "prefix", prefix)
	to.gauge("stuck_keys", "Those of them that the bucket keeps refusing.", use.GetStuckKeys(), "prefix", prefix)
	to.counter("fetched_keys", "Objects read from the bucket.", use.GetFetchedKeys(), "prefix", prefix)
	to.counter("fetched_bytes", "Their bytes.", use.GetFetchedBytes(), "prefix", prefix)
	to.counter("written_back_keys", "Writes and deletes that the bucket has been given.", use.GetWrittenBackKeys(), "prefix", prefix)
	to.counter("written_back_bytes", "Their bytes.", use.GetWrittenBackBytes(), "prefix", prefix)
}
