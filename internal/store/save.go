package store

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/store/disk"
)

// save commits the queue until the disk fails, or the store closes.
func (s *Store) save() {
	j := &s.journal
	defer close(j.done)
	for idle := false; s.disk.Err() == nil; idle = !s.commit() {
		if s.measure(); !idle {
			continue
		}
		select {
		case <-j.work:
			select {
			case <-time.After(linger):
			case <-j.urgent:
			}
		case <-time.After(time.Second):
			s.markClean()
		case <-j.closing:
			return
		}
	}
}

// retryPause is the wait after a commit that failed.
const retryPause = 100 * time.Millisecond

// commit saves the first entries, and reports whether it should be called again at once.
func (s *Store) commit() (more bool) {
	j := &s.journal
	s.mu.Lock()
	queue, m := j.queue, j.newMap
	s.mu.Unlock()
	if len(queue) == 0 {
		return false
	}
	taken, updates, notes := s.cut(queue)
	changes := s.savedChanges.Load()
	for _, e := range taken {
		changes = max(changes, e.number)
	}
	notes[changesNote] = binary.LittleEndian.AppendUint64(nil, changes)
	var err error
	if delete(notes, mapNote); m != nil {
		notes[mapNote], err = m.EncodeStored(0), s.disk.Bind(m.Cluster)
	}
	if err == nil {
		err = s.disk.Commit(updates, notes)
	}
	if err != nil {
		s.setProblem(err)
		time.Sleep(retryPause)
		return true
	}
	s.setProblem(nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.savedChanges.Store(changes)
	for _, e := range taken {
		s.retire(e)
	}
	if j.newMap == m {
		j.newMap = nil
	}
	j.queue, j.saved = slices.Clone(j.queue[len(taken):]), j.saved+uint64(len(taken))
	j.announce()
	return len(taken) < len(queue)
}

// cut returns the entries of one commit, and what they come to.
func (s *Store) cut(queue []*entry) (taken []*entry, updates []disk.Update, notes map[string][]byte) {
	places, notes := map[string]int{}, map[string][]byte{}
	// A short commit gives memory back sooner, so that writers and the disk work side by side.
	pebbleBytes, fileBytes := int64(commitPebbleBytes), min(commitFileBytes, int64(s.table.Geometry().Size/4))
	for i, e := range queue {
		if len(e.Value) >= disk.MinFile && !e.note {
			fileBytes -= int64(len(e.Value))
		} else {
			pebbleBytes -= int64(len(e.Key) + len(e.Info.Meta) + len(e.Value))
		}
		pebbleBytes -= int64(e.noteBytes())
		if i == commitEntries || i > 0 && min(pebbleBytes, fileBytes) < 0 {
			return queue[:i], updates, notes
		}
		for _, note := range e.notes {
			notes[note.Name] = note.Value
		}
		if place, repeated := places[e.Key]; e.note {
			notes[e.Key] = e.Value
		} else if repeated {
			updates[place].Info, updates[place].Value = e.Info, e.Value
		} else {
			places[e.Key], updates = len(updates), append(updates, e.Update)
		}
	}
	return queue, updates, notes
}

func (s *Store) retire(e *entry) {
	j := &s.journal
	j.bytes, j.heap = j.bytes-int64(len(e.Value)), j.heap-e.heapBytes()
	if e.pin.Unpin(); j.unsaved[e.Key] != e {
		return
	}
	if delete(j.unsaved, e.Key); !e.deletes() {
		if s.table.MarkSaved(e.Key, e.Info.Generation); e.spill {
			s.drop(e.Key, e.Info.Size)
		}
	}
}

func (s *Store) setProblem(err error) {
	s.mu.Lock()
	had := s.journal.problem != nil
	s.journal.problem = err
	if !had {
		s.journal.problemSince = time.Now()
	}
	s.mu.Unlock()
	if err != nil && !had && s.disk.Err() == nil {
		s.config.Logger.Error("cannot write to the data folder; trying again", "error", err)
	} else if err == nil && had {
		s.config.Logger.Info("writing to the data folder again")
	}
}
