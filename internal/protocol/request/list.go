package request

import (
	"slices"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// Cursor moves through keys in order. Its moves report whether it is at one.
type Cursor interface {
	// Seek goes to the first key that is at least key.
	Seek(key string) bool
	Next() bool
	Entry() kvstore.Entry
}

// MaxPageSize and scanLimit bound the keys that one page lists, and looks at.
const MaxPageSize, scanLimit = 1000, 4000

// PageSize returns the most entries in a page of q.
func PageSize(q kvstore.Query) int {
	if q.Limit > 0 {
		return min(MaxPageSize, q.Limit)
	}
	return MaxPageSize
}

// ListPage offers take the entries of one page, until it declines one. Keys that
// keep refuses count as absent. List returns [kvstore.Page.Next].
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
		if limit--; !entry.IsPrefix {
			valid = c.Next()
		} else if end := kvstore.PrefixEnd(entry.Key); end != "" {
			valid = c.Seek(end)
		} else {
			break
		}
	}
	return ""
}

// MergePages returns the entries up to the first key that some page has not come to. Of two
// entries with one key, that of the earlier page counts.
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
	// A page that stopped within a folder must not have the next list it again.
	if n := len(merged.Entries); n > 0 && merged.Entries[n-1].IsPrefix && strings.HasPrefix(merged.Next, merged.Entries[n-1].Key) {
		merged.Next = kvstore.PrefixEnd(merged.Entries[n-1].Key)
	}
	return merged
}
