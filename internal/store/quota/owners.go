package quota

import (
	"strings"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
)

// owners knows which compound values have hidden keys on the node, so that their garbage can be found without a walk
// over all keys. It has one entry for each such value, however many keys that has.
type owners struct {
	// mu guards the rest. It comes after the locks of the stripes.
	mu      sync.Mutex
	byOwner map[string]*ownerState
	// changes counts the changes of all pieces and pages.
	changes uint64
	// readerLeaseBytes is the payload of all readers' leases.
	readerLeaseBytes int64
}

type ownerState struct {
	// keys counts the owner's pieces and pages, and changed is [owners.changes] after their latest change.
	keys    int64
	changed uint64
}

// account records a change of a hidden key.
func (o *owners) account(key string, change Count) {
	kind := hidden.NameOf(key).Kind
	o.mu.Lock()
	defer o.mu.Unlock()
	if kind == hidden.ReaderLease {
		o.readerLeaseBytes += change.Bytes + change.Keys*keyOverhead
	}
	if kind.IsLease() || change == (Count{}) {
		return
	}
	owner := hidden.Owner(key)
	state := o.byOwner[owner]
	if state == nil {
		state = new(ownerState)
		o.byOwner[strings.Clone(owner)] = state
	}
	o.changes++
	state.keys, state.changed = state.keys+change.Keys, o.changes
}

// NotePublished follows a change that has become readable. That may be long after it was counted, and a sweep in between has
// not seen it.
func (l *Ledger) NotePublished(key string) {
	if hidden.Is(key) && !hidden.IsLease(key) {
		l.owners.touch(hidden.Owner(key))
	}
}

func (o *owners) touch(owner string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if state := o.byOwner[owner]; state != nil {
		o.changes++
		state.changed = o.changes
	}
}

// TakeOwners returns the owners of the node's pieces and pages, each with a number that changes whenever those do. An
// owner whose last such key has gone is returned once more, so only one goroutine should call this.
func (c *Counts) TakeOwners() map[string]uint64 {
	o := &c.ledger.owners
	o.mu.Lock()
	defer o.mu.Unlock()
	all := make(map[string]uint64, len(o.byOwner))
	for owner, state := range o.byOwner {
		all[owner] = state.changed
		if state.keys == 0 {
			delete(o.byOwner, owner)
		}
	}
	return all
}

// ReaderLeaseBytes returns about how much memory the node's readers' leases take.
func (c *Counts) ReaderLeaseBytes() int64 {
	o := &c.ledger.owners
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.readerLeaseBytes
}
