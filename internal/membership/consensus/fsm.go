package consensus

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/hashicorp/raft"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// fsm is Raft's state machine: the latest map, or nil before the first. An entry's data is the term in which the change
// was decided, as 8 big-endian bytes, followed by the encoded change. Raft calls it from one goroutine.
type fsm struct{ m *clustermap.Map }

// applyResult is what Apply returns to [Group.Commit].
type applyResult struct {
	m   *clustermap.Map
	err error
}

func (s *fsm) Apply(entry *raft.Log) any {
	// A leader may lose its term and be elected again before its change is logged. In between, another leader may have
	// granted leases that the change knows nothing of.
	if len(entry.Data) < 8 || binary.BigEndian.Uint64(entry.Data) != entry.Term {
		return applyResult{err: errors.New("the change was decided in another term")}
	}
	if change := entry.Data[8:]; len(change) > 0 {
		next, err := s.m.Update(change)
		if err != nil {
			return applyResult{err: err}
		}
		s.m = next
	}
	return applyResult{m: s.m}
}

func (s *fsm) Snapshot() (raft.FSMSnapshot, error) { return snapshot{s.m}, nil }

func (s *fsm) Restore(from io.ReadCloser) error {
	encoded, err := io.ReadAll(from)
	if err != nil {
		return err
	}
	return s.restore(encoded)
}

func (s *fsm) restore(encoded []byte) (err error) {
	s.m = nil
	if len(encoded) > 0 {
		s.m, err = s.m.Update(encoded)
	}
	return err
}

// snapshot is a [raft.FSMSnapshot]. Maps never change, so it needs no copy.
type snapshot struct{ m *clustermap.Map }

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if s.m != nil {
		if _, err := sink.Write(s.m.Encode(0)); err != nil {
			return errors.Join(err, sink.Cancel())
		}
	}
	return sink.Close()
}

func (snapshot) Release() {}
