package request

import (
	"context"
	"iter"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// Cursor moves through keys in order. Seek and Next report whether it is then at a key.
type Cursor interface {
	// Seek goes to the first key that is at least key.
	Seek(key string) bool
	Next() bool
	Entry() kvstore.Entry
}

// MaxPageSize is the most entries in a page. scanLimit is the most keys that are looked at to fill one, so that a page
// takes bounded time even if most keys are skipped.
const MaxPageSize, scanLimit = 1000, 4000

// PageSize returns the most entries in a page of q.
func PageSize(q kvstore.Query) int {
	if q.Limit > 0 {
		return min(MaxPageSize, q.Limit)
	}
	return MaxPageSize
}

// ListPage passes the entries of one page of q to take, until the page is full or take returns false. Keys for which
// keep returns false count as absent. With a delimiter, all keys that share a prefix become one entry. It returns
// [kvstore.Page.Next].
func ListPage(c Cursor, q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string) {
	limit := PageSize(q)
	for valid, scanned := c.Seek(max(q.Start, q.Prefix)), 0; valid; scanned++ {
		entry := c.Entry()
		key := entry.Key
		if !strings.HasPrefix(key, q.Prefix) || q.End != "" && key >= q.End {
			break
		}
		if scanned == scanLimit {
			return key
		} else if !keep(entry) {
			valid = c.Next()
			continue
		}
		if i := strings.Index(key[len(q.Prefix):], q.Delimiter); i >= 0 && q.Delimiter != "" {
			entry = kvstore.Entry{Key: key[:len(q.Prefix)+i+len(q.Delimiter)], IsPrefix: true}
		}
		if limit == 0 || !take(entry) {
			return key
		}
		limit--
		if !entry.IsPrefix {
			valid = c.Next()
		} else if end := kvstore.PrefixEnd(entry.Key); end != "" {
			valid = c.Seek(end)
		} else {
			break
		}
	}
	return ""
}

// MergePages merges the pages that several sources have returned for one query. The result ends before the first key
// that some source has not reached, and has at most limit entries unless limit is 0. Of two entries with the same key,
// the one from the earlier page is kept.
func MergePages(pages []kvstore.Page, limit int) (merged kvstore.Page) {
	for _, page := range pages {
		merged.Entries = append(merged.Entries, page.Entries...)
		if page.Next != "" && (merged.Next == "" || page.Next < merged.Next) {
			merged.Next = page.Next
		}
	}
	slices.SortStableFunc(merged.Entries, func(a, b kvstore.Entry) int { return strings.Compare(a.Key, b.Key) })
	merged.Entries = slices.CompactFunc(merged.Entries, func(a, b kvstore.Entry) bool { return a.Key == b.Key })
	if limit > 0 && len(merged.Entries) > limit && (merged.Next == "" || merged.Entries[limit].Key < merged.Next) {
		merged.Next = merged.Entries[limit].Key
	}
	if merged.Next == "" {
		return merged
	}
	merged.Entries = slices.DeleteFunc(merged.Entries, func(e kvstore.Entry) bool { return e.Key >= merged.Next })
	// If the page ends inside a prefix that it has listed, the next page starts after that prefix, and does not repeat it.
	if n := len(merged.Entries); n > 0 && merged.Entries[n-1].IsPrefix && strings.HasPrefix(merged.Next, merged.Entries[n-1].Key) {
		merged.Next = kvstore.PrefixEnd(merged.Entries[n-1].Key)
	}
	return merged
}

// Lister is a store that lists its keys a page at a time.
type Lister interface {
	List(context.Context, kvstore.Query) (kvstore.Page, error)
}

// Entries yields every entry that q selects, and fetches each page when it is needed. After an error it yields no more.
func Entries(ctx context.Context, store Lister, q kvstore.Query) iter.Seq2[kvstore.Entry, error] {
	return func(yield func(kvstore.Entry, error) bool) {
		for rest := q; ; {
			page, err := store.List(ctx, rest)
			if err != nil {
				yield(kvstore.Entry{}, err)
				return
			}
			for _, entry := range page.Entries {
				if !yield(entry, nil) {
					return
				}
			}
			if page.Next == "" {
				return
			}
			rest.Start = page.Next
		}
	}
}
