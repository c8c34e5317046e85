package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// room is space that the node has reserved for one session.
type room struct {
	session *nodeconn.Session
	nodeconn.RemoteBuffer
	size int64
	// client, key and terms are for a value that has to be written again.
	client *Client
	key    string
	terms  request.WriteOptions
	// ended tells the client of a commit's result.
	ended func(size int64, err error)
}

// reserve waits while the node is busy.
func (c *Client) reserve(ctx context.Context, key string, size int64, terms request.WriteOptions) (r room, err error) {
	req := &request.Reserve{Key: key, Options: terms, Size: uint64(size)}
	if err := request.CheckWrite(key, &terms); err != nil {
		return r, err
	}
	guarded := []write{newPut(key, terms, nil)}
	c.guardArrays(ctx, guarded)
	if guarded[0].err != nil {
		return r, guarded[0].err
	}
	terms.Meta = bytes.Clone(terms.Meta)
	began := c.observer.begin()
	ask := func(s *nodeconn.Session) error {
		req.Handle = s.NewHandle()
		reply, err := s.Do(ctx, req, req.Handle)
		if err != nil {
			return err
		}
		s.Retain()
		r = room{session: s, RemoteBuffer: nodeconn.RemoteBuffer{Handle: req.Handle, Addr: reply.Addr}, size: size, client: c, key: key, terms: terms}
		version := c.routes.Load().m.Version
		r.ended = func(size int64, err error) {
			c.observer.tell(began, Event{Op: "put", Key: key, Bytes: size, Err: err})
			if err == nil {
				c.wrote(version)
			}
		}
		return nil
	}
	try := func() error { return c.withSession(ctx, key, ask) }
	err = try()
	if isBusy(err) {
		err = c.retryBusy(ctx, err, try)
	}
	if err != nil {
		c.observer.tell(began, Event{Op: "put", Key: key, Err: err})
	}
	return r, err
}

func (r *room) write(ctx context.Context, p []byte, d *device.Device, offset int64) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	// Mapped memory would take the bytes, which no commit can follow.
	if r.session.Control.Alive.Err() != nil {
		return r.session.Fail(ctx, transport.ErrShutDown)
	}
	return r.session.Transfer(ctx, nodeconn.ToNode, []nodeconn.Extent{{RemoteBuffer: r.RemoteBuffer, Offset: uint64(offset), Buf: p, Device: d}})
}

// commit makes the first size bytes the key's value, and ends the room.
func (r *room) commit(ctx context.Context, size int64) (kvstore.Generation, error) {
	generation, err := r.tryCommit(ctx, size)
	if isBusy(err) {
		generation, err = r.commitLater(ctx, size, err)
	}
	r.ended(size, err)
	r.abort(ctx)
	return generation, err
}

// tryCommit commits the room, through any move or failover that its node survives. The room is still the client's if that is refused as busy.
func (r *room) tryCommit(ctx context.Context, size int64) (kvstore.Generation, error) {
	c := r.client
	writes := []write{{op: opCommit, reserved: r.RemoteBuffer, size: int(size)}}
	w := &writes[0]
	w.Key = r.key
	only := []*write{w}
	_ = c.call(ctx, writes, func(routes *routes, a attempt) error { // the error is in the result
		w.refusal = nil
		if w.doubt != nil {
			err := routes.onPrimary(ctx, routes.partitionOf(w.Key), func(s *nodeconn.Session) error { return c.resolve(ctx, s, a, only) })
			if err != nil {
				return err
			}
		}
		err := apply(ctx, r.session, a, only)
		if err != nil && w.doubt == nil {
			// No other session has the value.
			w.fail(err)
			return nil
		}
		return cmp.Or(err, w.refusal)
	})
	r.RemoteBuffer = w.reserved
	return w.generation, w.err
}

func (r *room) abort(ctx context.Context) {
	if r.session == nil {
		return
	}
	if r.Handle != 0 {
		r.session.ReleaseHandles(ctx, r.Handle)
	}
	r.session.Release()
	r.session = nil
}

// Reservation is room on the node for a value that is filled in any order and
// then appears whole. Bytes that are never filled read as zero. It is safe for
// concurrent use, and holds the node's memory until Commit or Abort.
type Reservation struct {
	// mu is held for reading during a transfer.
	mu     sync.RWMutex
	room   room
	dialer *nodeconn.Dialer
	memory kvstore.MemoryType
	// bytes is what Bytes returned, and staged is whether that is a local copy.
	bytes  []byte
	staged bool

	filledMu sync.Mutex
	filled   intervals
}

