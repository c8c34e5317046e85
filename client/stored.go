package client

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// Stored returns the client's access to keys as they are stored. It is for this module's own packages, and may change
// in any release.
func (c *Client) Stored() compound.Store { return (*storedKeys)(c) }

// storedKeys implements [compound.Store]. It runs the same protocols as a Client's own methods, without their checks of a
// user's keys, and tells the observer nothing.
type storedKeys Client

func (c *storedKeys) Read(ctx context.Context, batch []compound.Read) error {
	copiers := c.copiersFor(batch)
	if copiers <= 1 {
		return c.read(ctx, batch)
	}
	errs := make([]error, copiers)
	parallel.Each(copiers, func(i int) { errs[i] = c.read(ctx, batch[i*len(batch)/copiers:(i+1)*len(batch)/copiers]) })
	return cmp.Or(errs...)
}

// A read from this host's nodes uses one core for each bytesPerCopier, and at most maxCopiers.
const bytesPerCopier, maxCopiers = 16 << 20, 4

// copiersFor returns how many goroutines should share a batch. A read from shared memory is a copy by the caller, and one core
// copies more slowly than the memory can. An accelerator makes its own copies.
func (c *storedKeys) copiersFor(batch []compound.Read) int {
	var bytes int
	for i := range batch {
		for _, part := range batch[i].Parts {
			bytes += len(part.Buf)
		}
	}
	if bytes < 2*bytesPerCopier || !c.router.current.Load().usesSharedMemory() {
		return 1
	}
	for i := range batch {
		for _, part := range batch[i].Parts {
			if d, err := c.dialer.Locate(part.Buf, batch[i].Memory); d != nil || err != nil {
				return 1
			}
		}
	}
	return min(bytes/bytesPerCopier, maxCopiers, runtime.GOMAXPROCS(0), len(batch))
}

// sharesMemory reports whether a connection has a session on the path shm.
func sharesMemory(conn *nodeconn.Conn) bool {
	path, live := conn.Path()
	return live && path.Name == "shm"
}

// usesSharedMemory reports whether that is so of any node.
func (r *routes) usesSharedMemory() bool {
	for _, conn := range r.nodes {
		if sharesMemory(conn) {
			return true
		}
	}
	return false
}

// read runs a batch in the caller's goroutine.
func (c *storedKeys) read(ctx context.Context, batch []compound.Read) (first error) {
	var failure error
	for items := range slices.Chunk(batch, groupSize) {
		g := newReadGroup(len(items))
		for i := range items {
			g.reads[i].readRequest = requestOf(&items[i])
			g.reads[i].start(c.dialer)
		}
		if failure == nil {
			g.tryAnyReplica(ctx, c.router.current.Load())
			failure = endsBatch(g.run(ctx, &c.router))
		} else {
			g.fail(failure)
		}
		for i := range items {
			r := &g.reads[i]
			items[i].Value, items[i].Info, items[i].Err = r.value, r.info, r.err
			first = cmp.Or(first, r.err)
		}
		g.recycle()
	}
	return first
}

func requestOf(r *compound.Read) readRequest {
	req := readRequest{key: r.Key, options: r.Options, memory: r.Memory, asStored: true}
	switch {
	case r.InfoOnly:
		req.into = intoNothing
	case len(r.Parts) == 0:
		req.into = intoNew
	case len(r.Parts) == 1:
		// Unlike a read into parts, this can be a bulk call.
		req.into, req.dst = intoDst, r.Parts[0].Buf
		req.options.Extent, req.options.Offset, req.options.Length = request.ExtentRange, r.Parts[0].Offset, int64(len(req.dst))
	default:
		req.into, req.parts = intoParts, r.Parts
	}
	return req
}

// tryAnyReplica makes one try at the reads that any replica may answer, and leaves those that fail to their primaries.
//
// One call reads from the replicas of one rank, such as all first backups, since a writer spreads the pieces evenly over
// the nodes of each rank. Calls choose their ranks at random, so many readers use all replicas.
func (g *readGroup) tryAnyReplica(ctx context.Context, r *routes) {
	if r.m == nil || r.gone != nil {
		return
	}
	choice := rand.Int()
	byNode := map[*nodeconn.Conn][]*read{}
	for i := range g.reads {
		if one := &g.reads[i]; one.options.AnyReplica && !one.done {
			one.partition, one.mustAsk = r.partitionOf(one.key), false
			conn := r.chooseReplica(one.partition, choice)
			byNode[conn] = append(byNode[conn], one)
		}
	}
	delete(byNode, nil)
	conns := slices.Collect(maps.Keys(byNode))
	_ = onEach(ctx, conns, func(i int, s *nodeconn.Session) error {
		return readFrom(ctx, s, byNode[conns[i]], new([]transport.Piece))
	})
	for _, reads := range byNode {
		for _, one := range reads {
			one.done = one.done && one.err == nil
		}
	}
	for i := range g.reads {
		g.reads[i].options.AnyReplica = false
	}
}

