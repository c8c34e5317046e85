package server

import (
	"cmp"
	"fmt"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/kvstore"
)

// hold is memory that a session has on loan: a pinned record, a reservation or a window.
type hold struct {
	pinned      memtable.Pinned
	reservation memtable.Reservation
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

// allows reports whether a request may read, write or grow the hold. A client may read its reservation back.
func (l *hold) allows(op wire.Op) bool { return op == wire.OpRead || l.reserved }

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

func (f *frame) reserve(r *wire.Request) error {
	if f.holds[r.Handle] != nil {
		return errHandle
	}
	var room memtable.Reservation
	err := cmp.Or(f.mayHold(f.lasting.bytes, r.Size, false), f.checkQuarantine())
	if err == nil && r.AllowNonPrimary {
		err = f.forPeer(func(w store.Wait) (err error) {
			w.HasMemory = f.reserved
			room, err = f.node.store.Reserve(w, r.Key, r.Size, r.Write.Meta)
			return err
		})
	} else if err = cmp.Or(err, f.checkQuota(r.Key, r.Size)); err == nil {
		room, err = f.reserveAsPrimary(r, r.Size)
	}
	if err == nil {
		f.wipe(room.Value)
		terms := r.Write
		terms.Meta, f.reserved = nil, true // it lies in the frame
		f.lend(r.Handle, &hold{reservation: room, reserved: true, key: r.Key, terms: terms})
	}
	return f.conclude(wire.Reply{Err: err, Addr: room.ValueAddr})
}

func (f *frame) reserveAsPrimary(r *wire.Request, size uint64) (room memtable.Reservation, err error) {
	err = f.attempt(func(w store.Wait) (err error) {
		w.HasMemory = f.reserved || len(f.waiting) > 0
		room, err = f.node.member.Reserve(w, r.Key, size, r.Write)
		return err
	})
	return room, err
}

// filled returns the reservation whose first bytes a request would store.
func (h *handler) filled(r *wire.Request) (*hold, error) {
	l := h.holds[r.Handle]
	if l == nil || !l.reserved {
		return nil, errHandle
	} else if r.Size > uint64(len(l.bytes())) {
		return nil, errBounds
	}
	return l, nil
}

// useHold runs the requests that name an earlier hold.
func (f *frame) useHold(r *wire.Request) error {
	l := f.holds[r.Handle]
	if l == nil || !l.allows(r.Op) {
		return errHandle
	}
	held, offset := l.bytes(), r.Offset-l.pinned.Offset
	within := func(offset, length uint64) bool {
		return offset <= uint64(len(held)) && length <= uint64(len(held))-offset
	}
	switch {
	case r.Bulk && within(offset, r.Size):
		return f.carry(r.Op, held[offset:][:r.Size])
	case r.Bulk:
		return errBounds
	case r.Op == wire.OpRead && within(offset, r.Size):
		if r.Size > f.room() {
			return errNoRoom
		}
		return f.conclude(wire.Reply{Data: held[offset:][:r.Size]})
	case r.Op == wire.OpWrite && within(offset, uint64(len(r.Data))):
		copy(held[offset:], r.Data)
		return f.conclude(wire.Reply{})
	case r.Op == wire.OpGrow && !within(0, r.Size):
		return f.grow(r.Handle, l, r.Size)
	default:
		return errBounds
	}
}

// carry moves a part of a hold as cargo. The handler's lock keeps the hold meanwhile.
func (f *frame) carry(op wire.Op, part []byte) (err error) {
	filled := true
	switch {
	case f.dock == nil || op != wire.OpRead && op != wire.OpWrite || len(part) == 0 || len(part) > transport.MaxBulkSize:
		return errCargo
	case op == wire.OpRead:
		err = f.dock.Send(part)
	default:
		filled, err = f.dock.Receive(part)
	}
	if err != nil {
		return err
	} else if !filled {
		return f.conclude(wire.Reply{Err: kvstore.ErrUnavailable})
	}
	return f.conclude(wire.Reply{})
}

func (f *frame) grow(handle uint64, l *hold, size uint64) error {
	// No other frame may use it meanwhile.
	f.take(handle)
	had := len(l.bytes())
	err := cmp.Or(f.mayHold(f.lasting.bytes, size, false), f.checkQuarantine(), f.checkQuota(l.key, size))
	if err == nil {
		err = f.attempt(func(w store.Wait) error { return f.node.store.Grow(w, &l.reservation, size) })
		f.wipe(l.bytes()[had:])
	}
	f.lend(handle, l)
	return f.conclude(wire.Reply{Err: err, Addr: l.reservation.ValueAddr})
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
		h.node.engine.Abort(&l.reservation)
	} else if l.window != nil {
		h.node.releaseWindow(l.window)
	} else {
		h.node.engine.Unpin(l.pinned)
	}
}

func (h *handler) releaseAll() {
	for handle := range h.holds {
		h.release(handle)
	}
}
