package tier

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tier/disk"
	"github.com/remotedram/remotedram/kvstore"
)

// Durability says what a crash leaves.
type Durability uint8

// The durabilities. The disk has their numbers.
const (
	// None saves a value only to spill it, or at a clean stop.
	None Durability = iota
	Async
	Sync
)

// Durabilities has their names.
var Durabilities = []string{None: "none", Async: "async", Sync: "sync"}

// ParseDurability reads a name.
func ParseDurability(text string) (Durability, error) {
	if i := slices.Index(Durabilities, strings.ToLower(strings.TrimSpace(text))); i >= 0 {
		return Durability(i), nil
	}
	return 0, fmt.Errorf("durability %.100q is not one of %s", text, strings.Join(Durabilities, ", "))
}

// Config describes a data folder.
type Config struct {
	Files vfs.FS
	Dir   string
	// Cluster is the name of the node's, and Address its own.
	Cluster, Address string
	Durability       Durability
	// Limit bounds the bytes of all keys. Zero is three quarters of the file system.
	Limit  int64
	Logger *slog.Logger
}

// Kept says which of a run's acknowledged writes the disk has. The disk has its numbers.
type Kept uint8

// What a run can have left.
const (
	KeptNone Kept = iota
	KeptPrefix
	KeptAll
)

// Run is one incarnation's use of the folder.
type Run struct {
	ID   partition.NodeID
	Kept Kept
}

// Past is what earlier runs have left.
type Past struct {
	// Runs has the oldest first.
	Runs []Run
	// Map is the last that one of them knew, or nil.
	Map *partition.Map
	// Notes are those of [Store.Note]. They are nil only without a disk.
	Notes map[string][]byte
}

// Past returns what the store found at its start.
func (s *Store) Past() Past { return s.past }

// The names of the store's own notes.
const runsNote, mapNote = "runs", "map"

// Open returns a store over an empty engine and a data folder. It loads no value.
func Open(e *engine.Engine, config Config) (*Store, error) {
	d, err := disk.Open(config.Files, config.Dir, disk.Label{Name: config.Cluster, Node: e.Geometry().Incarnation, Address: config.Address}, config.Logger)
	if err != nil {
		return nil, err
	}
	s := &Store{engine: e, disk: d, config: config, warming: make(chan string, 16), readers: make(chan struct{}, maxReaders), watches: map[string]*watch{}, journal: journal{
		unsaved: map[string]*entry{}, staged: map[string]engine.Summary{},
		progress: make(chan struct{}), work: make(chan struct{}, 1), urgent: make(chan struct{}, 1),
		closing: make(chan struct{}), done: make(chan struct{}),
	}}
	if err := s.recover(); err != nil {
		_ = d.Close()
		return nil, err
	}
	if s.past.Map != nil {
		s.journal.mapVersion = s.past.Map.Version
	}
	if s.budget.limit = config.Limit; config.Limit == 0 {
		s.budget.limit = math.MaxInt64 / 4
		if _, total, known := d.Space(); known {
			s.budget.limit = total / 4 * 3
		}
	}
	if s.budget.keys, s.budget.used = d.Usage(); s.budget.keys > 0 {
		s.hasCold.Store(true)
		e.AssumeCold()
	}
	s.measure()
	s.alive, s.stop = context.WithCancel(context.Background())
	go s.save()
	s.background.Go(s.tend)
	return s, nil
}

// recentRuns is how many are remembered beside those that the map names.
const recentRuns = 8

