package versions

import (
	"context"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
)

// Snapshot reads one version. It is safe for concurrent use.
type Snapshot struct {
	Reader
	version Version
	lease   *compound.Lease
}

// Open opens a version of a name, or returns [kvstore.ErrNotFound]. The nodes keep the version until the snapshot is closed,
// or its process has been out of reach for half a minute. ctx bounds only the call.
func Open(ctx context.Context, c *client.Client, name string, which Selector) (*Snapshot, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	store := c.Stored()
	v, lease, err := compound.OpenVersion(ctx, store, name, compound.Selector(which))
	if err != nil {
		return nil, err
	}
	s := &Snapshot{version: describe(v), lease: lease}
	s.init(store, name, compound.NewTree(store, name), v.Root.Name)
	return s, nil
}

// Version describes the version that is open.
func (s *Snapshot) Version() Version { return s.version }

// Close lets the version go. Later calls fail with [kvstore.ErrClosed]. It may be repeated.
func (s *Snapshot) Close() error {
	s.ended.Store(true)
	s.lease.Release()
	return nil
}
