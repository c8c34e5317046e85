package node

import (
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
)

// replicateUnlocking applies a primary's mutation to this node's copy. A small value is in the request. For a large one, the request has
// the handle of a reservation that the primary has filled.
func (f *frame) replicateUnlocking(r *request.Replicate) (err error) {
	var e *entry
	var reservation *store.Reservation
	if r.Handle != 0 {
		if f.handles.cancelled[r.Handle] {
			return f.conclude(cancelledReply)
		}
		e, err = f.handles.reservation(r.Handle, uint64(r.Info.Size))
		if err != nil {
			return err
		}
		if e.key != r.Key || r.Round == request.RoundProbe || r.IsDelete() {
			return errHandle
		}
		f.handles.take(r.Handle)
		reservation = &e.reservation
	}
	err = f.callForPeerUnlocking(func(w store.Wait) error { return f.node.replicator.Follower.HandleReplicate(w, r, reservation) })
	if e != nil && errors.Is(err, store.ErrWouldWait) {
		f.handles.put(r.Handle, e) // The request will run again.
	} else if e != nil && err != nil {
		reservation.Abort()
	}
	f.mustPrepareAck = f.mustPrepareAck || err == nil && f.node.store.Durability() != store.None
	return f.conclude(request.Reply{Err: err})
}

// evictUnlocking deletes keys that this node is the primary of, to free memory on the backup that asks. It always has to wait, because
// the deletes are replicated.
func (f *frame) evictUnlocking(r *request.Evict) error {
	if !f.wait.Allowed() {
		return store.ErrWouldWait
	}
	err := f.callForPeerUnlocking(func(w store.Wait) error { return f.node.replicator.Evictor.HandleEvict(w, r) })
	return f.conclude(request.Reply{Err: err})
}