// recover reads the past, and notes that this run has begun.
func (s *Store) recover() (err error) {
	p := &s.past
	if p.Notes, err = s.disk.Notes(); err != nil {
		return err
	}
	p.Runs = make([]Run, len(p.Notes[runsNote])/binary.Size(Run{}))
	_, _ = binary.Decode(p.Notes[runsNote], binary.LittleEndian, p.Runs) // they fit
	if encoded := p.Notes[mapNote]; encoded != nil {
		if p.Map, err = p.Map.Update(encoded); err != nil {
			return fmt.Errorf("%w: %w", disk.ErrDamaged, err)
		}
	}
	delete(p.Notes, runsNote)
	delete(p.Notes, mapNote)
	notes := map[string][]byte{}
	if n := len(p.Runs); n > 0 && p.Runs[n-1].Kept == KeptNone {
		s.config.Logger.Warn("discarding the data folder's keys: the node crashed, and its durability was none")
		if err := s.disk.Discard(); err != nil {
			return err
		}
		for i := range p.Runs {
			p.Runs[i].Kept = KeptNone
		}
		for name := range p.Notes {
			notes[name] = nil
		}
		clear(p.Notes)
	} else if n > 0 && p.Runs[n-1].Kept == KeptPrefix {
		s.config.Logger.Warn("the node crashed, so writes after its last flush may be missing from its data folder")
	}
	recent := slices.Clone(p.Runs[max(len(p.Runs)-recentRuns, 0):])
	p.Runs = slices.DeleteFunc(p.Runs, func(r Run) bool { return !slices.Contains(recent, r) && (p.Map == nil || p.Map.Member(r.ID) == nil) })
	notes[runsNote] = s.runs(map[Durability]Kept{None: KeptNone, Async: KeptPrefix, Sync: KeptAll}[s.config.Durability])
	return s.disk.Commit(nil, notes)
}

// runs encodes the past ones and this one, which would leave so much if it ended now.
func (s *Store) runs(kept Kept) []byte {
	self := Run{partition.NodeID(s.engine.Geometry().Incarnation), kept}
	encoded, _ := binary.Append(nil, binary.LittleEndian, append(slices.Clone(s.past.Runs), self)) // they have a fixed size
	return encoded
}

// Failed is closed once the disk has failed for good. It is nil without one.
func (s *Store) Failed() <-chan struct{} {
	if s.disk == nil {
		return nil
	}
	return s.disk.Failed()
}

// closePatience is how long a stopping node waits for a disk that saves nothing.
const closePatience = time.Minute

// Close saves all keys. No other call may be under way, or follow.
func (s *Store) Close() error {
	if s.disk == nil {
		return nil
	}
	s.stop()
	s.background.Wait()
	err := s.saveAll()
	if err == nil {
		s.Note(runsNote, s.runs(KeptAll))
		err = s.drain(func() bool { return len(s.journal.queue) == 0 })
	}
	if err != nil {
		s.disk.Abandon(err)
	}
	close(s.journal.closing)
	<-s.journal.done
	if err := cmp.Or(s.disk.Close(), err); err != nil {
		return fmt.Errorf("the data folder %q is left as after a crash: %w", s.config.Dir, err)
	}
	return nil
}

// saveAll queues the values that only memory has.
func (s *Store) saveAll() error {
	for q, more := (kvstore.Query{}), s.config.Durability == None; more; more = q.Start != "" {
		var page kvstore.Page
		q.Start = s.engine.List(q, all, collect(&page))
		if err := s.drain(func() bool { return !s.journal.full() }); err != nil {
			return err
		}
		s.mu.Lock()
		for _, e := range page.Entries {
			queued := s.journal.unsaved[e.Key]
			if v, _ := s.engine.Stat(e.Key); !v.Saved && (queued == nil || queued.deletes()) {
				s.enqueueResident(e.Key, false)
			}
		}
		s.mu.Unlock()
	}
	return nil
}

// drain waits until done, which is called under mu, for as long as the disk makes progress.
func (s *Store) drain(done func() bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !done() {
		if s.awaitDisk(Wait{Context: context.Background(), Until: time.Now().Add(closePatience)}) != nil {
			return cmp.Or(s.disk.Err(), s.journal.problem, errors.New("the disk is full, or does not answer"))
		}
	}
	return nil
}