// Reserve makes room for a value of size bytes. A condition is checked now, and
// again at commit. A reservation does not outlive its session: after a
// reconnect, its Commit fails with [kvstore.ErrUnavailable].
func (c *Client) Reserve(ctx context.Context, key string, size int64, opts ...kvstore.WriteOption) (*Reservation, error) {
	if size < 0 {
		return nil, fmt.Errorf("reserve %d bytes: %w", size, kvstore.ErrOutOfRange)
	} else if request.IsWindow(opts) {
		return c.attach(ctx, key, size)
	}
	r, err := c.reserve(ctx, key, size, request.NewWriteOptions(opts...))
	if err != nil {
		return nil, err
	}
	return &Reservation{room: r, dialer: c.dialer, memory: request.SrcMemory(opts)}, nil
}

// Fill sets the value's bytes from offset on to p. After an error, fill
// them again or abort.
func (r *Reservation) Fill(ctx context.Context, p []byte, offset int64) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	d, err := r.dialer.Locate(p, r.memory)
	switch {
	case r.room.session == nil:
		return kvstore.ErrClosed
	case err != nil:
		return err
	case offset < 0 || offset > r.room.size-int64(len(p)):
		return fmt.Errorf("%w: %d bytes at offset %d of a reservation of %d", kvstore.ErrOutOfRange, len(p), offset, r.room.size)
	case r.bytes != nil && d != nil:
		return d.Copy(p, r.bytes[offset:][:len(p)], false)
	case r.bytes != nil:
		copy(r.bytes[offset:], p)
		return nil
	}
	if err := r.room.write(ctx, p, d, offset); err != nil {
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
	case r.room.session == nil:
		return nil, kvstore.ErrClosed
	case r.bytes != nil:
	case len(r.filled) > 0:
		return nil, errors.New("the bytes of a reservation were asked for after Fill")
	case r.room.session.Mapped() == nil:
		r.bytes, r.staged = make([]byte, r.room.size), true
	default:
		var err error
		if r.bytes, err = r.room.session.Mapped().Slice(r.room.Addr, uint64(r.room.size), true); err != nil {
			return nil, err
		}
		clear(r.bytes)
	}
	return r.bytes, nil
}

// Commit makes the value readable and returns its generation. The reservation is
// over, whatever the result. If a backup's memory is taken by other transfers, Commit
// waits, and meanwhile keeps a value of up to 256 MiB in the client's own memory.
func (r *Reservation) Commit(ctx context.Context) (kvstore.Generation, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.room.session == nil {
		return kvstore.Generation{}, kvstore.ErrClosed
	}
	if err := r.room.session.Transfer(ctx, nodeconn.ToNode, r.unsent()); err != nil {
		r.room.abort(ctx)
		return kvstore.Generation{}, err
	}
	return r.room.commit(ctx, r.room.size)
}

// unsent returns what the node's memory still lacks. That memory may hold
// someone's old value, so gaps are filled with zeros.
func (r *Reservation) unsent() (extents []nodeconn.Extent) {
	if r.staged {
		return []nodeconn.Extent{{RemoteBuffer: r.room.RemoteBuffer, Offset: 0, Buf: r.bytes}}
	}
	if r.bytes != nil {
		return nil
	}
	var zeros []byte
	var at int64
	for _, next := range append(r.filled, interval{r.room.size, r.room.size}) {
		for at < next.start {
			if zeros == nil {
				zeros = make([]byte, min(r.room.size, 1<<20))
			}
			n := min(next.start-at, int64(len(zeros)))
			extents, at = append(extents, nodeconn.Extent{RemoteBuffer: r.room.RemoteBuffer, Offset: uint64(at), Buf: zeros[:n]}), at+n
		}
		at = next.end
	}
	return extents
}

// Abort gives the room back. After Commit or Abort it does nothing.
func (r *Reservation) Abort() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.room.abort(context.Background())
}

type interval struct{ start, end int64 }

// intervals are in order, and neither overlap nor touch.
type intervals []interval

func (s intervals) add(start, end int64) intervals {
	first, _ := slices.BinarySearchFunc(s, start, func(i interval, start int64) int { return cmp.Compare(i.end, start) })
	last := first
	for ; last < len(s) && s[last].start <= end; last++ {
		start, end = min(start, s[last].start), max(end, s[last].end)
	}
	return slices.Replace(s, first, last, interval{start, end})
}
