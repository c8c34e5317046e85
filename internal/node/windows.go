package node

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// window is memory that several sessions on this host share by a name. Collectives use it to exchange data in place. It is a
// reservation that is never committed, so nothing reads, moves or evicts it. It is freed with the last handle to it.
type window struct {
	name        string
	reservation store.Reservation
	// refs counts the entries that refer to it. windowTable.mu guards it.
	refs int
}

// windowTable has a node's windows.
type windowTable struct {
	// mu guards byName, and the refs of every window.
	mu     sync.Mutex
	byName map[string]*window
}

// acquire returns a reference to the window with a name. If there is none, fresh becomes that window, unless it is nil.
func (t *windowTable) acquire(name string, fresh *window) *window {
	t.mu.Lock()
	defer t.mu.Unlock()
	w := cmp.Or(t.byName[name], fresh)
	if w != nil {
		t.byName[name] = w
		w.refs++
	}
	return w
}

// release ends a reference, and frees the window if that was the last.
func (t *windowTable) release(w *window) {
	t.mu.Lock()
	defer t.mu.Unlock()
	w.refs--
	if w.refs == 0 {
		delete(t.byName, w.name)
		w.reservation.Abort()
	}
}

// attachUnlocking gives the session a handle to a window. The first session to ask for a name creates the window, filled with zeros.
func (f *frame) attachUnlocking(r *request.Attach) error {
	if f.handles.entries[r.Handle] != nil {
		return errHandle
	}
	if f.session.process.Load() == nil {
		return f.conclude(request.Reply{Err: fmt.Errorf("%w: only a session with shared memory can have a window", kvstore.ErrDenied)})
	}
	if err := cmp.Or(f.handles.checkReservation(r.Size), f.handles.checkQuota(r.Name, r.Size)); err != nil {
		return f.conclude(request.Reply{Err: err})
	}
	w := f.node.windows.acquire(r.Name, nil)
	if w == nil {
		fresh := &window{name: r.Name}
		err := f.callUnlocking(func(wait store.Wait) (err error) {
			fresh.reservation, err = f.node.store.Reserve(wait, r.Name, r.Size, nil)
			return err
		})
		if err != nil {
			return f.conclude(request.Reply{Err: err})
		}
		clear(fresh.reservation.Value)
		w = f.node.windows.acquire(r.Name, fresh)
		if w != fresh {
			fresh.reservation.Abort() // Another session has created the window meanwhile.
		}
	}
	memory := store.Pinned{Value: w.reservation.Value, ValueAddr: w.reservation.ValueAddr}
	if uint64(len(memory.Value)) != r.Size {
		f.node.windows.release(w)
		return f.conclude(request.Reply{Err: kvstore.ErrConflict})
	}
	f.handles.add(r.Handle, &entry{window: w, pinned: memory})
	return f.conclude(request.Reply{Addr: memory.ValueAddr})
}
