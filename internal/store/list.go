package store

import (
	"bytes"
	"context"
	"maps"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// List is [request.ListPage] of all keys. An entry's Meta is valid only during the call that is given it, which must not use the store.
func (s *Store) List(w Wait, q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string, err error) {
	s.mu.Lock()
	if !s.hasCold.Load() {
		defer s.mu.Unlock()
		return s.table.List(q, keep, take), nil
	} else if !w.Allowed() {
		s.mu.Unlock()
		return "", ErrWouldWait
	}
	var resident, cold kvstore.Page
	cursor, queue, staged := s.disk.NewCursor(), s.journal.queue, maps.Clone(s.journal.staged)
	resident.Next = s.table.List(q, keep, collect(&resident))
	s.mu.Unlock()

	stale := map[string]bool{}
	for _, e := range queue {
		next, isStaged := staged[e.Key]
		if unreadable := isStaged && next.Generation == e.Info.Generation; !e.note && !unreadable {
			stale[e.Key] = true
		}
	}
	s.reading(func() {
		cold.Next = request.ListPage(cursor, q, func(e kvstore.Entry) bool { return !stale[e.Key] && keep(e) }, collect(&cold))
	})
	if err := cursor.Close(); err != nil {
		return "", s.explainListing(err)
	}
	page := request.MergePages([]kvstore.Page{resident, cold}, request.PageSize(q))
	for _, e := range page.Entries {
		if !take(e) {
			return e.Key, nil
		}
	}
	return page.Next, nil
}

func collect(page *kvstore.Page) func(kvstore.Entry) bool {
	return func(e kvstore.Entry) bool {
		e.Info.Meta = bytes.Clone(e.Info.Meta)
		page.Entries = append(page.Entries, e)
		return true
	}
}

func all(kvstore.Entry) bool { return true }

func (s *Store) page(w Wait, q kvstore.Query, keep func(kvstore.Entry) bool) (page kvstore.Page, err error) {
	page.Next, err = s.List(w, q, keep, collect(&page))
	return page, err
}

// Walk gives visit pages of the keys that keep accepts and that exist throughout, and perhaps
// of others, until it returns false. visit may use the store, but keep may not.
func (s *Store) Walk(ctx context.Context, keep func(key string) bool, visit func([]kvstore.Entry) bool) error {
	for q := (kvstore.Query{}); ctx.Err() == nil; {
		page, err := s.page(Wait{Context: ctx}, q, func(e kvstore.Entry) bool { return keep(e.Key) })
		if q.Start = page.Next; err != nil || !visit(page.Entries) || q.Start == "" {
			return err
		}
	}
	return ctx.Err()
}

// Expired returns some of the keys that have expired by now, each time the next, and reports whether more may follow.
func (s *Store) Expired(w Wait, now time.Time) (keys []string, more bool) {
	keys, more = s.table.Expired(request.Millis(now))
	if !s.hasCold.Load() || !w.Allowed() {
		return keys, more
	}
	s.mu.Lock()
	from := s.ledger.expiryHand
	s.mu.Unlock()
	next, err := s.disk.Expired(now, from, func(key string) bool {
		if len(keys) >= 2*request.MaxPageSize {
			return false
		}
		keys = append(keys, key)
		return true
	})
	if err != nil {
		_ = s.explain(err) // those keys expire when they are next used
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ledger.expiryHand = next
	return keys, more || next != ""
}
