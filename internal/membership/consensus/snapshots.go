package consensus

import (
	"bytes"
	"fmt"
	"io"

	"github.com/hashicorp/raft"
)

// savedSnapshot is a finished snapshot. It never changes, and a storage keeps only its latest.
type savedSnapshot struct {
	meta raft.SnapshotMeta
	data []byte
}

func newSavedSnapshot(meta raft.SnapshotMeta, data []byte) *savedSnapshot {
	meta.Version, meta.ID, meta.Size = 1, fmt.Sprint(meta.Term, "-", meta.Index), int64(len(data))
	return &savedSnapshot{meta, data}
}

func (s *savedSnapshot) encode() []byte {
	note := appendNumbers(nil, s.meta.Index, s.meta.Term, s.meta.ConfigurationIndex)
	note = appendField(note, raft.EncodeConfiguration(s.meta.Configuration))
	return appendField(note, s.data)
}

// readSnapshot is the inverse of encode. It returns nil if the note is truncated, and r then has the error.
func readSnapshot(r *reader) *savedSnapshot {
	meta := raft.SnapshotMeta{Index: r.number(), Term: r.number(), ConfigurationIndex: r.number()}
	configuration, data := r.field(), r.field()
	if r.err != nil {
		return nil
	}
	meta.Configuration = raft.DecodeConfiguration(configuration)
	return newSavedSnapshot(meta, data)
}

func (s *storage) latestSnapshot() *savedSnapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.snapshot
}

func (s *storage) Create(_ raft.SnapshotVersion, index, term uint64, configuration raft.Configuration, configured uint64, _ raft.Transport) (raft.SnapshotSink, error) {
	return &sink{storage: s, meta: raft.SnapshotMeta{Index: index, Term: term, Configuration: configuration, ConfigurationIndex: configured}}, nil
}

func (s *storage) List() ([]*raft.SnapshotMeta, error) {
	latest := s.latestSnapshot()
	if latest == nil {
		return nil, nil
	}
	return []*raft.SnapshotMeta{new(latest.meta)}, nil
}

func (s *storage) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	latest := s.latestSnapshot()
	if latest == nil || latest.meta.ID != id {
		return nil, nil, fmt.Errorf("snapshot %s has been replaced", id)
	}
	return new(latest.meta), io.NopCloser(bytes.NewReader(latest.data)), nil
}

// sink is a [raft.SnapshotSink] that collects a snapshot in memory. The storage shows it only after Close has synced
// it.
type sink struct {
	bytes.Buffer
	storage   *storage
	meta      raft.SnapshotMeta
	cancelled bool
}

func (k *sink) ID() string { return newSavedSnapshot(k.meta, nil).meta.ID }

func (k *sink) Cancel() error {
	k.cancelled = true
	return nil
}

// Close saves the snapshot, unless it was cancelled or the storage has one that is at least as new. The latter can
// happen because Raft may install the leader's snapshot while it is taking its own.
func (k *sink) Close() error {
	s := k.storage
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	latest := s.latestSnapshot()
	if k.cancelled || latest != nil && latest.meta.Index >= k.meta.Index {
		return nil
	}
	saved := newSavedSnapshot(k.meta, k.Bytes())
	return s.commit(map[string][]byte{snapshotNote: saved.encode()}, func() { s.snapshot = saved })
}
