package kvcache

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// A near copy is an ordinary key of the cache. Its name has the block's key and generation, and then a number that makes it hash
// to a partition of this host's node. All clients of a host find the same number, and so share their copies.
//
// A load always looks the block itself up first, and a generation names one write for good. So a copy is read only while its block
// is there, and can have no other bytes. A copy is made from the block's own node, and not from the buffers of a load, which may
// overlap or be in use again. Nothing deletes a copy: it is evicted, or it expires.

const (
	// nearTTL is how long a copy lasts. A block that is still hot then is copied again.
	nearTTL = 5 * time.Minute
	// A cache copies at most 1/nearDivisor of its host's share of the room at once, and as much again in each nearTTL.
	nearDivisor = 8
	// recentLoads is how many blocks a cache remembers having loaded, and maxQueued how many may wait to be copied.
	recentLoads, maxQueued = 1 << 16, 1 << 12
	// triesPerPartition bounds the search for a copy's name. It fails about once in e^triesPerPartition times.
	triesPerPartition = 16
)

// nearCopies reads blocks from the nodes of this host, and copies hot blocks there. A block is hot once the cache loads it from
// another host for the second time.
type nearCopies struct {
	*access
	outages *outages
	// sharesMemory is [client.Nodes.SharesMemory]. A test, whose nodes are all on one host, replaces it.
	sharesMemory func(context.Context, clustermap.NodeID) (bool, error)
	// queue has the blocks that wait to be copied. One goroutine empties it.
	queue chan nearCopy

	// mu guards the rest.
	mu sync.Mutex
	// local has the nodes that share memory with the client, under the map of version localVersion.
	local        []clustermap.NodeID
	localVersion uint64
	// budget has the bytes that may be copied.
	budget *rate.Limiter
	// recent has the IDs of the blocks that were last loaded from other hosts. A block simply replaces another at its index.
	recent [recentLoads]block.ID
}

// nearCopy is a copy to be made, of one write of a block.
type nearCopy struct {
	from, to   string
	generation kvstore.Generation
	size       int64
}

func newNearCopies(o *outages) *nearCopies {
	n := &nearCopies{access: o.access, outages: o, sharesMemory: o.nodes.SharesMemory, queue: make(chan nearCopy, maxQueued)}
	go n.makeCopies()
	return n
}

