package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Reservation is memory on the node for a value that is filled in any order and
// then appears whole. Bytes that are never filled read as zero. It is safe for
// concurrent use, and takes up the node's memory until Commit or Abort.
type Reservation struct {
	// mu guards the fields below. Fill holds it for reading, so that many transfers can run but none outlasts the end.
	mu     sync.RWMutex
	remote nodeReservation
	// striped has the memory of a striped value, until its end. remote then only describes the value.
	striped *stripedReservation
	// staged has the memory of a reservation on the fallback, until its end. remote then only describes the value.
	staged *memory.Mapping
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
	remote, err := c.newReservation(key, opts)
	if err != nil {
		return nil, err
	}
	r := &Reservation{remote: remote}
	stripes, err := c.stripes(ctx, key, size, &remote.options)
	if stripes {
		r.remote.size = size
		r.striped, err = reserveStriped(ctx, &r.remote)
	} else if err == nil {
		err = r.remote.reserve(ctx, size)
	}
	if c.fallback.takes(err) {
		return reserveStaged(ctx, remote, size)
	}
	if err != nil {
		return nil, err
	}
	return r, nil
}

// hasEnded reports whether the reservation has been committed or aborted. r.mu must be held.
func (r *Reservation) hasEnded() bool {
	return r.remote.Session == nil && r.striped == nil && r.staged == nil
}

// attachWindow is Reserve with [request.Window]. It maps the window of that name on the first node of this host whose
// memory it can map. All clients of a host try its nodes in the same order, so that they meet on the same one.
// A window is never committed, and only the Bytes and Abort of its Reservation may be called.
func (c *Client) attachWindow(ctx context.Context, name string, size int64) (*Reservation, error) {
	routes := c.router.current.Load()
	if _, err := routes.clusterMap(); err != nil {
		return nil, err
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
	case r.hasEnded():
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
	if r.striped != nil {
		err = r.striped.fill(ctx, p, offset)
	} else {
		err = r.remote.write(ctx, p, d, offset)
	}
	if err != nil {
		return err
	}
	r.filledMu.Lock()
	defer r.filledMu.Unlock()
	r.filled = r.filled.add(offset, offset+int64(len(p)))
	return nil
}

// Bytes returns the whole value, zeroed, to fill in place. On the shm path that
// is the node's own memory; on others, and for a striped value, it is a buffer that Commit sends. It must
// not be touched once Commit or Abort is called. Bytes cannot follow Fill.
func (r *Reservation) Bytes() ([]byte, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.hasEnded():
		return nil, kvstore.ErrClosed
	case r.bytes != nil:
	case len(r.filled) > 0:
		return nil, errors.New("the bytes of a reservation were asked for after Fill")
	case r.striped != nil || r.remote.Session.Mapped() == nil:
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
	if r.hasEnded() {
		return kvstore.Generation{}, kvstore.ErrClosed
	} else if striped := r.striped; striped != nil {
		r.striped = nil
		return striped.commit(ctx, &r.remote, r.bytes)
	} else if r.staged != nil {
		defer r.dropStaged()
		return r.remote.putStaged(ctx, r.bytes)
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
	r.dropStaged()
	if r.striped != nil {
		r.striped.abort()
		r.striped = nil
	}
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
