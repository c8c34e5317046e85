package store

import (
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// watch tells the readers of a cold key whether it has changed under them.
type watch struct {
	readers int
	changes uint64
	// loading is closed when a load of the whole value ends.
	loading chan struct{}
}

// coldKey is an entry that was current at some moment of its lookup.
type coldKey struct {
	disk.Entry
	watch   *watch
	changes uint64
}

// errChanged has a read start over.
var errChanged = fmt.Errorf("%w: the key kept moving between memory and disk", kvstore.ErrUnavailable)

// maxTries is never reached in practice: a key that changes is resident, or gone.
const maxTries = 100

// withCold runs use on the entry of a key that is not resident.
func (s *Store) withCold(w Wait, key string, use func(*coldKey) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, staged := s.journal.staged[key]; staged; _, staged = s.journal.staged[key] {
		if err := s.awaitDisk(w); err != nil {
			return err
		}
	}
	if _, presence := s.table.Stat(key); presence == memtable.Resident {
		return errChanged
	} else if s.journal.unsaved[key] != nil {
		return kvstore.ErrNotFound
	} else if !w.Allowed() {
		return ErrWouldWait
	}
	if s.watches[key] == nil {
		s.watches[key] = new(watch)
	}
	c := &coldKey{watch: s.watches[key], changes: s.watches[key].changes}
	c.watch.readers++
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		if c.watch.readers--; c.watch.readers == 0 {
			delete(s.watches, key)
		}
	}()
	var found bool
	var err error
	s.reading(func() { c.Entry, found, err = s.disk.Get(key) })
	switch {
	case s.changed(c):
		return errChanged
	case err != nil:
		return s.explainListing(err)
	case !found:
		return kvstore.ErrNotFound
	default:
		return use(c)
	}
}

// maxReaders bounds the threads that a slow disk can take.
const maxReaders = 64

func (s *Store) reading(read func()) {
	s.readers <- struct{}{}
	defer func() { <-s.readers }()
	read()
}

func (s *Store) changed(c *coldKey) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return c.watch.changes != c.changes
}

// Stat describes key's value, and returns the zero Summary if it has none.
func (s *Store) Stat(w Wait, key string) (memtable.Summary, error) {
	for range maxTries {
		if summary, presence := s.table.Stat(key); presence != memtable.MaybeCold {
			return summary, nil
		} else if summary, err := s.statCold(w, key); !errors.Is(err, errChanged) {
			return summary, err
		}
	}
	return memtable.Summary{}, errChanged
}

func (s *Store) statCold(w Wait, key string) (summary memtable.Summary, err error) {
	err = s.withCold(w, key, func(c *coldKey) error {
		summary = summaryOf(kvstore.Entry{Key: key, Info: c.Info})
		return nil
	})
	if errors.Is(err, kvstore.ErrNotFound) {
		err = nil
	}
	return summary, err
}

func summaryOf(e kvstore.Entry) memtable.Summary {
	summary := memtable.Summary{Info: e.Info, Payload: request.Payload(e.Key, &e.Info)}
	summary.Meta = nil
	return summary
}

// ReadSpec says which bytes of a value are needed. The zero Want is none.
type ReadSpec struct {
	// Read's range is wanted, if its conditions hold and it is no longer than Limit.
	Read  request.ReadOptions
	Limit uint64
	// Internal marks a read that is no client's, and so no reason to keep the value in memory.
	Internal bool
}

// Pin returns key's value, or [kvstore.ErrNotFound]. Of a cold value it has at least what is wanted. Unpin it with the engine.
func (s *Store) Pin(w Wait, key string, want ReadSpec) (memtable.Pinned, error) {
	for range maxTries {
		switch pinned, presence := s.table.Pin(key, want.Limit > 0 && !want.Internal); presence {
		case memtable.Resident:
			return pinned, nil
		case memtable.Absent:
			return pinned, kvstore.ErrNotFound
		}
		if pinned, err := s.pinCold(w, key, want); !errors.Is(err, errChanged) {
			return pinned, err
		}
	}
	return memtable.Pinned{}, errChanged
}

// hotReads is how many reads of its parts bring a value back, however short they are.
const hotReads = 16

func (s *Store) pinCold(w Wait, key string, want ReadSpec) (pinned memtable.Pinned, err error) {
	err = s.withCold(w, key, func(c *coldKey) (err error) {
		offset, length, err := want.Read.Select(c.Info.Size, c.Info.Generation)
		if err != nil || want.Limit == 0 || uint64(length) > want.Limit {
			pinned.Info = c.Info
			return nil
		}
		from, to := c.Span(offset, length)
		if to-from == c.Info.Size && !want.Internal {
			pinned, err = s.loadOnce(w, c)
			return err
		}
		// Once its parts have cost as much as the whole would, it is worth having.
		if hits := int64(s.table.TouchCold(key)); !want.Internal && (hits >= hotReads || hits*(to-from) > c.Info.Size) {
			select {
			case s.warming <- key:
			default:
			}
		}
		pinned, err = s.load(w, c, from, to, false)
		return err
	})
	return pinned, err
}

// loadOnce makes a value resident. Of many readers, only one spends memory on that.
func (s *Store) loadOnce(w Wait, c *coldKey) (memtable.Pinned, error) {
	s.mu.Lock()
	other := c.watch.loading
	if other == nil {
		c.watch.loading = make(chan struct{})
	}
	s.mu.Unlock()
	if other != nil {
		<-other
		return memtable.Pinned{}, errChanged
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		close(c.watch.loading)
		c.watch.loading = nil
	}()
	return s.load(w, c, 0, c.Info.Size, true)
}

// load reads a span into memory of its own, which becomes the key's record if it is to stay.
func (s *Store) load(w Wait, c *coldKey, from, to int64, stay bool) (memtable.Pinned, error) {
	room, err := s.reserve(w, c.Key, uint64(to-from), c.Info.Meta, false)
	if err != nil {
		return memtable.Pinned{}, fmt.Errorf("load a value from the disk: %w", err)
	}
	if s.reading(func() { err = s.disk.Read(&c.Entry, from, room.Value) }); err != nil {
		if room.Abort(); s.changed(c) {
			return memtable.Pinned{}, errChanged
		}
		return memtable.Pinned{}, s.explain(err)
	}
	s.loaded.Add(uint64(to - from))
	pinned := s.table.PinReservation(&room, c.Info)
	pinned.Offset = uint64(from)
	s.mu.Lock()
	defer s.mu.Unlock()
	if stay && c.watch.changes == c.changes {
		s.table.Commit(&room, &c.Info, true)
	} else {
		room.Abort()
	}
	return pinned, nil
}
