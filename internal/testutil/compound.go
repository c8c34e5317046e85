package testutil

import (
	"fmt"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// HiddenKeys returns the pieces, pages and leases of all striped values and versions in a cluster.
func HiddenKeys(t testing.TB, c *client.Client) (all []kvstore.Entry) {
	t.Helper()
	for q, more := (kvstore.Query{}), true; more; more = q.Start != "" {
		page, err := c.Stored().List(t.Context(), request.List{Query: q, Scope: request.HiddenKeys})
		Must(t, err)
		all, q.Start = append(all, page.Entries...), page.Next
	}
	return all
}

// HiddenBytes returns the total size of the values of [HiddenKeys].
func HiddenBytes(t testing.TB, c *client.Client) (size int64) {
	t.Helper()
	for _, entry := range HiddenKeys(t, c) {
		size += entry.Info.Size
	}
	return size
}

// Fill puts ever shorter values under a prefix, until not even one of a single byte finds room.
func Fill(t testing.TB, c *client.Client, prefix string) {
	t.Helper()
	for size, count := 1<<20, 0; size > 0; count++ {
		if _, err := c.Put(t.Context(), fmt.Sprint(prefix, count), make([]byte, size), kvstore.Whole()); err != nil {
			WantError(t, err, kvstore.ErrFull)
			size /= 2
		}
	}
}
