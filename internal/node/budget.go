package node

import (
	"fmt"
	"math"
	"os"
	"sync"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/kvstore"
)

// A process has only so many descriptors, and may have only so much memory beside the node's space. If clients
// took the last of either, the disk and replication would stop for everyone. So the node divides both in this order:
//
//  1. What the process already uses when the node starts, and what the disk may come to need.
//  2. The [lobby], for connections whose purpose is not known yet, and for short calls such as status.
//  3. Other nodes, by how many there are now.
//  4. Clients, who get the rest.
//
// Only clients are ever refused. A session is admitted if the most expensive path would fit, because its client
// chooses a path afterwards. Once it has one, it is charged only for that.

// cost is an amount of both resources.
type cost struct{ descriptors, bytes int64 }

func (c cost) plus(other cost) cost {
	return cost{c.descriptors + other.descriptors, c.bytes + other.bytes}
}

func (c cost) minus(other cost) cost { return c.plus(other.times(-1)) }
func (c cost) times(n int64) cost    { return cost{c.descriptors * n, c.bytes * n} }

// A session's cost includes its gRPC connection, and buffers that are in full use.
var (
	grpcCost = cost{1, 6 << 20}
	shmCost  = cost{4, 3 << 20}
	ucxCost  = cost{9, 16 << 20}
	// rdmaPortCost is an estimate of what a UCX worker adds for each RDMA port.
	rdmaPortCost = cost{4, 4 << 20}

	// diskCost has Pebble's 512 tables, 64 readers and 8 writers of large values, and the folder's logs and
	// locks. Its memory is Pebble's cache, memtables and compactions, and the queue of writes.
	diskCost = cost{512 + 64 + 8 + 24, 96 << 20}
	// peerStreams is the gRPC, Raft and gossip connections with one other node, in both directions.
	peerStreams = cost{10, 2 << 20}
	// ownCost is for files that are open for a moment, and for what UCX shares among sessions.
	ownCost = cost{16, 0}
)

const (
	// unlimited stands for no limit, and is small enough to calculate with.
	unlimited = math.MaxInt64 / 8
	// minSessions is how many clients a node serves however low its limits are.
	minSessions = 4
	minLobby    = 16
)

// budget divides the process's limits. It does not change once the node has started.
type budget struct {
	// shared is what other nodes and clients have between them.
	shared cost
	lobby  int
	// ucx is the cost of a session on UCX, and dearest that on the most expensive path that the node offers.
	ucx, dearest cost
	// perNode is set aside for each node of the cluster.
	perNode cost

	maxDescriptors int64
	// memoryLimit names the limit that leaves the least memory, if there is any.
	memoryLimit string
}

// divideLimits sets the budget up. It needs the node's space and its UCX host, and must precede its sessions.
func (n *Node) divideLimits() {
	n.budget = n.newBudget()
	n.lobby = newLobby(n.budget.lobby)
	n.warnOfLowLimits()
}

func (n *Node) newBudget() *budget {
	b := &budget{ucx: ucxCost.plus(rdmaPortCost.times(int64(len(n.ucx.Devices()))))}
	switch {
	case n.config.RequireEncryption:
		b.dearest = grpcCost
	case len(n.ucx.Modes()) == 0:
		b.dearest = cost{shmCost.descriptors, grpcCost.bytes}
	default:
		b.dearest = b.ucx
	}
	// Two nodes each have sessions with the other for replication, and for the calls of stock TensorStore.
	b.perNode = peerStreams.plus(b.dearest.times(4 * int64(max(n.config.UCX.Workers, 1))))

	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // The arguments are right.
	b.maxDescriptors = int64(min(files.Cur, unlimited))
	open, _ := os.ReadDir("/proc/self/fd") // Without /proc, ownCost has to cover them.
	free := cost{b.maxDescriptors - int64(len(open)), unlimited}
	spare, limit := n.space.Spare()
	if limit != "" {
		free.bytes, b.memoryLimit = spare, limit
	}
	free = free.minus(ownCost)
	if n.config.Store.Dir != "" {
		free = free.minus(diskCost)
	}
	b.lobby = int(max(free.descriptors/4, minLobby))
	b.shared = free.minus(cost{descriptors: int64(b.lobby)})
	return b
}

// forClients returns the clients' share in a cluster of so many nodes. There is always room for one more node to join.
// Nodes seldom use all of their share at once, so in a large cluster it stops at three quarters.
func (b *budget) forClients(nodes int) cost {
	peers, least := b.perNode.times(int64(nodes)+1), b.dearest.times(minSessions)
	return cost{
		max(b.shared.descriptors-peers.descriptors, b.shared.descriptors/4, least.descriptors),
		max(b.shared.bytes-peers.bytes, b.shared.bytes/4, least.bytes),
	}
}

// check returns an error that names the limit, unless clients may use so much in a cluster of so many nodes.
func (b *budget) check(use cost, nodes int) error {
	switch share := b.forClients(nodes); {
	case use.descriptors > share.descriptors:
		return fmt.Errorf("%w: its clients have used their %d of its limit of %d descriptors, and the rest are for its disk and other nodes; raise the node's `ulimit -n`",
			kvstore.ErrFull, share.descriptors, b.maxDescriptors)
	case use.bytes > share.bytes:
		return fmt.Errorf("%w: its clients' sessions have used the %s of memory that %s leaves them; raise that limit, or lower the node's --memory",
			kvstore.ErrFull, humanize.IBytes(uint64(share.bytes)), b.memoryLimit)
	default:
		return nil
	}
}

func (b *budget) costOf(link transport.Link) cost {
	switch link.(type) {
	case *grpcpath.Link:
		return grpcCost
	case *shm.Link:
		return shmCost
	default:
		return b.ucx
	}
}

// warnOfLowLimits says so if even the few sessions that are always allowed take from what is set aside.
func (n *Node) warnOfLowLimits() {
	b := n.budget
	short := b.dearest.times(minSessions).minus(b.shared)
	if short.descriptors > 0 {
		n.config.Logger.Warn("the limit of descriptors is too low to set enough aside, so few clients are served; raise `ulimit -n`",
			"limit", b.maxDescriptors, "short_by", short.descriptors)
	}
	if short.bytes > 0 {
		n.config.Logger.Warn("little memory is left beside --memory, so few clients are served",
			"limit", b.memoryLimit, "short_by", humanize.IBytes(uint64(short.bytes)))
	}
}

// clusterSize returns how many nodes there are, or are expected.
func (n *Node) clusterSize() int {
	m := n.replicator.Map()
	if m == nil {
		return max(n.config.Membership.Expect, len(n.config.Membership.Join), 1)
	}
	return max(n.config.Membership.Expect, len(m.Members))
}

// account is what clients use of their share. It is safe for concurrent use.
type account struct {
	mu   sync.Mutex
	used cost
}

// charge adds c to what clients use, unless that would pass their share. The refund may be repeated.
func (n *Node) charge(c cost) (refund func(), err error) {
	nodes := n.clusterSize()
	a := &n.clients
	a.mu.Lock()
	defer a.mu.Unlock()
	err = n.budget.check(a.used.plus(c), nodes)
	if err != nil {
		return nil, err
	}
	return a.addLocked(c), nil
}

// add is for a cost that an earlier charge has made room for.
func (a *account) add(c cost) (refund func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.addLocked(c)
}

func (a *account) addLocked(c cost) (refund func()) {
	a.used = a.used.plus(c)
	return sync.OnceFunc(func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.used = a.used.minus(c)
	})
}
