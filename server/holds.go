package server

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// hold is memory that a session has on loan: a pinned record or a reservation.
type hold struct {
	pinned      engine.Pinned
	reservation engine.Reservation
	reserved    bool
	// key and terms are those of a reservation.
	key   string
	terms plan.Write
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
)

// mayHold applies the limits to one more hold. Plain reads are exempt from the
// cap on quarantine, so that a stuck client cannot make values unreadable.
func (h *handler) mayHold(capped bool) error {
	if len(h.holds) >= maxHolds {
		return fmt.Errorf("%w: a session may have %d views, streams and reservations at once", kvstore.ErrFull, maxHolds)
	}
	if capped {
		return h.checkQuarantine()
	}
	return nil
}

func (h *handler) checkQuarantine() error {
	limit := h.node.config.Memory / quarantineShare
	if quarantined := h.node.quarantined.Load(); h.mapped && quarantined >= limit {
		return fmt.Errorf("%w: %s is quarantined for stopped clients, and the limit is %s; resume or end them",
			kvstore.ErrFull, humanize.IBytes(uint64(quarantined)), humanize.IBytes(uint64(limit)))
	}
	return nil
}

func (h *handler) reserve(r *wire.Request) error {
	if h.holds[r.Handle] != nil {
		return errHandle
	}
	var reservation engine.Reservation
	err := h.mayHold(true)
	if err == nil && r.Anyway {
		reservation, err = h.node.engine.Reserve(r.Key, r.Size, r.Write.Meta)
	} else if err == nil {
		reservation, err = h.node.member.Reserve(r.Key, r.Size, r.Write)
	}
	if err == nil {
		r.Write.Meta = nil // it lies in the frame
		h.holds[r.Handle] = &hold{reservation: reservation, reserved: true, key: r.Key, terms: r.Write}
	}
	h.reply(wire.Reply{Err: err, Addr: reservation.ValueAddr})
	return nil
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
func (h *handler) useHold(r *wire.Request) error {
	l := h.holds[r.Handle]
	if l == nil || l.reserved == (r.Op == wire.OpRead) {
		return errHandle
	}
	held := l.bytes()
	within := func(offset, length uint64) bool {
		return offset <= uint64(len(held)) && length <= uint64(len(held))-offset
	}
	switch {
	case r.Op == wire.OpRead && within(r.Offset, r.Size):
		if r.Size > h.room() {
			return errNoRoom
		}
		h.reply(wire.Reply{Data: held[r.Offset:][:r.Size]})
	case r.Op == wire.OpWrite && within(r.Offset, uint64(len(r.Data))):
		copy(held[r.Offset:], r.Data)
		h.reply(wire.Reply{})
	case r.Op == wire.OpGrow && !within(0, r.Size):
		err := h.checkQuarantine()
		if err == nil {
			err = h.node.engine.Grow(&l.reservation, r.Size)
		}
		h.reply(wire.Reply{Err: err, Addr: l.reservation.ValueAddr})
	default:
		return errBounds
	}
	return nil
}

// release ignores an unknown handle: a client that gave up on a request cannot know whether it holds anything.
func (h *handler) release(handle uint64) {
	l := h.holds[handle]
	delete(h.holds, handle)
	switch {
	case l == nil:
	case l.reserved:
		h.node.engine.Abort(&l.reservation)
	default:
		h.node.engine.Unpin(l.pinned)
	}
}

func (h *handler) releaseAll() {
	for handle := range h.holds {
		h.release(handle)
	}
}

// loans is the size of a session's holds. A value counts once, however many views it has.
type loans struct {
	bytes int64
	holds map[uint64]int
}

func (h *handler) loans() *loans {
	all := &loans{holds: map[uint64]int{}}
	for _, l := range h.holds {
		if all.holds[l.addr()]++; all.holds[l.addr()] == 1 {
			all.bytes += int64(len(l.bytes()))
		}
	}
	return all
}

func (all *loans) remove(l *hold) (freed int64) {
	if all.holds[l.addr()]--; all.holds[l.addr()] == 0 {
		freed = int64(len(l.bytes()))
	}
	all.bytes -= freed
	return freed
}
