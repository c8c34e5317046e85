package client

import (
	"bytes"
	"cmp"
	"context"
	"time"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/nodeconn"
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
	// isPiece marks a part of a striped reservation, of which the observer is not told.
	isPiece bool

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

// guardArrays returns the error with which [Client.guardArrays] refuses the value, if it does.
func (r *nodeReservation) guardArrays(ctx context.Context) error {
	guarded := []write{newPut(r.key, r.options, nil)}
	r.client.guardArrays(ctx, guarded)
	return guarded[0].err
}

// beginStriped starts to write the value as a striped one instead. size is its length, as far as that is known.
func (r *nodeReservation) beginStriped(ctx context.Context, size int64) (*compound.Put, error) {
	if err := r.guardArrays(ctx); err != nil {
		return nil, err
	}
	return compound.BeginPut(ctx, r.client.Stored(), r.key, r.options, size)
}

// report tells the observer how the value's put has ended.
func (r *nodeReservation) report(size int64, err error) {
	if !r.isPiece {
		r.client.observer.report(r.began, Event{Op: "put", Key: r.key, Bytes: size, Err: err})
	}
}

// reserve has the key's primary set size bytes aside. It waits while that node is busy.
func (r *nodeReservation) reserve(ctx context.Context, size int64) error {
	c := r.client
	if err := r.guardArrays(ctx); err != nil {
		return err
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
	if err != nil && !c.fallback.takes(err) {
		r.report(0, err)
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
	r.report(size, err)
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
	r.client.finishCompound(ctx, writes, nil)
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
