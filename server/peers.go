package server

import (
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// follow runs a primary's update.
func (f *frame) follow(r *wire.Request) error {
	var l *hold
	var room *memtable.Reservation
	if r.Handle != 0 {
		var err error
		if l, err = f.filled(r); err != nil {
			return err
		} else if l.key != r.Key || r.Round == wire.RoundProbe || r.Write.Generation == (kvstore.Generation{}) {
			return errHandle
		}
		f.take(r.Handle)
		room = &l.reservation
	}
	err := f.forPeer(func(w store.Wait) error { return f.node.member.HandleReplicate(w, r, room) })
	if l != nil && errors.Is(err, store.ErrWouldWait) {
		f.keep(r.Handle, l)
	} else if l != nil && err != nil {
		f.node.engine.Abort(room)
	}
	f.mustSecure = f.mustSecure || err == nil && f.node.store.Durability() != store.None
	return f.conclude(wire.Reply{Err: err})
}

// evict makes room for another node.
func (f *frame) evict(r *wire.Request) error {
	if !f.wait.Allowed() {
		return store.ErrWouldWait
	}
	return f.conclude(wire.Reply{Err: f.forPeer(func(w store.Wait) error { return f.node.member.HandleEvict(w, r) })})
}
