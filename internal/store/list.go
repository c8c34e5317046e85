package store

import (
	"bytes"
	"context"
	"maps"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// List is [request.ListPage] over all keys, resident or not. An entry's Meta is valid only during the call of keep or
// take that is given it. Those two must not use the store.
func (s *Store) List(w Wait, q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string, err error) {
	s.mu.Lock()
	if !s.hasCold.Load() {
		defer s.mu.Unlock()
		return s.table.List(q, keep, take), nil
	} else if !w.Allowed() {
		s.mu.Unlock()
		return "", ErrWouldWait
	}
	// A key is spilled only under mu. So each key is in this page of the memtable, in this snapshot of the disk, or in both.
	var resident, cold kvstore.Page
	cursor, queued, staged := s.disk.NewCursor(), s.queue.entries, maps.Clone(s.queue.staged)
	resident.Next = s.table.List(q, keep, collect(&resident))
	s.mu.Unlock()

	// The disk's entry for a key is stale if a change that is readable is still queued. A staged change does not count,
	// since until it is published a cold key must still be listed.
	stale := map[string]bool{}
	for _, e := range queued {
		next, isStaged := staged[e.Key]
		if unreadable := isStaged && next.Generation == e.Info.Generation; !e.isNote && !unreadable {
			stale[e.Key] = true
		}
	}
	s.cold.inSlot(func() {
		cold.Next = request.ListPage(cursor, q, func(e kvstore.Entry) bool { return !stale[e.Key] && keep(e) }, collect(&cold))
	})
	if err := cursor.Close(); err != nil {
		return "", s.entryReadFailed(err)
	}
	page := request.MergePages([]kvstore.Page{resident, cold}, request.PageSize(q))
	for _, e := range page.Entries {
		if !take(e) {
			return e.Key, nil
		}
	}
	return page.Next, nil
}

// collect returns a take function for a listing, which appends a copy of each entry to page.
func collect(page *kvstore.Page) func(kvstore.Entry) bool {
	return func(e kvstore.Entry) bool {
		e.Info.Meta = bytes.Clone(e.Info.Meta)
		page.Entries = append(page.Entries, e)
		return true
	}
}

// keepAll is a keep function that accepts every key or entry.
func keepAll[T any](T) bool { return true }

// page is [Store.List] into a page that the caller owns.
func (s *Store) page(w Wait, q kvstore.Query, keep func(kvstore.Entry) bool) (page kvstore.Page, err error) {
	page.Next, err = s.List(w, q, keep, collect(&page))
	return page, err
}

// Walk passes visit the keys that keep accepts, a page at a time, until it returns false. Every key that exists
// throughout the walk is visited, and any other may be. visit may use the store, but keep must not.
func (s *Store) Walk(ctx context.Context, keep func(key string) bool, visit func([]kvstore.Entry) bool) error {
	for q := (kvstore.Query{}); ctx.Err() == nil; {
		page, err := s.page(Wait{Context: ctx}, q, func(e kvstore.Entry) bool { return keep(e.Key) })
		if err != nil {
			return err
		}
		more := visit(page.Entries)
		if !more || page.Next == "" {
			return nil
		}
		q.Start = page.Next
	}
	return ctx.Err()
}

// Expired returns some of the keys that have expired by now, and reports whether more may follow. Each call goes on
// where the last one stopped. With the zero Wait it looks only at the resident keys.
func (s *Store) Expired(w Wait, now time.Time) (keys []string, more bool) {
	keys, more = s.table.Expired(request.Millis(now))
	if !s.hasCold.Load() || !w.Allowed() {
		return keys, more
	}
	s.mu.Lock()
	from := s.expiryCursor
	s.mu.Unlock()
	cold, next, err := s.disk.Expired(now, from, 2*request.MaxPageSize-len(keys))
	if err != nil {
		_ = s.readFailed(err) // those keys expire when they are next used
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.expiryCursor = next
	return append(keys, cold...), more || next != ""
}
