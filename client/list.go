package client

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// List returns the first page of the keys that q selects, from all nodes. A page may
// be shorter than q.Limit, or empty; only an empty Next ends the listing.
func (c *Client) List(ctx context.Context, q kvstore.Query) (page kvstore.Page, err error) {
	req := (*request.List)(&q)
	if err := req.Check(); err != nil {
		return page, err
	}
	began := c.observer.begin()
	err = c.retry(ctx, func(r *routes) error {
		keepers, err := r.allPrimaries()
		if err != nil {
			return err
		}
		pages := make([]nodePage, len(keepers))
		if err := onEach(ctx, keepers, func(i int, s *nodeconn.Session) error { return pages[i].fetch(ctx, s, req) }); err != nil {
			return err
		}
		if !covers(pages, len(r.primaries)) {
			return request.ErrMoved
		}
		plain := make([]kvstore.Page, len(pages))
		for i := range pages {
			plain[i] = pages[i].Page
		}
		page = request.MergePages(plain, q.Limit)
		return nil
	})
	c.observer.tell(began, Event{Op: "list", Key: q.Prefix, Err: err})
	return page, err
}

func (r *routes) allPrimaries() (keepers []*nodeconn.Conn, err error) {
	seen := map[*nodeconn.Conn]bool{}
	for number := range max(len(r.primaries), 1) {
		keeper, err := r.primary(number)
		if err != nil {
			return nil, err
		} else if !seen[keeper] {
			seen[keeper], keepers = true, append(keepers, keeper)
		}
	}
	return keepers, nil
}

// nodePage is one node's keys, of the partitions that it serves.
type nodePage struct {
	kvstore.Page
	served clustermap.Set
}

func (p *nodePage) fetch(ctx context.Context, s *nodeconn.Session, req *request.List) error {
	var refusal error
	_, _, err := s.Call(ctx, []request.Request{req}, func(_ int, reply request.Reply) (err error) {
		p.Next, p.served, refusal = reply.Next, slices.Clone(reply.Served), reply.Err
		for data := reply.Data; len(data) > 0 && err == nil; {
			var entry kvstore.Entry
			data, err = request.DecodeEntry(data, &entry)
			entry.Info = nodeconn.CloneInfo(entry.Info)
			p.Entries = append(p.Entries, entry)
		}
		return err
	})
	return cmp.Or(err, refusal)
}

// covers reports whether no partition was between nodes when they were asked.
func covers(pages []nodePage, partitions int) bool {
	all := clustermap.NewSet(partitions)
	for _, page := range pages {
		for i := range min(len(all), len(page.served)) {
			all[i] |= page.served[i]
		}
	}
	for number := range partitions {
		if !all.Has(number) {
			return false
		}
	}
	return true
}

// DeleteRange removes the keys in [start, end). An empty end is no limit, so two
// empty bounds remove everything. It is not atomic: after
// [kvstore.ErrOutcomeUnknown], some of the keys may be gone.
func (c *Client) DeleteRange(ctx context.Context, start, end string) error {
	for q, begun := (kvstore.Query{Start: start, End: end}), false; ; {
		page, err := c.List(ctx, q)
		if err == nil && len(page.Entries) > 0 {
			batch := make([]kvstore.Write, len(page.Entries))
			for i, entry := range page.Entries {
				batch[i].Key = entry.Key
			}
			begun, err = true, c.DeleteBatch(ctx, batch)
		}
		if err != nil && begun && !errors.Is(err, kvstore.ErrOutcomeUnknown) {
			return nodeconn.OutcomeUnknown(err)
		}
		if q.Start = page.Next; err != nil || q.Start == "" {
			return err
		}
	}
}
