package client

import (
	"cmp"
	"context"

	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// List returns the first page of the keys that q selects. A page may be shorter
// than q.Limit; only an empty Next ends the listing.
func (c *Client) List(ctx context.Context, q kvstore.Query) (page kvstore.Page, err error) {
	request := wire.Request{Op: wire.OpList, Query: q}
	if err := request.Check(); err != nil {
		return page, err
	}
	err = c.withSession(ctx, func(s *session) error {
		var refusal error
		_, _, err := s.call(ctx, []wire.Request{request}, func(_ int, reply wire.Reply) (err error) {
			page, refusal = kvstore.Page{Next: reply.Next}, reply.Err
			for data := reply.Data; len(data) > 0 && err == nil; {
				var entry kvstore.Entry
				data, err = wire.DecodeEntry(data, &entry)
				entry.Info = owned(entry.Info)
				page.Entries = append(page.Entries, entry)
			}
			return err
		})
		return cmp.Or(err, refusal)
	})
	if err != nil {
		return kvstore.Page{}, err
	}
	return page, nil
}

// DeleteRange removes the keys in [start, end). An empty end is no limit, so two
// empty bounds remove everything. It is not atomic: after
// [kvstore.ErrOutcomeUnknown], some of the keys may be gone.
func (c *Client) DeleteRange(ctx context.Context, start, end string) error {
	request := wire.Request{Op: wire.OpDeleteRange, Query: kvstore.Query{Start: start, End: end}}
	if err := request.Check(); err != nil {
		return err
	}
	return c.withSession(ctx, func(s *session) error {
		for begun := false; !begun || request.Query.Start != ""; begun = true {
			var refusal error
			_, sent, err := s.call(ctx, []wire.Request{request}, func(_ int, reply wire.Reply) error {
				request.Query.Start, refusal = reply.Next, reply.Err
				return nil
			})
			if err != nil && (begun || sent > 0) {
				return outcomeUnknown(err)
			} else if err = cmp.Or(err, refusal); err != nil {
				return err
			}
		}
		return nil
	})
}
