package replication

import (
	"fmt"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

var (
	errSuperseded = fmt.Errorf("%w: the client has made a later attempt at the write", kvstore.ErrUnavailable)
	errForgotten  = fmt.Errorf("%w: the node has had too many writers to remember each one's results", kvstore.ErrOutcomeUnknown)
)

// Resolve returns the generation that an earlier attempt at a write has given its key, or
// [kvstore.ErrNotFound] if none was applied. From then on none will be, here or on a later primary.
func (n *Replicator) Resolve(w store.Wait, key string, stamp request.Attempt) (kvstore.Generation, error) {
	t := n.enter(key)
	if t.epoch == 0 {
		return kvstore.Generation{}, n.confirm(t)
	}
	// The lock waits for an attempt that is under way.
	s := &n.shares[t.number]
	if w.Allowed() {
		s.lock.Lock()
	} else if !s.lock.TryLock() {
		return kvstore.Generation{}, store.ErrWouldWait
	}
	defer s.lock.Unlock()
	verdict, generation := n.results.examine(&stamp)
	if err := n.confirm(t); err != nil {
		return kvstore.Generation{}, err
	}
	switch {
	case t.epoch > stamp.MapVersion:
		// The client must know if this epoch has lost writes.
		return kvstore.Generation{}, request.ErrMoved
	case verdict == superseded:
		return kvstore.Generation{}, errSuperseded
	case verdict == forgotten:
		return kvstore.Generation{}, errForgotten
	case verdict == notApplied:
		return kvstore.Generation{}, kvstore.ErrNotFound
	default:
		return generation, nil
	}
}

// ageResults is for a chore that runs about once a second.
func (n *Replicator) ageResults() {
	var notes []store.Note
	n.results.tick(n.env.Now(), n.resultNotes(&notes))
	n.note(notes)
}
