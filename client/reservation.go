package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// nodeReservation is memory that a node sets aside for a value which is not committed yet. A [Reservation] and a
// [Writer] each have one. It has the only copy of the value's bytes, so it ends with its session.
type nodeReservation struct {
	client  *Client
	key     string
	options request.WriteOptions
	// memory is the type of memory that the user has stated for the value's bytes.
	memory kvstore.MemoryType

	// The buffer's Session is nil before the node has set the memory aside, and after the reservation has ended.
	nodeconn.SessionBuffer
	size int64
	// began is for the observer, and mapVersion is for the flushTracker.
	began      time.Time
	mapVersion uint64
}

// newReservation checks a user's arguments, and returns a reservation that has no memory yet.
func (c *Client) newReservation(key string, opts []kvstore.WriteOption) (nodeReservation, error) {
	r := nodeReservation{client: c, key: key, options: request.NewWriteOptions(opts...), memory: request.SrcMemory(opts)}
	r.options.Meta = bytes.Clone(r.options.Meta) // the reservation outlives the call that was given it
	return r, request.CheckWrite(key, &r.options)
}

// reserve has the key's primary set size bytes aside. It waits while that node is busy.
func (r *nodeReservation) reserve(ctx context.Context, size int64) error {
	c := r.client
	guarded := []write{newPut(r.key, r.options, nil)}
	c.guardArrays(ctx, guarded)
	if guarded[0].err != nil {
		return guarded[0].err
	}
	r.began = c.observer.begin()
	ask := func(s *nodeconn.Session) error {
		req := &request.Reserve{Key: r.key, Options: r.options, Handle: s.NewHandle(), Size: uint64(size)}
		reply, err := s.Do(ctx, req, req.Handle)
		if err == nil {
			r.SessionBuffer, r.size = s.RetainBuffer(req.Handle, reply.Addr), size
			r.mapVersion = c.router.current.Load().m.Version
		}
		return err
	}
	try := func() error { return c.router.withSession(ctx, r.key, ask) }
	err := c.writes.busy.repeat(ctx, try(), try)
	if err != nil {
		c.observer.report(r.began, Event{Op: "put", Key: r.key, Err: err})
	}
	return err
}

// grow is reserve if the reservation has no memory yet. Otherwise the node enlarges it to size bytes, and may move it.
func (r *nodeReservation) grow(ctx context.Context, size int64) error {
	if r.Session == nil {
		return r.reserve(ctx, size)
	}
	reply, err := r.Session.Do(ctx, &request.Grow{Handle: r.Handle, Size: uint64(size)}, r.Handle)
	if err == nil {
		r.Addr, r.size = reply.Addr, size
	}
	return err
}

// write transfers p, which is on the device d or else on the host, to an offset in the reservation.
func (r *nodeReservation) write(ctx context.Context, p []byte, d *device.Device, offset int64) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	// Mapped memory would still take the bytes after its session has ended, but no commit could follow.
	if r.Session.Control.Alive.Err() != nil {
		return r.Session.Fail(ctx, transport.ErrShutDown)
	}
	return r.Transfer(ctx, nodeconn.ToNode, offset, p, d)
}

// withdraw reads the first size bytes back from the node, so that a write that was refused as busy takes none of the
// node's memory while it waits. It ends the reservation, whatever the result.
func (r *nodeReservation) withdraw(ctx context.Context, size int64) ([]byte, error) {
	defer r.Release(ctx)
	value := make([]byte, size)
	return value, r.Transfer(ctx, nodeconn.FromNode, 0, value, nil)
}

// commit makes the first size bytes the key's value, and ends the reservation.
func (r *nodeReservation) commit(ctx context.Context, size int64) (kvstore.Generation, error) {
	defer r.Release(ctx)
	generation, err := r.tryCommit(ctx, size)
	if isBusy(err) {
		generation, err = r.commitAfterBusy(ctx, size, err)
	}
	r.client.observer.report(r.began, Event{Op: "put", Key: r.key, Bytes: size, Err: err})
	if err == nil {
		r.client.writes.unflushed.noteWrite(r.mapVersion)
	}
	return generation, err
}

