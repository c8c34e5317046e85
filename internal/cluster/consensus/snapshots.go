package consensus

import (
	"io"
	"sync"

	"github.com/hashicorp/raft"
)

// snapshots is Raft's store in memory, except that it shows a snapshot only once that is whole.
type snapshots struct {
	mu    sync.Mutex
	store *raft.InmemSnapshotStore
}

func (s *snapshots) Create(version raft.SnapshotVersion, index, term uint64, configuration raft.Configuration, configured uint64, transport raft.Transport) (raft.SnapshotSink, error) {
	own := raft.NewInmemSnapshotStore()
	sink, err := own.Create(version, index, term, configuration, configured, transport)
	return publisher{sink, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.store = own
	}}, err
}

func (s *snapshots) latest() *raft.InmemSnapshotStore {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.store
}

func (s *snapshots) List() ([]*raft.SnapshotMeta, error) { return s.latest().List() }

func (s *snapshots) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	return s.latest().Open(id)
}

type publisher struct {
	raft.SnapshotSink
	publish func()
}

func (p publisher) Close() error {
	p.publish()
	return nil
}
