package node

import (
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// The client of a stream or a reservation has no copy of the value that it commits. So if that commit
// may have to be repeated, the reservation goes back to the session. After a move or a failover the
// client commits it again. If the node is busy, the client can read the value, release the memory for
// which others are waiting, and write the value again.

// returnsRoom reports whether a write that is over has a reservation to give back to its session.
func (w *write) returnsRoom() bool {
	return w.hold != nil && (errors.Is(w.Err, request.ErrBusy) || errors.Is(w.Err, request.ErrRetry) || errors.Is(w.Err, kvstore.ErrOutcomeUnknown))
}

// beginCommit notes that a write has taken the only copy of a value from its session. It needs mu.
func (h *handler) beginCommit(w *write) {
	if w.hold != nil {
		h.committing[w.handle] = w.hold
	}
}

// endCommit gives the reservation of a write that is to be repeated back to its session, or
// frees it if the client has released its handle or left meanwhile. It takes mu.
func (h *handler) endCommit(w *write) {
	if w.hold == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	wanted := h.committing[w.handle] == w.hold
	if wanted {
		delete(h.committing, w.handle)
	}
	switch {
	case !w.returnsRoom():
	case wanted:
		h.lend(w.handle, w.hold)
	default:
		h.giveBack(w.hold)
	}
}

// forgetCommits keeps the commits that outlast the session from adding to its holds. It takes mu.
func (h *handler) forgetCommits() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.committing = nil
}
