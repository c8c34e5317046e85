package consensus

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// storage is one group's [raft.LogStore], [raft.StableStore] and [raft.SnapshotStore]. It keeps the whole state in
// memory, which is cheap because snapshots keep the log short. A change is synced to the disk first and applied to
// memory after that; SetUint64 explains the two exceptions.
type storage struct {
	disk *Disk
	spec GroupSpec
	// onWriteError is called when a write has failed, before Raft learns the result. It must halt the server.
	onWriteError func()

	// writeMu serializes changes to the vote and to the snapshot, each of which reads the old value, syncs the new one
	// and then sets it. It is held while waiting for the disk.
	writeMu sync.Mutex

	// mu guards the fields below. It is never held while waiting for the disk.
	mu       sync.Mutex
	entries  map[uint64]raft.Log
	vote     vote
	snapshot *savedSnapshot
}

// vote is Raft's stable state: its current term, and the term and candidate of its last vote.
type vote struct {
	currentTerm, term uint64
	candidate         []byte
}

func newStorage(disk *Disk, spec GroupSpec) *storage {
	return &storage{disk: disk, spec: spec, entries: map[uint64]raft.Log{}, onWriteError: func() {}}
}

// load decodes one stored note. It takes no lock, so it must be called before the storage is shared.
func (s *storage) load(name string, note []byte) error {
	r := reader{rest: note}
	switch {
	case name == voteNote:
		s.vote = vote{currentTerm: r.number(), term: r.number(), candidate: r.field()}
	case name == snapshotNote:
		s.snapshot = readSnapshot(&r)
	case strings.HasPrefix(name, entryNotes):
		index, err := strconv.ParseUint(strings.TrimPrefix(name, entryNotes), 10, 64)
		if err != nil {
			return err
		}
		s.entries[index] = raft.Log{Index: index, Term: r.number(), Type: raft.LogType(r.number()), Data: r.field()}
	}
	return r.err
}

// commit syncs notes, and then calls apply with mu held, to make the same change in memory. If the sync fails, it halts
// the server instead. The caller must not hold mu.
func (s *storage) commit(notes map[string][]byte, apply func()) error {
	if err := s.disk.write(s, notes); err != nil {
		s.onWriteError()
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	apply()
	return nil
}

// lastMap returns the map that results from applying the whole log, committed or not, to the snapshot.
func (s *storage) lastMap() *clustermap.Map {
	s.mu.Lock()
	defer s.mu.Unlock()
	var replayed fsm
	var applied uint64
	if s.snapshot != nil {
		applied = s.snapshot.meta.Index
		_ = replayed.restore(s.snapshot.data) // Raft reports that error when it starts
	}
	for _, index := range slices.Sorted(maps.Keys(s.entries)) {
		if entry := s.entries[index]; index > applied && entry.Type == raft.LogCommand {
			replayed.Apply(&entry)
		}
	}
	return cmp.Or(replayed.m, s.spec.First)
}

// isEmpty reports whether the server has never had a configuration.
func (s *storage) isEmpty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.entries) == 0 && s.snapshot == nil
}

// IsMonotonic makes Raft drop the whole log when it installs a snapshot, so that the log has no gaps.
func (s *storage) IsMonotonic() bool { return true }

func (s *storage) FirstIndex() (first uint64, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for index := range s.entries {
		first = min(cmp.Or(first, index), index)
	}
	return first, nil
}

func (s *storage) LastIndex() (last uint64, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for index := range s.entries {
		last = max(last, index)
	}
	return last, nil
}

func (s *storage) GetLog(index uint64, entry *raft.Log) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	stored, found := s.entries[index]
	if !found {
		return raft.ErrLogNotFound
	}
	*entry = stored
	return nil
}

func entryNote(index uint64) string { return entryNotes + strconv.FormatUint(index, 10) }

func (s *storage) StoreLog(entry *raft.Log) error { return s.StoreLogs([]*raft.Log{entry}) }

func (s *storage) StoreLogs(entries []*raft.Log) error {
	notes := map[string][]byte{}
	for _, entry := range entries {
		notes[entryNote(entry.Index)] = appendField(appendNumbers(nil, entry.Term, uint64(entry.Type)), entry.Data)
	}
	return s.commit(notes, func() {
		for _, entry := range entries {
			s.entries[entry.Index] = *entry
		}
	})
}

func (s *storage) DeleteRange(first, last uint64) error {
	inRange := func(index uint64, _ raft.Log) bool { return first <= index && index <= last }
	notes := map[string][]byte{}
	s.mu.Lock()
	for index, entry := range s.entries {
		if inRange(index, entry) {
			notes[entryNote(index)] = nil
		}
	}
	s.mu.Unlock()
	return s.commit(notes, func() { maps.DeleteFunc(s.entries, inRange) })
}

// These are all the keys that Raft uses in its stable store.
const currentTermKey, voteTermKey, candidateKey = "CurrentTerm", "LastVoteTerm", "LastVoteCand"

func unknownKey(key []byte) error { return fmt.Errorf("the stable store has no place for %q", key) }

func (s *storage) lastVote() vote {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.vote
}

func (s *storage) setVote(v vote) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.vote = v
}

// commitVote syncs v, and then makes it the vote. It needs writeMu.
func (s *storage) commitVote(v vote) error {
	note := appendField(appendNumbers(nil, v.currentTerm, v.term), v.candidate)
	return s.commit(map[string][]byte{voteNote: note}, func() { s.vote = v })
}

func (s *storage) GetUint64(key []byte) (uint64, error) {
	switch string(key) {
	case currentTermKey:
		return s.lastVote().currentTerm, nil
	case voteTermKey:
		return s.lastVote().term, nil
	default:
		return 0, unknownKey(key)
	}
}

func (s *storage) SetUint64(key []byte, term uint64) error {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	v := s.lastVote()
	switch string(key) {
	case currentTermKey:
		// Raft handles heartbeats outside its main loop, so two terms can arrive in the wrong order.
		if term <= v.currentTerm {
			return nil
		}
		v.currentTerm = term
		// Raft would panic at an error here, so the term is set even if the write fails. That has halted the server, so
		// no other will rely on this term.
		_ = s.commitVote(v)
	case voteTermKey:
		// This is not synced yet. Raft sets the candidate next, and votes only after that. Syncing both in one write
		// makes an election quicker.
		v.term, v.candidate = term, nil
	default:
		return unknownKey(key)
	}
	s.setVote(v)
	return nil
}

// Get returns nil rather than an empty candidate, since Raft takes any other value for a vote.
func (s *storage) Get(key []byte) ([]byte, error) {
	if string(key) != candidateKey {
		return nil, unknownKey(key)
	}
	if candidate := s.lastVote().candidate; len(candidate) > 0 {
		return candidate, nil
	}
	return nil, nil
}

func (s *storage) Set(key, candidate []byte) error {
	if string(key) != candidateKey {
		return unknownKey(key)
	}
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	v := s.lastVote()
	v.candidate = candidate
	return s.commitVote(v)
}
