package node

import (
	"fmt"
	"math"
	"os"
	"sync"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/tcp"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// A process has only so many descriptors, and may have only so much memory beside the node's space. If clients
// took the last of either, the disk and replication would stop for everyone. So the node divides both in this order:
//
//  1. What the process already uses when the node starts, and what the disk and UCX's workers may come to need.
//  2. The [port.Lobby], for connections whose purpose is not known yet, and for short calls such as status.
//  3. Other nodes, by how many there are now.
//  4. Clients, who get the rest.
//
// Only clients are ever refused. A session is admitted if the most expensive path would fit, because its client
// chooses a path afterwards. Once it has one, it is charged only for that.

// cost is an amount of descriptors and of memory.
type cost struct{ descriptors, bytes int64 }

func (c cost) plus(other cost) cost {
	return cost{c.descriptors + other.descriptors, c.bytes + other.bytes}
}

func (c cost) minus(other cost) cost { return c.plus(other.times(-1)) }
func (c cost) times(n int64) cost    { return cost{c.descriptors * n, c.bytes * n} }

// A session's cost includes its gRPC connection, and buffers that are in full use.
var (
	grpcCost = cost{1, 6 << 20}
	tcpCost  = cost{2, 4 << 20}
	shmCost  = cost{4, 3 << 20}
	ucxCost  = cost{3, 3 << 20}
	// bulkConnCost is that of each bulk connection that a session on tcp adds.
	bulkConnCost = cost{1, 1 << 20}
	// railCost is an estimate of what a session on UCX adds for each RDMA port.
	railCost = cost{0, 256 << 10}
	// These are estimates for each of the UCX workers that sessions share, on an RDMA port and over TCP.
	workerCost    = cost{11, 32 << 20}
	tcpWorkerCost = cost{8, 5 << 20}

	// diskCost has Pebble's 512 tables, 64 readers and 8 writers of large values, and the folder's logs and
	// locks. Its memory is Pebble's cache, memtables and compactions, and the queue of writes.
	diskCost = cost{512 + 64 + 8 + 24, 96 << 20}
	// peerStreams is the gRPC, Raft and gossip connections with one other node, in both directions.
	peerStreams = cost{10, 2 << 20}
	// ownCost is for files that are open for a moment.
	ownCost = cost{16, 0}
)

const (
	// unlimited stands for no limit, and is small enough to calculate with.
	unlimited = math.MaxInt64 / 8
	// minSessions is how many clients a node serves however low its limits are.
	minSessions = 4
	minLobby    = 16
)

// budget divides the process's limits, and tracks what clients use of their part.
type budget struct {
	config     *Config
	clusterMap func() *clustermap.Map

	// shared is what other nodes and clients have between them.
	shared    cost
	lobbySize int
	// ucx is the cost of a session on UCX, and costliest that of one on the most expensive path that the node offers.
	ucx, costliest cost
	// perNode is set aside for each node of the cluster.
	perNode        cost
	maxDescriptors int64
	// memoryLimit names the limit that leaves the least memory, if there is any.
	memoryLimit string

	// mu guards used, which is what clients use. The fields above never change.
	mu   sync.Mutex
	used cost
}

// newBudget divides what the process has left. Call it once the node has its memory and its UCX host, and before any session.
func newBudget(config *Config, space *memory.Space, host *ucx.Host, clusterMap func() *clustermap.Map) *budget {
	ports := int64(len(host.NICs()))
	b := &budget{config: config, clusterMap: clusterMap, ucx: ucxCost.plus(railCost.times(ports))}
	b.costliest = cost{shmCost.descriptors, max(grpcCost.bytes, b.ucx.bytes)}
	if config.RequireEncryption {
		b.costliest = cost{tcpCost.descriptors, grpcCost.bytes}
	}
	// Two nodes each have sessions with the other for replication, and for the calls of stock TensorStore.
	onTCP := tcpCost.plus(bulkConnCost.times(tcp.MaxBulkConns))
	session := b.costliest.times(int64(max(config.UCX.Workers, 1)))
	b.perNode = peerStreams.plus(cost{max(session.descriptors, onTCP.descriptors), max(session.bytes, onTCP.bytes)}.times(4))

	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // It fails only for wrong arguments.
	b.maxDescriptors = int64(min(files.Cur, unlimited))
	open, _ := os.ReadDir("/proc/self/fd") // Without /proc, ownCost has to cover them.
	free := cost{b.maxDescriptors - int64(len(open)), unlimited}
	if spare, limit := space.Spare(); limit != "" {
		free.bytes, b.memoryLimit = spare, limit
	}
	// Each port has one worker by now. Others may follow, for callers and for the node's own sessions.
	workers := ports * int64(ucx.NodeWorkers()-1+max(config.UCX.Workers, 1))
	free = free.minus(ownCost).minus(workerCost.times(workers))
	if len(host.Modes()) > 0 {
		free = free.minus(tcpWorkerCost.times(int64(ucx.NodeWorkers())))
	}
	if config.Store.Dir != "" {
		free = free.minus(diskCost)
	}
	b.lobbySize = int(max(free.descriptors/4, minLobby))
	b.shared = free.minus(cost{descriptors: int64(b.lobbySize)})

	// Warn if even the few sessions that are always allowed would take from what is set aside.
	short := b.costliest.times(minSessions).minus(b.shared)
	if short.descriptors > 0 {
		config.Logger.Warn("the limit of descriptors is too low to set enough aside, so few clients are served; raise `ulimit -n`",
			"limit", b.maxDescriptors, "short_by", short.descriptors)
	}
	if short.bytes > 0 {
		config.Logger.Warn("little memory is left beside --memory, so few clients are served",
			"limit", b.memoryLimit, "short_by", humanize.IBytes(uint64(short.bytes)))
	}
	return b
}

// forClients returns the clients' part. The nodes' part allows for those that there are or are expected, and for one more to
// join. Nodes seldom use all of theirs at once, so in a large cluster it stops at three quarters of what is shared.
func (b *budget) forClients() cost {
	nodes := max(len(b.config.Membership.Join), 1)
	if m := b.clusterMap(); m != nil {
		nodes = len(m.Members)
	}
	nodes = max(nodes, b.config.Membership.Expect)
	peers, least := b.perNode.times(int64(nodes)+1), b.costliest.times(minSessions)
	return cost{
		max(b.shared.descriptors-peers.descriptors, b.shared.descriptors/4, least.descriptors),
		max(b.shared.bytes-peers.bytes, b.shared.bytes/4, least.bytes),
	}
}

// charge adds c to what clients use, or returns an error that names the limit that c would pass. The refund may be repeated.
func (b *budget) charge(c cost) (refund func(), err error) {
	limit := b.forClients()
	b.mu.Lock()
	defer b.mu.Unlock()
	switch use := b.used.plus(c); {
	case use.descriptors > limit.descriptors:
		return nil, fmt.Errorf("%w: its clients have used their %d of its limit of %d descriptors, and the rest are for its disk and "+
			"other nodes; raise the node's `ulimit -n`", kvstore.ErrFull, limit.descriptors, b.maxDescriptors)
	case use.bytes > limit.bytes:
		return nil, fmt.Errorf("%w: its clients' sessions have used the %s of memory that %s leaves them; raise that limit, or lower "+
			"the node's --memory", kvstore.ErrFull, humanize.IBytes(uint64(limit.bytes)), b.memoryLimit)
	default:
		return b.add(c), nil
	}
}

// chargeLink adds the cost of a session on the link's path. It checks no limit, because the session was admitted at the cost of
// the most expensive path.
func (b *budget) chargeLink(link transport.Link) (refund func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch link.(type) {
	case *grpcpath.Link:
		return b.add(grpcCost)
	case *tcp.Link:
		return b.add(tcpCost)
	case *shm.Link:
		return b.add(shmCost)
	default:
		return b.add(b.ucx)
	}
}

// chargeBulkConn adds the cost of a bulk connection, but only while clients use at most half of their part. A session works
// without one, so the rest is kept for new sessions.
func (b *budget) chargeBulkConn() (refund func(), err error) {
	limit := b.forClients()
	b.mu.Lock()
	defer b.mu.Unlock()
	if use := b.used.plus(bulkConnCost); use.descriptors > limit.descriptors/2 || use.bytes > limit.bytes/2 {
		return nil, kvstore.ErrFull
	}
	return b.add(bulkConnCost), nil
}

// add adds c to what clients use. It needs mu, and the refund takes mu.
func (b *budget) add(c cost) (refund func()) {
	b.used = b.used.plus(c)
	return sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.used = b.used.minus(c)
	})
}
