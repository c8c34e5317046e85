package node

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// window is memory that several sessions on this host share, by a name. It is a reservation that is never
// committed, so nothing reads, moves or evicts it. It ends with the last hold on it.
type window struct {
	name  string
	room  store.Reservation
	holds int
}

type windows struct {
	mu     sync.Mutex
	byName map[string]*window
}

// attach lends a window, which starts as zeros.
func (f *frame) attach(r *request.Attach) error {
	if f.holds[r.Handle] != nil {
		return errHandle
	} else if f.process.Load() == nil {
		return f.conclude(request.Reply{Err: fmt.Errorf("%w: only a session with shared memory can have a window", kvstore.ErrDenied)})
	} else if err := cmp.Or(f.mayHold(f.lasting.bytes, r.Size, false), f.checkQuarantine(), f.checkQuota(r.Name, r.Size)); err != nil {
		return f.conclude(request.Reply{Err: err})
	}
	w := f.node.holdWindow(r.Name, nil)
	if w == nil {
		fresh := &window{name: r.Name}
		if err := f.attempt(func(wait store.Wait) (err error) {
			fresh.room, err = f.node.store.Reserve(wait, r.Name, r.Size, nil)
			return err
		}); err != nil {
			return f.conclude(request.Reply{Err: err})
		}
		clear(fresh.room.Value)
		if w = f.node.holdWindow(r.Name, fresh); w != fresh {
			fresh.room.Abort()
		}
	}
	if uint64(len(w.room.Value)) != r.Size {
		f.node.releaseWindow(w)
		return f.conclude(request.Reply{Err: kvstore.ErrConflict})
	}
	f.lend(r.Handle, &hold{window: w, pinned: store.Pinned{Value: w.room.Value, ValueAddr: w.room.ValueAddr}})
	return f.conclude(request.Reply{Addr: w.room.ValueAddr})
}

// holdWindow returns that of a name, or else fresh, which may be nil.
func (n *Node) holdWindow(name string, fresh *window) *window {
	n.windows.mu.Lock()
	defer n.windows.mu.Unlock()
	w := cmp.Or(n.windows.byName[name], fresh)
	if w != nil {
		n.windows.byName[name] = w
		w.holds++
	}
	return w
}

func (n *Node) releaseWindow(w *window) {
	n.windows.mu.Lock()
	defer n.windows.mu.Unlock()
	if w.holds--; w.holds == 0 {
		delete(n.windows.byName, w.name)
		w.room.Abort()
	}
}
