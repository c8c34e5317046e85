package client

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// List returns the first page of the keys that q selects, from all nodes. A page may
// be shorter than q.Limit, or empty; only an empty Next ends the listing.
func (c *Client) List(ctx context.Context, q kvstore.Query) (kvstore.Page, error) {
	req := &request.List{Query: q}
	if err := req.Check(); err != nil {
		return kvstore.Page{}, err
	}
	began := c.observer.begin()
	page, err := listAllNodes(ctx, &c.router, req)
	for i := range page.Entries {
		hidden.Describe(&page.Entries[i].Info)
	}
	if c.fallback.takes(err) {
		page, err = c.fallback.list(ctx, q)
	}
	c.observer.report(began, Event{Op: "list", Key: q.Prefix, Err: err})
	return page, err
}

// listAllNodes returns the first page of a listing, with each value described as it is stored.
func listAllNodes(ctx context.Context, rt *router, req *request.List) (page kvstore.Page, err error) {
	err = rt.withRoutes(ctx, func(r *routes) error {
		conns, err := r.allPrimaries()
		if err != nil {
			return err
		}
		pages, served, backed := make([]kvstore.Page, len(conns)), make([]clustermap.Set, len(conns)), make([]bool, len(conns))
		err = onEach(ctx, conns, func(i int, s *nodeconn.Session) error {
			reply, err := listNode(ctx, s, req)
			pages[i], served[i], backed[i] = reply.page, reply.served, reply.backed
			return err
		})
		if err != nil {
			return err
		} else if !coverAllPartitions(served, len(r.primaries)) {
			// A partition was moving between two nodes, and neither listed it.
			return request.ErrMoved
		}
		page = request.MergePages(pages, req.Limit)
		if slices.Contains(backed, true) {
			page, err = addBucketKeys(ctx, r, page, req.Query)
		}
		return err
	})
	return page, err
}

// listReply is one node's page of keys.
type listReply struct {
	page kvstore.Page
	// served has the partitions that the node served when it made the page. backed says that buckets may have further keys.
	served clustermap.Set
	backed bool
}

func listNode(ctx context.Context, s *nodeconn.Session, req *request.List) (listed listReply, _ error) {
	var refusal error
	_, _, err := s.Call(ctx, []request.Request{req}, func(_ int, reply request.Reply) (err error) {
		listed.page.Next, listed.served, listed.backed, refusal = reply.Next, slices.Clone(reply.Served), reply.Backed, reply.Err
		for data := reply.Data; len(data) > 0 && err == nil; {
			var entry kvstore.Entry
			data, err = request.DecodeEntry(data, &entry)
			entry.Info = nodeconn.CloneInfo(entry.Info)
			listed.page.Entries = append(listed.page.Entries, entry)
		}
		return err
	})
	return listed, cmp.Or(err, refusal)
}

// coverAllPartitions reports whether each partition is in at least one of the sets.
func coverAllPartitions(sets []clustermap.Set, partitions int) bool {
	union := clustermap.NewSet(partitions)
	for _, set := range sets {
		for i := range min(len(union), len(set)) {
			union[i] |= set[i]
		}
	}
	for partition := range partitions {
		if !union.Has(partition) {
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
		if err != nil || page.Next == "" {
			return err
		}
		q.Start = page.Next
	}
}
