package consensus

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/hashicorp/raft"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// state is Raft's state machine. An entry is the term that it was decided in, and a change of the map.
type state struct{ m *clustermap.Map }

type applied struct {
	m   *clustermap.Map
	err error
}

func (s *state) Apply(entry *raft.Log) any {
	// Between two terms of one leader, another may have granted leases that the decision knew nothing of.
	if len(entry.Data) < 8 || binary.BigEndian.Uint64(entry.Data) != entry.Term {
		return applied{err: errors.New("the change was decided in another term")}
	}
	if change := entry.Data[8:]; len(change) > 0 {
		next, err := s.m.UpdateStored(change)
		if err != nil {
			return applied{err: err}
		}
		s.m = next
	}
	return applied{m: s.m}
}

func (s *state) Snapshot() (raft.FSMSnapshot, error) { return snapshot{s.m}, nil }

func (s *state) Restore(from io.ReadCloser) error {
	encoded, err := io.ReadAll(from)
	if err != nil {
		return err
	}
	return s.restore(encoded)
}

func (s *state) restore(encoded []byte) (err error) {
	s.m = nil
	if len(encoded) > 0 {
		s.m, err = s.m.UpdateStored(encoded)
	}
	return err
}

type snapshot struct{ m *clustermap.Map }

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if s.m != nil {
		if _, err := sink.Write(s.m.EncodeStored(0)); err != nil {
			return errors.Join(err, sink.Cancel())
		}
	}
	return sink.Close()
}

func (snapshot) Release() {}