// tryCommit commits the reservation as one call on a lane, through any move or failover that its node survives. The
// commit always goes to the node that has the bytes, which forwards them if it is no longer the primary. If the commit
// is refused as busy, the reservation is still there.
func (r *nodeReservation) tryCommit(ctx context.Context, size int64) (kvstore.Generation, error) {
	p := &r.client.writes
	writes := []write{{op: opCommit, reserved: r.RemoteBuffer, size: int(size)}}
	w := &writes[0]
	w.Key = r.key
	only := []*write{w}
	_ = p.callOnLane(ctx, writes, func(routes *routes, a attempt) error { // the error is in the result
		w.refusal = nil
		if w.doubt != nil {
			resolve := func(s *nodeconn.Session) error { return p.resolveDoubts(ctx, s, a, only) }
			if err := routes.onPrimary(ctx, routes.partitionOf(w.Key), resolve); err != nil {
				return err
			}
		}
		err := sendWrites(ctx, r.Session, a, only)
		if err != nil && w.doubt == nil {
			// No other session has the value, so another attempt is of no use.
			w.finish(err)
			return nil
		}
		return cmp.Or(err, w.refusal)
	})
	r.RemoteBuffer = w.reserved
	return w.generation, w.err
}

// commitAfterBusy finishes a commit that was refused as busy. It withdraws the value and repeats it as a plain put,
// unless the value is too large for that.
func (r *nodeReservation) commitAfterBusy(ctx context.Context, size int64, refusal error) (generation kvstore.Generation, err error) {
	p := &r.client.writes
	try := func() (err error) {
		generation, err = r.tryCommit(ctx, size)
		return err
	}
	if size <= maxWithdrawn {
		value, err := r.withdraw(ctx, size)
		if err != nil {
			return generation, err
		}
		try = func() error {
			put := []write{newPut(r.key, r.options, value)}
			_ = p.write(ctx, put) // the error is in the result
			generation = put[0].generation
			return put[0].err
		}
	}
	err = p.busy.repeat(ctx, refusal, try)
	return generation, err
}

// Reservation is memory on the node for a value that is filled in any order and
// then appears whole. Bytes that are never filled read as zero. It is safe for
// concurrent use, and takes up the node's memory until Commit or Abort.
type Reservation struct {
	// mu guards the fields below. Fill holds it for reading, so that many transfers can run but none outlasts the end.
	mu     sync.RWMutex
	remote nodeReservation
	// bytes is what Bytes returned. It is the node's own memory if the session has that mapped, and otherwise a local copy.
	bytes []byte
	// filled has the ranges that Fill has transferred. Those who hold mu only for reading also need filledMu.
	filledMu sync.Mutex
	filled   intervals
}

// Reserve sets memory aside for a value of size bytes. A condition is checked now, and
// again at commit. A reservation does not outlive its session: after a
// reconnect, its Commit fails with [kvstore.ErrUnavailable].
func (c *Client) Reserve(ctx context.Context, key string, size int64, opts ...kvstore.WriteOption) (*Reservation, error) {
	if size < 0 {
		return nil, fmt.Errorf("reserve %d bytes: %w", size, kvstore.ErrOutOfRange)
	} else if request.IsWindow(opts) {
		return c.attachWindow(ctx, key, size)
	}
	r, err := c.newReservation(key, opts)
	if err == nil {
		err = r.reserve(ctx, size)
	}
	if err != nil {
		return nil, err
	}
	return &Reservation{remote: r}, nil
}

// attachWindow is Reserve with [request.Window]. It maps the window of that name on the first node of this host whose
// memory it can map. All clients of a host try its nodes in the same order, so that they meet on the same one.
// A window is never committed, and only the Bytes and Abort of its Reservation may be called.
func (c *Client) attachWindow(ctx context.Context, name string, size int64) (*Reservation, error) {
	routes := c.router.current.Load()
	if routes.m == nil {
		return nil, errForming
	}
	var local []clustermap.NodeID
	for _, member := range routes.m.Members {
		if member.Host == host.ID() && routes.nodes[member.ID] != nil {
			local = append(local, member.ID)
		}
	}
	slices.Sort(local)
	r, err := new(Reservation), errNotMapped
	for i := 0; i < len(local) && errors.Is(err, errNotMapped); i++ {
		err = onNode(ctx, routes.nodes[local[i]], func(s *nodeconn.Session) error {
			if s.Mapped() == nil {
				return errNotMapped
			}
			req := &request.Attach{Name: name, Size: uint64(size), Handle: s.NewHandle()}
			reply, err := s.Do(ctx, req, req.Handle)
			if err != nil {
				return err
			}
			r.bytes, err = s.Mapped().Slice(reply.Addr, req.Size, true)
			if err != nil {
				return s.Fail(ctx, err)
			}
			r.remote = nodeReservation{SessionBuffer: s.RetainBuffer(req.Handle, reply.Addr), size: size}
			return nil
		})
	}
	if err != nil {
		return nil, err
	}
	return r, nil
}

