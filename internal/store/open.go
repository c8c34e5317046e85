package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// Durability says what a crash leaves.
type Durability uint8

// The durabilities.
const (
	// None saves a value only to spill it, or at a clean stop.
	None Durability = iota
	// Async saves each write in the background.
	Async
	// Replicated is Async for a write that another node has too, and Sync for one that none has.
	Replicated
	// Sync saves each write before it is acknowledged or readable.
	Sync
)

// Durabilities has their names.
var Durabilities = []string{None: "none", Async: "async", Replicated: "replicated", Sync: "sync"}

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
	// Boot changes whenever the kernel's cache of files is lost. Empty is unknown.
	Boot string
}

// Label says whose a data folder is.
type Label = disk.Label

// Inspect returns the label of the data folder, or an error if the node may not use it. It changes nothing.
func (c *Config) Inspect() (Label, error) { return disk.Inspect(c.Files, c.Dir, c.Cluster) }

// RestoreLabel puts back what [Config.Inspect] returned. The folder must still be open.
func (c *Config) RestoreLabel(label Label) error { return disk.PutLabelBack(c.Files, c.Dir, label) }

// Open returns a store over space and, unless config.Dir is empty, a data folder. It loads no value.
func Open(space []byte, config Config) (*Store, error) {
	e := memtable.New(space)
	if config.Dir == "" {
		return New(e), nil
	}
	d, err := disk.Open(config.Files, config.Dir, disk.Label{Name: config.Cluster, Node: e.Geometry().Incarnation, Address: config.Address}, config.Logger)
	if err != nil {
		return nil, err
	}
	s := &Store{table: e, disk: d, config: config, warming: make(chan string, 16), readers: make(chan struct{}, maxReaders), watches: map[string]*watch{}, journal: journal{
		unsaved: map[string]*entry{}, staged: map[string]memtable.Summary{},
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
	s.scrubHand = string(s.past.Notes[scrubNote])
	s.scrubNoted = s.scrubHand != ""
	s.journal.changes = s.past.Changes
	s.savedChanges.Store(s.past.Changes)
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
		s.Note(dirtyNote, nil)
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
		q.Start = s.table.List(q, all, collect(&page))
		if err := s.drain(func() bool { return !s.journal.full() }); err != nil {
			return err
		}
		s.mu.Lock()
		for _, e := range page.Entries {
			queued := s.journal.unsaved[e.Key]
			if v, _ := s.table.Stat(e.Key); !v.Saved && (queued == nil || queued.deletes()) {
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
