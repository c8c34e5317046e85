package versions

import (
	"context"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
)

// Snapshot reads one version. It is safe for concurrent use.
type Snapshot struct {
	Reader
	version *compound.Version
	lease   *compound.Lease
}

// Open opens a version of a name, or returns [kvstore.ErrNotFound]. The nodes keep the version until the snapshot is closed,
// or its process has been out of reach for half a minute. ctx bounds only the call.
func Open(ctx context.Context, c *client.Client, name string, which Selector) (*Snapshot, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	v, lease, err := compound.OpenVersion(ctx, c.Stored(), name, compound.Selector(which))
	if err != nil {
		return nil, err
	}
	return newSnapshot(c.Stored(), name, v, lease), nil
}

// Reopen opens the version of a [Snapshot.Ticket], as for a worker in another process. It succeeds while that snapshot is open,
// even if the name has dropped the version, and afterwards while the name keeps it. The new snapshot is independent of the first.
func Reopen(ctx context.Context, c *client.Client, name string, ticket []byte) (*Snapshot, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	v, lease, err := compound.Reopen(ctx, c.Stored(), name, ticket)
	if err != nil {
		return nil, err
	}
	return newSnapshot(c.Stored(), name, v, lease), nil
}

func newSnapshot(store compound.Store, name string, v *compound.Version, lease *compound.Lease) *Snapshot {
	s := &Snapshot{version: v, lease: lease}
	s.init(store, name, compound.NewTree(store, name), v.Root.Name)
	return s
}

// Ticket returns what other processes pass to [Reopen].
func (s *Snapshot) Ticket() []byte { return compound.Ticket(s.version, s.lease) }

// Version describes the version that is open.
func (s *Snapshot) Version() Version { return describe(s.version) }

// Close lets the version go. Later calls fail with [kvstore.ErrClosed]. It may be repeated.
func (s *Snapshot) Close() error {
	s.ended.Store(true)
	s.lease.Release()
	return nil
}