// chooseReplica returns the connection to one of a partition's replicas that are up, or nil. It prefers those that the client shares
// memory with, and then others on this host, such as in another container.
func (r *routes) chooseReplica(partition, choice int) *nodeconn.Conn {
	var shared, near, remote []*nodeconn.Conn
	for _, id := range r.m.Partitions[partition].Replicas {
		switch conn := r.nodes[id]; {
		case conn == nil:
		case sharesMemory(conn):
			shared = append(shared, conn)
		case r.m.Member(id).Host == host.ID():
			near = append(near, conn)
		default:
			remote = append(remote, conn)
		}
	}
	for _, conns := range [][]*nodeconn.Conn{shared, near, remote} {
		if len(conns) > 0 {
			return conns[choice%len(conns)]
		}
	}
	return nil
}

func (c *storedKeys) Write(ctx context.Context, batch []compound.Write) (first error) {
	var failure error
	for items := range slices.Chunk(batch, groupSize) {
		writes := make([]write, len(items))
		for i := range items {
			item, w := &items[i], &writes[i]
			w.Key, w.Options, w.memory = item.Key, item.Options, item.Memory
			if item.Delete {
				w.op = opDelete
			}
			w.setParts(c.dialer, item.Parts)
			if failure != nil {
				w.finish(failure)
			}
		}
		if failure == nil {
			failure = c.writes.writeGroup(ctx, writes)
		}
		for i := range items {
			items[i].Generation, items[i].Err = writes[i].generation, writes[i].err
			first = cmp.Or(first, writes[i].err)
		}
	}
	return first
}

func (c *storedKeys) List(ctx context.Context, req request.List) (kvstore.Page, error) {
	return listAllNodes(ctx, &c.router, &req)
}

func (c *storedKeys) ListBeside(ctx context.Context, key string, req request.List) (page kvstore.Page, _ error) {
	err := c.router.withRoutes(ctx, func(r *routes) error {
		partition := r.partitionOf(key)
		return r.onPrimary(ctx, partition, func(s *nodeconn.Session) error {
			reply, err := listNode(ctx, s, &req)
			page = reply.page
			if err == nil && !reply.served.Has(partition) {
				return request.ErrMoved
			}
			return err
		})
	})
	return page, err
}

func (c *storedKeys) Sync(ctx context.Context, key string) error {
	return c.router.withRoutes(ctx, func(r *routes) error {
		partition := r.partitionOf(key)
		if _, err := r.primary(partition); err != nil {
			return err
		}
		var durable []*nodeconn.Conn
		for _, id := range r.m.Partitions[partition].Replicas {
			if r.nodes[id] != nil && r.m.Member(id).Durable {
				durable = append(durable, r.nodes[id])
			}
		}
		return onEach(ctx, durable, func(_ int, s *nodeconn.Session) error {
			_, err := s.Do(ctx, new(request.Flush), 0)
			return err
		})
	})
}

func (c *storedKeys) Map(ctx context.Context) (m *clustermap.Map, _ error) {
	err := c.router.withRoutes(ctx, func(r *routes) (err error) {
		m, err = r.clusterMap()
		return err
	})
	return m, err
}

func (c *storedKeys) PieceSize(ctx context.Context, key string) (int64, error) {
	sizes, err := (*Client)(c).stripeSizesOf(ctx, key)
	return sizes.piece, err
}

func (c *storedKeys) Locate(buffer []byte, stated kvstore.MemoryType) (compound.Memory, error) {
	d, err := c.dialer.Locate(buffer, stated)
	return deviceMemory{d}, err
}

func (c *storedKeys) Alive() context.Context { return c.router.alive }

func (c *storedKeys) BeforeClose(release func()) (forget func()) {
	c.leases.Store(&release, nil)
	return func() { c.leases.Delete(&release) }
}

// releaseLeases ends the leases of all that is still open, so that the nodes need not wait for them to expire.
func (c *storedKeys) releaseLeases() {
	var releasing sync.WaitGroup
	for release := range c.leases.Range {
		releasing.Go(*release.(*func()))
	}
	releasing.Wait()
}

// deviceMemory implements [compound.Memory]. Its Device is nil for the host.
type deviceMemory struct{ *device.Device }

func (m deviceMemory) Drain(dst, src []byte) error {
	if m.Device == nil {
		copy(dst, src)
		return nil
	}
	return m.Copy(src[:len(dst)], dst, false)
}
