package node

import (
	"cmp"
	"fmt"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
)

// hold is memory that a session has on loan: a pinned record, a reservation or a window.
type hold struct {
	pinned      store.Pinned
	reservation store.Reservation
	reserved    bool
	// A window's memory is in pinned.
	window *window
	// brief marks the pin of a plain get, and loaded one that had to wait.
	brief, loaded bool
	// key and terms are those of a reservation.
	key   string
	terms request.WriteOptions
}

// holdings is a session's holds.
type holdings struct {
	holds          map[uint64]*hold
	brief, lasting loans
	// loaded is the bytes of those that are marked so.
	loaded int64
	// forsaken has the handles that were released while there were slow frames, which may yet use them.
	forsaken map[uint64]bool
	// committing has the reservations, by handle, that come back if their commits are to be repeated.
	committing map[uint64]*hold
	// slowBytes is about what those frames take.
	slowFrames, slowBytes int
}

func (l *hold) bytes() []byte {
	if l.reserved {
		return l.reservation.Value
	}
	return l.pinned.Value
}

func (l *hold) addr() uint64 {
	if l.reserved {
		return l.reservation.ValueAddr
	}
	return l.pinned.ValueAddr
}

var (
	errHandle = fmt.Errorf("%w: a handle is unknown, in use or of the wrong kind", wire.ErrMalformed)
	errBounds = fmt.Errorf("%w: an access is outside what its handle holds", wire.ErrMalformed)
	errCargo  = fmt.Errorf("%w: a request cannot have such cargo", wire.ErrMalformed)
)

// lend adds a hold. One that nobody wants any more, or whose handle has been taken during a wait, is given back at once.
func (h *handler) lend(handle uint64, l *hold) {
	if l.loaded {
		h.loaded += int64(len(l.bytes()))
	}
	if h.holds[handle] != nil {
		h.end(errHandle)
	} else if !h.forsaken[handle] {
		h.keep(handle, l)
		return
	}
	h.giveBack(l)
}

func (f *frame) reserve(r *request.Reserve) error {
	if f.holds[r.Handle] != nil {
		return errHandle
	}
	var room store.Reservation
	err := cmp.Or(f.mayHold(f.lasting.bytes, r.Size, false), f.checkQuarantine())
	if err == nil && r.AllowNonPrimary {
		err = f.forPeer(func(w store.Wait) (err error) {
			w.HasMemory = f.reserved
			room, err = f.node.store.Reserve(w, r.Key, r.Size, r.Options.Meta)
			return err
		})
	} else if err = cmp.Or(err, f.checkQuota(r.Key, r.Size)); err == nil {
		room, err = f.reserveAsPrimary(r.Key, r.Size, &r.Options)
	}
	if err == nil {
		f.wipe(room.Value)
		terms := r.Options
		terms.Meta, f.reserved = nil, true // it lies in the frame
		f.lend(r.Handle, &hold{reservation: room, reserved: true, key: r.Key, terms: terms})
	}
	return f.conclude(request.Reply{Err: err, Addr: room.ValueAddr})
}

func (f *frame) reserveAsPrimary(key string, size uint64, options *request.WriteOptions) (room store.Reservation, err error) {
	err = f.attempt(func(w store.Wait) (err error) {
		w.HasMemory = f.reserved || len(f.waiting) > 0
		room, err = f.node.replicator.Primary.Reserve(w, key, size, *options)
		return err
	})
	return room, err
}

// filled returns the reservation whose first size bytes a request would store.
func (h *handler) filled(handle, size uint64) (*hold, error) {
	l := h.holds[handle]
	if l == nil || !l.reserved {
		return nil, errHandle
	}
	if size > uint64(len(l.bytes())) {
		return nil, errBounds
	}
	return l, nil
}

// part returns the bytes at an offset in the whole value, if all of them lie in the hold.
func (l *hold) part(offset, size uint64) ([]byte, error) {
	held := l.bytes()
	offset -= l.pinned.Offset
	if offset > uint64(len(held)) || size > uint64(len(held))-offset {
		return nil, errBounds
	}
	return held[offset:][:size], nil
}

// readAt reads any kind of hold, since a client may read its reservation back.
func (f *frame) readAt(r *request.ReadAt) error {
	l := f.holds[r.Handle]
	if l == nil {
		return errHandle
	}
	part, err := l.part(r.Offset, r.Size)
	switch {
	case err != nil:
		return err
	case r.Bulk && !f.mayCarry(part):
		return errCargo
	case r.Bulk:
		if err := f.dock.Send(part); err != nil {
			return err
		}
		return f.conclude(request.Reply{})
	case r.Size > f.room():
		return errNextFrame
	default:
		return f.conclude(request.Reply{Data: part})
	}
}

func (f *frame) writeAt(r *request.WriteAt) error {
	l, err := f.filled(r.Handle, 0)
	if err != nil {
		return err
	}
	size := uint64(len(r.Data))
	if r.Bulk {
		size = r.Size
	}
	part, err := l.part(r.Offset, size)
	switch {
	case err != nil:
		return err
	case !r.Bulk:
		copy(part, r.Data)
		return f.conclude(request.Reply{})
	case !f.mayCarry(part):
		return errCargo
	}
	filled, err := f.dock.Receive(part)
	if err != nil {
		return err
	}
	if !filled {
		return f.conclude(cancelled)
	}
	return f.conclude(request.Reply{})
}

// mayCarry reports whether a part of a hold can travel as a bulk payload. The handler's lock keeps the hold meanwhile.
func (f *frame) mayCarry(part []byte) bool {
	return f.dock != nil && len(part) > 0 && len(part) <= transport.MaxBulkSize
}

func (f *frame) grow(r *request.Grow) error {
	if f.forsaken[r.Handle] {
		return f.conclude(cancelled)
	}
	l, err := f.filled(r.Handle, 0)
	if err != nil {
		return err
	}
	had := len(l.bytes())
	if r.Size <= uint64(had) {
		return errBounds
	}
	// No other frame may use it meanwhile.
	f.take(r.Handle)
	err = cmp.Or(f.mayHold(f.lasting.bytes, r.Size, false), f.checkQuarantine(), f.checkQuota(l.key, r.Size))
	if err == nil {
		err = f.attempt(func(w store.Wait) error { return f.node.store.Grow(w, &l.reservation, r.Size) })
		f.wipe(l.bytes()[had:])
	}
	f.lend(r.Handle, l)
	return f.conclude(request.Reply{Err: err, Addr: l.reservation.ValueAddr})
}

// release accepts an unknown handle: a client that gave up on a request cannot know whether it holds anything.
func (h *handler) release(handle uint64) {
	if l := h.holds[handle]; l != nil {
		h.take(handle)
		h.giveBack(l)
	}
	delete(h.committing, handle)
	if h.slowFrames > 0 && len(h.forsaken) < maxHolds {
		h.forsaken[handle] = true
	}
}

func (h *handler) giveBack(l *hold) {
	if l.loaded {
		h.loaded -= int64(len(l.bytes()))
	}
	if l.reserved {
		l.reservation.Abort()
	} else if l.window != nil {
		h.node.releaseWindow(l.window)
	} else {
		l.pinned.Unpin()
	}
}

func (h *handler) releaseAll() {
	for handle := range h.holds {
		h.release(handle)
	}
}
