package store

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
)

// Durability says when a write reaches the disk, and so what a crash leaves.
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

// Durabilities has the name of each durability.
var Durabilities = []string{None: "none", Async: "async", Replicated: "replicated", Sync: "sync"}

// ParseDurability returns the durability with a name.
func ParseDurability(text string) (Durability, error) {
	if i := slices.Index(Durabilities, strings.ToLower(strings.TrimSpace(text))); i >= 0 {
		return Durability(i), nil
	}
	return 0, fmt.Errorf("durability %.100q is not one of %s", text, strings.Join(Durabilities, ", "))
}

// Syncs reports whether a write is synced before it is acknowledged. alone says that no other node has the write.
func (d Durability) Syncs(alone bool) bool { return d == Sync || d == Replicated && alone }

// Config describes a data folder.
type Config struct {
	Files vfs.FS
	// Dir is the folder. If it is empty the store has no disk, and the other fields are ignored.
	Dir string
	// Cluster is the name of the node's cluster, and Address is the node's own. Both go in the folder's label.
	Cluster, Address string
	Durability       Durability
	// Limit bounds the bytes of all keys. Zero means three quarters of the file system.
	Limit  int64
	Logger *slog.Logger
	// Boot identifies the kernel's page cache: it changes whenever unsynced writes may have been lost. Empty means unknown.
	Boot string
}

// Inspect returns the label of the data folder, or an error if the node may not use it. It changes nothing.
func (c *Config) Inspect() (Label, error) { return disk.Inspect(c.Files, c.Dir, c.Cluster) }

// RestoreLabel puts back what [Config.Inspect] returned, for a node that has opened the folder and will not use it.
// The folder must still be open, and keeps its present format.
func (c *Config) RestoreLabel(label Label) error { return disk.WriteLabel(c.Files, c.Dir, label) }

// Open returns a store over space, which is zeroed memory, and the data folder. It loads no value: all keys start cold,
// so the node can serve at once.
func Open(space []byte, config Config) (*Store, error) {
	s := New(memtable.New(space))
	if config.Dir == "" {
		return s, nil
	}
	owner := Label{Name: config.Cluster, Node: s.Geometry().Incarnation, Address: config.Address}
	d, err := disk.Open(config.Files, config.Dir, owner, config.Logger)
	if err != nil {
		return nil, err
	}
	s.disk, s.config = d, config
	r := recovery{shared: &s.shared, Recovered: &s.recovered, changed: map[string][]byte{}}
	if err := r.run(); err != nil {
		_ = d.Close()
		return nil, err
	}
	s.queue.init(&s.recovered)
	s.budget.init(&s.shared)
	s.intents.shared = &s.shared
	s.committer = committer{&s.shared, &s.intents, &s.budget, make(chan struct{}), make(chan struct{})}
	s.cold.init(&s.reserver)
	cursor := string(s.recovered.Notes[scrubNote])
	s.scrubber = scrubber{shared: &s.shared, cursor: cursor, noted: cursor != ""}
	if s.budget.keys > 0 {
		s.hasCold.Store(true)
		s.table.AssumeCold()
	}
	ctx, stop := context.WithCancel(context.Background())
	s.stopWarmer = stop
	go s.committer.run()
	s.background.Go(warmer{s, ctx, s.budget.used}.run)
	return s, nil
}

// Durable reports whether the store has a disk.
func (s *Store) Durable() bool { return s.disk != nil }

// Durability returns the configured durability, or [None] for a store without a disk.
func (s *Store) Durability() Durability { return s.config.Durability }

// Failed is closed once the disk has failed for good. It is nil without a disk.
func (s *Store) Failed() <-chan struct{} {
	if s.disk == nil {
		return nil
	}
	return s.disk.Failed()
}

// Close saves all keys, and marks the folder as complete. No other call may be under way, or follow.
func (s *Store) Close() error {
	if s.disk == nil {
		return nil
	}
	s.stopWarmer()
	s.background.Wait()
	err := s.queue.enqueueAllResident()
	if err == nil {
		s.Note(incarnationsNote, s.recovered.encodeIncarnations(s.Geometry().Incarnation, KeptAll))
		s.Note(dirtyNote, nil)
		err = s.queue.drain(func() bool { return len(s.queue.entries) == 0 })
	}
	if err != nil {
		// This ends a commit that waits for free space.
		s.disk.Abandon(err)
	}
	close(s.committer.closing)
	<-s.committer.done
	if err := cmp.Or(s.disk.Close(), err); err != nil {
		return fmt.Errorf("the data folder %q is left as after a crash: %w", s.config.Dir, err)
	}
	return nil
}
