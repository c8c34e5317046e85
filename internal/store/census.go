package store

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// CountKeys counts the keys that were there before their tally was: after a restart, or for a new policy. One that
// meets damage stays short. It is for one goroutine.
func (s *Store) CountKeys(ctx context.Context) error {
	for ctx.Err() == nil {
		s.mu.Lock()
		l := &s.ledger
		i := slices.IndexFunc(l.tallies, func(t *tally) bool { return !t.counted && !t.damaged })
		if i < 0 {
			s.mu.Unlock()
			return nil
		}
		t := l.tallies[i]
		q := kvstore.Query{Prefix: t.Prefix, Start: t.upTo}
		l.changed = map[string]memtable.Summary{}
		maps.Copy(l.changed, s.journal.staged)
		s.mu.Unlock()

		page, err := s.page(Wait{Context: ctx}, q, all)
		s.mu.Lock()
		if err == nil {
			l.countPage(t, page)
		}
		damaged := errors.Is(err, kvstore.ErrDataLost)
		l.changed, t.damaged = nil, damaged
		if s.mu.Unlock(); err != nil && !damaged {
			return err
		}
	}
	return ctx.Err()
}

func (l *ledger) countPage(t *tally, page kvstore.Page) {
	for _, e := range page.Entries {
		if _, changed := l.changed[e.Key]; !changed {
			l.add(t, e.Key, memtable.Summary{}, summaryOf(e))
		}
	}
	for key, now := range l.changed {
		if strings.HasPrefix(key, t.Prefix) && key >= t.upTo && (key < page.Next || page.Next == "") {
			l.add(t, key, memtable.Summary{}, now)
		}
	}
	t.upTo, t.counted = page.Next, page.Next == ""
}

// coldKeys needs mu.
func (s *Store) coldKeys() int64 { return max(s.budget.keys-int64(s.table.Stats().Keys), 0) }

// tend reloads memory after a restart, brings back what turns hot, and lets misses be one-sided again.
func (s *Store) tend() {
	if s.hasCold.Load() {
		s.reload()
	}
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	// most is the largest number of cold keys since the last census, and so about how many have marks.
	for most := int64(math.MaxInt64); s.alive.Err() == nil; {
		s.mu.Lock()
		cold := s.coldKeys()
		s.mu.Unlock()
		if most = max(most, cold); s.hasCold.Load() && cold <= most/2 && !errors.Is(s.census(), kvstore.ErrUnavailable) {
			most = cold
		}
		select {
		case key := <-s.warming:
			s.warm(key)
		case <-ticker.C:
		case <-s.alive.Done():
		}
	}
}

// warm makes a value resident, unless that would be in a client's way.
func (s *Store) warm(key string) {
	w := Wait{Context: s.alive, Until: time.Now(), Strict: true, HasMemory: true}
	if pinned, err := s.Pin(w, key, ReadSpec{Limit: s.table.Geometry().Size / 2}); err == nil {
		pinned.Unpin()
	}
}

// reload fills half of memory, or three quarters if that takes every key.
func (s *Store) reload() {
	pool := s.table.Stats().Pool
	target := pool.Capacity / 2
	if _, bytes := s.disk.Usage(); uint64(bytes) < pool.Capacity*3/4 {
		target = pool.Capacity * 7 / 8
	}
	_ = s.Walk(s.alive, func(string) bool { return true }, func(page []kvstore.Entry) bool { // a read of the damage reports it
		for _, e := range page {
			if s.alive.Err() != nil || s.table.Stats().Pool.Used+uint64(e.Info.Size) > target {
				return false
			} else if _, presence := s.table.Stat(e.Key); presence == memtable.MaybeCold {
				s.warm(e.Key)
			}
		}
		return true
	})
}

// census leaves marks only in the homes of keys that are cold.
func (s *Store) census() error {
	s.table.BeginMarkRebuild()
	s.mu.Lock()
	none := s.coldKeys() == 0 && len(s.journal.staged) == 0
	if none {
		s.hasCold.Store(false)
	}
	s.mu.Unlock()
	if !none {
		// Each page has a view of its own, so that a long census keeps no old files alive.
		if err := s.Walk(s.alive, func(string) bool { return true }, func(page []kvstore.Entry) bool {
			for _, e := range page {
				s.table.KeepColdMark(e.Key)
			}
			return true
		}); err != nil {
			return err
		}
	}
	s.table.EndMarkRebuild()
	return nil
}