// localNodes returns the nodes that the client shares memory with. If one that might fails to answer, it counts as remote until
// the map changes.
func (n *nearCopies) localNodes(ctx context.Context, m *clustermap.Map) []clustermap.NodeID {
	n.mu.Lock()
	local, isCurrent := n.local, n.localVersion == m.Version
	n.mu.Unlock()
	if isCurrent {
		return local
	}
	bounded, cancel := n.exchange(context.WithoutCancel(ctx), 0)
	defer cancel()
	local = nil
	var room int
	members := m.UpMembers()
	for _, member := range members {
		if shares, _ := n.sharesMemory(bounded, member.ID); shares {
			local = append(local, member.ID)
			room += int(min(int64(member.Capacity), m.RoomFor(n.namespace)/int64(len(members))) / nearDivisor)
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.local, n.localVersion = local, m.Version
	if n.budget == nil || n.budget.Burst() != room {
		n.budget = rate.NewLimiter(rate.Limit(float64(room)/nearTTL.Seconds()), room)
	}
	return local
}

// read fills the buffers of those leading blocks that another host serves and this one has too, and sets isRead for them.
func (n *nearCopies) read(ctx context.Context, ch *chain, found *lookup, isRead []bool) {
	m, local, unreachable := found.m, n.localNodes(ctx, found.m), n.outages.unreachable(found.m)
	isLocal := func(id clustermap.NodeID) bool { return slices.Contains(local, id) && unreachable[id] == nil }
	mayCopy := m.Policies.Of(n.namespace).Cache && slices.ContainsFunc(m.Partitions, func(p clustermap.Partition) bool { return isLocal(p.Primary()) })
	var reads []compound.Read
	var indexes []int
	for i := range isRead {
		key, generation := ch.keys[i], found.stats[i].Generation
		switch replicas := firstReplicasOf(m, key, allReplicas); {
		case len(replicas) == 0 || isLocal(replicas[0]):
			continue
		case slices.ContainsFunc(replicas, isLocal) && !request.IsUnreplicated(generation):
			// A backup on this host has the block already. Its value is right if it has the primary's generation.
			r := readOf(key, ch.blocks[i])
			r.Options = request.ReadOptions{AnyReplica: true, MustMatch: true, Match: generation}
			reads = append(reads, r)
		case mayCopy:
			reads = append(reads, readOf(nearKey(m, key, generation, isLocal), ch.blocks[i]))
		default:
			continue
		}
		indexes = append(indexes, i)
	}
	nodes := func() map[clustermap.NodeID]string {
		someKey := map[clustermap.NodeID]string{}
		for _, id := range local {
			if isLocal(id) {
				someKey[id] = n.namespace
			}
		}
		return someKey
	}
	// After any failure, the blocks are read from their own keys.
	_ = n.outages.watch(ctx, transfer{len(reads), ch.bytesOf(len(isRead)), nodes}, func(ctx context.Context) { _ = n.stored.Read(ctx, reads) })
	for at, i := range indexes {
		r := &reads[at]
		isRead[i] = r.Err == nil && r.Info.Size == ch.sizes[i]
		if !isRead[i] && r.Key != ch.keys[i] {
			n.copyIfHot(nearCopy{from: ch.keys[i], to: r.Key, generation: found.stats[i].Generation, size: ch.sizes[i]})
		}
	}
}

// nearKey returns the key of the copy that this host has of one write of a block. Some partition's primary must be local.
func nearKey(m *clustermap.Map, key string, g kvstore.Generation, isLocal func(clustermap.NodeID) bool) string {
	stem := []byte(key + ".near." + g.String() + ".")
	candidate := stem
	for number := range triesPerPartition * len(m.Partitions) {
		candidate = strconv.AppendInt(candidate[:len(stem)], int64(number), 10)
		if isLocal(m.Partitions[m.PartitionOfBytes(candidate)].Primary()) {
			break
		}
	}
	return string(candidate)
}

// copyIfHot follows the load of a block that has no copy. It queues one if the block was loaded before, and there is room.
func (n *nearCopies) copyIfHot(c nearCopy) {
	id := block.IDOf(c.from)
	n.mu.Lock()
	defer n.mu.Unlock()
	if slot := &n.recent[id%recentLoads]; *slot != id {
		*slot = id
		return
	}
	if len(n.queue) < cap(n.queue) && n.budget.AllowN(time.Now(), int(c.size)) {
		// Further loads must not queue the block again while it waits.
		n.recent[id%recentLoads] = 0
		n.queue <- c
	}
}

// makeCopies works through the queue until the cache is closed.
func (n *nearCopies) makeCopies() {
	var buffer []byte
	for {
		select {
		case c := <-n.queue:
			buffer = slices.Grow(buffer[:0], int(c.size))[:c.size]
			n.makeCopy(c, buffer)
		case <-n.alive.Done():
			return
		}
	}
}

// makeCopy copies one block through a buffer of its size. If that fails, later loads read the block itself, and try again.
func (n *nearCopies) makeCopy(c nearCopy, buffer []byte) {
	ctx, cancel := context.WithTimeout(n.nodes.WithoutFailover(n.alive), n.timeout+time.Duration(c.size)*slowestByte)
	defer cancel()
	value := Block{Parts: [][]byte{buffer}, Memory: kvstore.MemoryHost}
	read := readOf(c.from, value)
	read.Options = request.ReadOptions{MustMatch: true, Match: c.generation}
	if err := n.stored.Read(ctx, []compound.Read{read}); err != nil {
		return
	}
	options := request.WriteOptions{Condition: request.ConditionAbsent, TTL: nearTTL, Unreplicated: true}
	_ = n.stored.Write(ctx, []compound.Write{{Key: c.to, Options: options, Parts: value.Parts, Memory: value.Memory}})
}
