package replication

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Package compound builds striped values and versions from ordinary keys. This file has what it needs of a primary.

var errLeaseElsewhere = fmt.Errorf("%w: a write's lease must be in the partition of its key", kvstore.ErrDenied)

// checkLease refuses a write unless the key of its lease has a value. Under the partition's lock, the lease
// cannot end in an earlier round than the write.
func (p *Primary) checkLease(wait store.Wait, at partitionEpoch, lease string) error {
	if p.Map().PartitionOf(lease) != at.number {
		return errLeaseElsewhere
	}
	found, err := p.store.Stat(wait, lease)
	if err == nil && !found.Exists() && len(p.listUnstored(func(key string) bool { return key == lease })) == 0 {
		err = request.ErrLeaseEnded
	}
	return cmp.Or(p.checkServing(at), err)
}

// awaitOwnersRound follows a listing of one owner's leases, and waits for the round that the owner's partition is in. That
// round may have ended a lease, and still have to store a write under the lease. So whoever finds a lease gone, and then
// reads its owner, sees every write that was or ever will be made under it.
func (p *Primary) awaitOwnersRound(w store.Wait, m *clustermap.Map, prefix string) error {
	owner, isOfOneOwner := hidden.OwnerOfPrefix(prefix)
	if !isOfOneOwner {
		return nil
	}
	s := &p.partitions[m.PartitionOf(owner)]
	if !s.acquire(w.Allowed()) {
		return store.ErrWouldWait
	}
	s.lock.Unlock()
	return nil
}

// pinOnBackup reads a piece or a page on a node that is not its primary. Such a key never changes, so any value that the node
// has is right. The lack of one proves nothing, and sends the client to the primary.
func (p *Primary) pinOnBackup(w store.Wait, key string, want store.ReadSpec) (store.Pinned, error) {
	if hidden.NameOf(key).Kind.IsLease() || !hidden.Is(key) {
		return store.Pinned{}, request.ErrMoved
	}
	pinned, err := p.store.Pin(w, key, want)
	if errors.Is(err, kvstore.ErrNotFound) || errors.Is(err, kvstore.ErrDataLost) {
		err = request.ErrMoved
	}
	return pinned, err
}
