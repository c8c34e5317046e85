package store

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/kvstore"
)

// List is [request.ListPage] over all keys, resident or not. A key that exists throughout the call is seen, in a state that
// it had during the call, and any other may be. An entry's Meta is valid only during the call of keep or take that is given
// it. Those two must not use the store.
func (s *Store) List(w Wait, q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string, err error) {
	if s.disk == nil {
		return s.table.List(q, keep, take), nil
	}
	l, err := s.beginListing(w, q)
	if err != nil {
		return "", err
	}
	var resident, spilled, cold kvstore.Page
	resident.Next = s.table.List(q, keep, collect(&resident))
	s.endListing(l)
	spilled.Next = request.ListPage(&l.spilled, q, keep, collect(&spilled))
	if l.cursor != nil {
		cold, err = s.listDisk(l, keep)
		if err != nil {
			return "", err
		}
	}
	page := resident
	if l.cursor != nil || len(l.spilled.entries) > 0 {
		page = request.MergePages([]kvstore.Page{resident, spilled, cold}, request.PageSize(q))
	}
	for _, e := range page.Entries {
		if !take(e) {
			return e.Key, nil
		}
	}
	return page.Next, nil
}

// listing is one page that is being listed in a store with a disk. Keys move between memory and the disk meanwhile. So it
// takes a snapshot of the disk first, and then looks at memory. A key that was cold at the start is in the snapshot. Any
// other is found in memory, unless it is spilled first, and the spill then tells the listing.
type listing struct {
	query kvstore.Query
	// cursor is the snapshot, or nil if no key was cold. queued and staged are what the write queue had at that moment.
	cursor *disk.Cursor
	queued []*entry
	staged map[string]Summary
	// spilled is guarded by mu until the listing has ended.
	spilled sortedEntries
}

// beginListing takes the snapshot. If it succeeds, the caller must call endListing.
func (s *Store) beginListing(w Wait, q kvstore.Query) (*listing, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := &listing{query: q}
	if s.hasCold.Load() {
		if !w.Allowed() {
			return nil, ErrWouldWait
		}
		l.cursor, l.queued, l.staged = s.disk.NewCursor(), s.queue.entries, maps.Clone(s.queue.staged)
	}
	s.listings = append(s.listings, l)
	return l, nil
}

// endListing stops the spills from telling a listing, which has finished with memory.
func (s *Store) endListing(l *listing) {
	s.mu.Lock()
	s.listings = slices.DeleteFunc(s.listings, func(other *listing) bool { return other == l })
	s.mu.Unlock()
	slices.SortFunc(l.spilled.entries, func(a, b kvstore.Entry) int { return strings.Compare(a.Key, b.Key) })
}

// tellListings gives the entry of a resident key to the listings that may want it. It needs mu.
func (s *shared) tellListings(key string) {
	for _, l := range s.listings {
		if !strings.HasPrefix(key, l.query.Prefix) || key < l.query.Start {
			continue
		}
		if info, resident := s.table.Describe(key); resident {
			l.spilled.entries = append(l.spilled.entries, kvstore.Entry{Key: key, Info: info})
		}
	}
}

// sortedEntries is a [request.Cursor] that moves forward through entries in the order of their keys.
type sortedEntries struct {
	entries []kvstore.Entry
	at      int
}

func (c *sortedEntries) Seek(key string) bool {
	for c.at < len(c.entries) && c.entries[c.at].Key < key {
		c.at++
	}
	return c.at < len(c.entries)
}

// Next skips the repeats of a key that was spilled more than once.
func (c *sortedEntries) Next() bool           { return c.Seek(c.entries[c.at].Key + "\x00") }
func (c *sortedEntries) Entry() kvstore.Entry { return c.entries[c.at] }

// listDisk returns the page of a listing's snapshot, and closes that.
func (s *Store) listDisk(l *listing, keep func(kvstore.Entry) bool) (cold kvstore.Page, err error) {
	// The disk's entry for a key is stale if a change that is readable is still queued. A staged change does not count,
	// since until it is published a cold key must still be listed.
	stale := map[string]bool{}
	for _, e := range l.queued {
		next, isStaged := l.staged[e.Key]
		if unreadable := isStaged && next.Generation == e.Info.Generation; !e.isNote && !unreadable {
			stale[e.Key] = true
		}
	}
	s.cold.inSlot(func() {
		cold.Next = request.ListPage(l.cursor, l.query, func(e kvstore.Entry) bool { return !stale[e.Key] && keep(e) }, collect(&cold))
	})
	if err := l.cursor.Close(); err != nil {
		return cold, s.entryReadFailed(err)
	}
	return cold, nil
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