// Fill sets the value's bytes from offset on to p. After an error, fill
// them again or abort.
func (r *Reservation) Fill(ctx context.Context, p []byte, offset int64) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	d, err := r.remote.client.dialer.Locate(p, r.remote.memory)
	switch {
	case r.remote.Session == nil:
		return kvstore.ErrClosed
	case err != nil:
		return err
	case offset < 0 || offset > r.remote.size-int64(len(p)):
		return fmt.Errorf("%w: %d bytes at offset %d of a reservation of %d", kvstore.ErrOutOfRange, len(p), offset, r.remote.size)
	case r.bytes != nil && d != nil:
		return d.Copy(p, r.bytes[offset:][:len(p)], false)
	case r.bytes != nil:
		copy(r.bytes[offset:], p)
		return nil
	}
	if err := r.remote.write(ctx, p, d, offset); err != nil {
		return err
	}
	r.filledMu.Lock()
	defer r.filledMu.Unlock()
	r.filled = r.filled.add(offset, offset+int64(len(p)))
	return nil
}

// Bytes returns the whole value, zeroed, to fill in place. On the shm path that
// is the node's own memory; on others it is a buffer that Commit sends. It must
// not be touched once Commit or Abort is called. Bytes cannot follow Fill.
func (r *Reservation) Bytes() ([]byte, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.remote.Session == nil:
		return nil, kvstore.ErrClosed
	case r.bytes != nil:
	case len(r.filled) > 0:
		return nil, errors.New("the bytes of a reservation were asked for after Fill")
	case r.remote.Session.Mapped() == nil:
		r.bytes = make([]byte, r.remote.size)
	default:
		mapped, err := r.remote.Session.Mapped().Slice(r.remote.Addr, uint64(r.remote.size), true)
		if err != nil {
			return nil, err
		}
		clear(mapped)
		r.bytes = mapped
	}
	return r.bytes, nil
}

// Commit makes the value readable and returns its generation. The reservation is
// over, whatever the result. If a backup's memory is taken by other transfers, Commit
// waits, and meanwhile keeps a value of up to 256 MiB in the client's own memory.
func (r *Reservation) Commit(ctx context.Context) (kvstore.Generation, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.remote.Session == nil {
		return kvstore.Generation{}, kvstore.ErrClosed
	}
	if err := r.remote.Session.Transfer(ctx, nodeconn.ToNode, r.unsent()); err != nil {
		r.remote.Release(ctx)
		return kvstore.Generation{}, err
	}
	return r.remote.commit(ctx, r.remote.size)
}

// unsent returns what must still be transferred before a commit. The node's memory may have someone's old value, so the
// gaps between the filled ranges get zeros. r.mu must be held.
func (r *Reservation) unsent() (extents []nodeconn.Extent) {
	if r.bytes != nil && r.remote.Session.Mapped() == nil {
		return []nodeconn.Extent{{RemoteBuffer: r.remote.RemoteBuffer, Buf: r.bytes}}
	} else if r.bytes != nil {
		return nil
	}
	var zeros []byte
	var at int64
	for _, next := range append(r.filled, interval{r.remote.size, r.remote.size}) {
		for at < next.start {
			if zeros == nil {
				zeros = make([]byte, min(r.remote.size, 1<<20))
			}
			n := min(next.start-at, int64(len(zeros)))
			extents = append(extents, nodeconn.Extent{RemoteBuffer: r.remote.RemoteBuffer, Offset: uint64(at), Buf: zeros[:n]})
			at += n
		}
		at = next.end
	}
	return extents
}

// Abort gives the memory back. After Commit or Abort it does nothing.
func (r *Reservation) Abort() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.remote.Release(context.Background())
}

// interval is the range of bytes [start, end).
type interval struct{ start, end int64 }

// intervals are in order, and neither overlap nor touch.
type intervals []interval

// add returns s with a range added, which it merges with those that it overlaps or touches.
func (s intervals) add(start, end int64) intervals {
	first, _ := slices.BinarySearchFunc(s, start, func(i interval, start int64) int { return cmp.Compare(i.end, start) })
	last := first
	for ; last < len(s) && s[last].start <= end; last++ {
		start, end = min(start, s[last].start), max(end, s[last].end)
	}
	return slices.Replace(s, first, last, interval{start, end})
}
