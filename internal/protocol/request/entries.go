package request

import (
	"context"
	"iter"

	"github.com/remotedram/remotedram/kvstore"
)

// Lister is a store that lists its keys a page at a time.
type Lister interface {
	List(context.Context, kvstore.Query) (kvstore.Page, error)
}

// Entries yields all that q selects, and fetches each page once it is needed. An error is the last thing that it yields.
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
