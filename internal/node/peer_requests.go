package node

import (
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
)

// follow runs a primary's update.
func (f *frame) follow(r *request.Replicate) error {
	if r.Handle != 0 && f.forsaken[r.Handle] {
		return f.conclude(cancelled)
	}
	var l *hold
	var room *store.Reservation
	if r.Handle != 0 {
		var err error
		if l, err = f.filled(r.Handle, uint64(r.Info.Size)); err != nil {
			return err
		} else if l.key != r.Key || r.Round == request.RoundProbe || r.IsDelete() {
			return errHandle
		}
		f.take(r.Handle)
		room = &l.reservation
	}
	err := f.forPeer(func(w store.Wait) error { return f.node.replicator.Follower.HandleReplicate(w, r, room) })
	if l != nil && errors.Is(err, store.ErrWouldWait) {
		f.keep(r.Handle, l)
	} else if l != nil && err != nil {
		room.Abort()
	}
	f.mustSecure = f.mustSecure || err == nil && f.node.store.Durability() != store.None
	return f.conclude(request.Reply{Err: err})
}

// evict makes room for another node.
func (f *frame) evict(r *request.Evict) error {
	if !f.wait.Allowed() {
		return store.ErrWouldWait
	}
	return f.conclude(request.Reply{Err: f.forPeer(func(w store.Wait) error { return f.node.replicator.Evictor.HandleEvict(w, r) })})
}
