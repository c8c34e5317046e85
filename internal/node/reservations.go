package node

import (
	"cmp"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
)

// A value that does not fit in a request is written in three steps. The caller reserves memory for it, fills the reservation,
// and commits it. With shared memory the caller fills it in place, over RDMA the node's link does, and on any other path the
// caller sends WriteAt requests. The commit is in writes.go, and a primary's counterpart on its backups is in peer_requests.go.

// reserveUnlocking makes a reservation, and replies with its address.
func (f *frame) reserveUnlocking(r *request.Reserve) error {
	if f.handles.entries[r.Handle] != nil {
		return errHandle
	}
	var reservation store.Reservation
	err := f.handles.checkReservation(r.Size)
	if !r.AllowNonPrimary {
		err = cmp.Or(err, f.handles.checkQuota(r.Key, r.Size))
	}
	switch {
	case err != nil:
	case r.AllowNonPrimary:
		// The key's primary is reserving on its backup, and has checked the write already.
		err = f.callForPeerUnlocking(func(w store.Wait) (err error) {
			w.HasMemory = f.reserved || r.HasMemory
			reservation, err = f.node.store.Reserve(w, r.Key, r.Size, r.Options.Meta)
			return err
		})
	default:
		reservation, err = f.reserveAsPrimaryUnlocking(r.Key, r.Size, &r.Options)
	}
	reply := request.Reply{Err: err, Addr: reservation.ValueAddr}
	if err == nil {
		f.wipe(reservation.Value)
		e := &entry{reserved: true, reservation: reservation, key: r.Key, options: r.Options}
		e.options.Meta = nil // It lies in the frame, and the reservation has a copy.
		if r.Relay && !r.AllowNonPrimary {
			e.relay = f.node.peers.startRelay(r.Key, &r.Options, &e.reservation, f.reserved)
		}
		f.reserved = true
		reply.Relayed = e.relay != nil
		f.handles.add(r.Handle, e)
	}
	return f.conclude(reply)
}

// growUnlocking enlarges a reservation, and replies with its address, which may have changed.
func (f *frame) growUnlocking(r *request.Grow) error {
	if f.handles.cancelled[r.Handle] {
		return f.conclude(cancelledReply)
	}
	e, err := f.handles.reservation(r.Handle, 0)
	if err != nil {
		return err
	}
	oldSize := len(e.reservation.Value)
	if r.Size <= uint64(oldSize) {
		return errBounds
	}
	e.relay.stop()
	e.relay = nil
	f.handles.take(r.Handle) // No other frame may use or free it while this one waits.
	err = cmp.Or(f.handles.checkReservation(r.Size), f.handles.checkQuota(e.key, r.Size))
	if err == nil {
		err = f.callUnlocking(func(w store.Wait) error { return f.node.store.Grow(w, &e.reservation, r.Size) })
		f.wipe(e.reservation.Value[oldSize:])
	}
	f.handles.add(r.Handle, e)
	return f.conclude(request.Reply{Err: err, Addr: e.reservation.ValueAddr})
}

// wipe clears newly reserved memory for a session with a limited token. The memory has the old values of other keys, which the
// session could otherwise read back, or commit without overwriting them.
func (f *frame) wipe(reserved []byte) {
	if f.session.grant.Limited() {
		clear(reserved)
	}
}

// writeAt fills a part of a reservation from the request. Bulk calls may be filling other parts.
func (f *frame) writeAt(r *request.WriteAt) error {
	e, part, err := f.handles.reservedPart(r.Handle, r.Offset, uint64(len(r.Data)))
	if err != nil {
		return err
	}
	copy(part, r.Data)
	e.relay.arrived(r.Offset, uint64(len(part)))
	return f.conclude(request.Reply{})
}

// filled tells a reservation's relay of a part that the client has written in place.
func (f *frame) filled(r *request.Filled) error {
	e, _, err := f.handles.reservedPart(r.Handle, r.Offset, r.Size)
	if err != nil {
		return err
	}
	e.relay.arrived(r.Offset, r.Size)
	return f.conclude(request.Reply{})
}

// BeginFill implements [transport.Filler].
func (h *handler) BeginFill(handle, addr, length uint64) (part []byte, end func(filled bool), err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	e := h.handles.entries[handle]
	if e == nil || !e.reserved {
		return nil, nil, errHandle
	}
	offset := addr - e.reservation.ValueAddr
	part, err = e.slice(offset, length)
	if err != nil {
		return nil, nil, err
	}
	e.transfers++
	e.relay.willChange(offset, length)
	return part, func(filled bool) {
		h.mu.Lock()
		defer h.mu.Unlock()
		if filled {
			e.relay.arrived(offset, length)
		}
		h.handles.endTransfer(e)
	}, nil
}

// readAt reads a part of any kind of entry. It is mostly for pins, but a client may also read its reservation back.
func (f *frame) readAt(r *request.ReadAt) error {
	e := f.handles.entries[r.Handle]
	if e == nil {
		return errHandle
	}
	part, err := e.slice(r.Offset, r.Size)
	switch {
	case err != nil:
		return err
	case r.Size > f.maxData():
		return errNextFrame
	default:
		return f.conclude(request.Reply{Data: part})
	}
}
