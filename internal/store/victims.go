package store

import (
	"cmp"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// A walk for victims weighs a page at a time. It looks for cold ones in a few, and for any in many.
const victimPage, coldPages, anyPages = 64, 8, 256

// Victims returns a few keys with a prefix that may be evicted and that accept takes, the least worth first.
// accept must not use the store.
func (s *Store) Victims(w Wait, prefix string, accept func(key string) bool) ([]memtable.Victim, error) {
	s.mu.Lock()
	policies, caches := s.ledger.m.Policies, s.ledger.caches(prefix)
	s.mu.Unlock()
	if len(caches) == 0 {
		return nil, nil
	}
	evictable := func(key string, info *kvstore.Info) bool {
		return !info.Pinned && strings.HasPrefix(key, prefix) && policies.Of(key).Cache && accept(key)
	}
	var best []memtable.Victim
	if !s.hasCold.Load() {
		best = s.table.Victims(func(key []byte, v memtable.Summary) bool { return evictable(string(key), &v.Info) })
		if len(best) > 0 {
			return best, nil
		} else if !w.Allowed() {
			return nil, ErrWouldWait
		}
	}
	// A sample of memory misses what is cold, and what is rare.
	for _, t := range caches {
		for pages, ends := 0, 0; pages < anyPages && ends < 2; pages++ {
			victims, end, err := s.nextVictims(w, t, prefix, evictable)
			if err != nil {
				return nil, err
			} else if end {
				ends++
			}
			if len(victims) > 0 && (len(best) == 0 || victims[0].Worth < best[0].Worth) {
				best = victims
			}
			if len(best) > 0 && (best[0].Bytes == 0 || pages >= coldPages) {
				return best, nil
			}
		}
	}
	return best, nil
}

// nextVictims weighs the page at a tally's hand, and reports whether that was the last.
func (s *Store) nextVictims(w Wait, t *tally, prefix string, evictable func(string, *kvstore.Info) bool) (victims []memtable.Victim, end bool, err error) {
	s.mu.Lock()
	q := kvstore.Query{Prefix: max(t.Prefix, prefix), Start: t.hand, Limit: victimPage}
	s.mu.Unlock()
	page, err := s.page(w, q, func(e kvstore.Entry) bool { return evictable(e.Key, &e.Info) })
	if errors.Is(err, ErrWouldWait) {
		return nil, false, err
	}
	// At damage the walk starts over.
	s.mu.Lock()
	t.hand = page.Next
	s.mu.Unlock()
	for _, e := range page.Entries {
		victims = append(victims, s.table.Appraise(e.Key, summaryOf(e)))
	}
	slices.SortStableFunc(victims, func(a, b memtable.Victim) int { return cmp.Compare(a.Worth, b.Worth) })
	return victims[:(len(victims)+3)/4], page.Next == "", nil
}

// caches returns the tallies of the cache policies that have keys with a prefix. The more one holds, the likelier it comes first.
func (l *ledger) caches(prefix string) (found []*tally) {
	var total int64
	own := l.m.Policies.Of(prefix).Prefix
	for _, t := range l.tallies {
		if t.Cache && (strings.HasPrefix(t.Prefix, prefix) || t.Prefix == own) && (t.unpinned > 0 || !t.counted) {
			found, total = append(found, t), total+t.unpinned+1
			if last := len(found) - 1; last > 0 && rand.Int64N(total) <= t.unpinned {
				found[0], found[last] = found[last], found[0]
			}
		}
	}
	return found
}

// Evictable returns about how much room eviction could make under the prefix of a policy.
func (s *Counts) Evictable(prefix string) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ledger.evictable(prefix)
}

func (l *ledger) evictable(prefix string) (bytes int64) {
	// A tally adds its keys if it is the first cache on its branch, and takes them back if it is the first store after one.
	for i, t := range l.tallies {
		if !strings.HasPrefix(t.Prefix, prefix) {
			continue
		} else if t.Cache && !t.counted {
			return math.MaxInt64 / 2
		}
		var inCache bool
		for _, above := range l.tallies[:i] {
			if len(above.Prefix) >= len(prefix) && strings.HasPrefix(t.Prefix, above.Prefix) {
				inCache = above.Cache
			}
		}
		if t.Cache && !inCache {
			bytes += t.unpinned
		} else if !t.Cache && inCache {
			bytes -= t.unpinned
		}
	}
	return bytes
}
