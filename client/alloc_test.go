package client_test

import (
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// Allocations are counted for the whole process, so this test must not be parallel.
func TestGetIntoOverShmAllocatesNothing(t *testing.T) {
	// No lease ends, however slow the machine.
	node := testutil.Shm.Start(t, server.Config{Memory: 8 << 20, Lease: time.Hour, SessionTimeout: time.Hour})
	c := testutil.Shm.Dial(t, node.Addr())
	dst := make([]byte, 256<<10)
	put(t, c, "small", 1, 100)
	put(t, c, "large", 2, len(dst))
	_, err := c.Put(t.Context(), "expiring", pattern.New(3, 100), kvstore.TTL(time.Hour))
	must(t, err)
	for _, get := range []struct {
		key     string
		options []kvstore.ReadOption
		want    error
	}{
		{key: "small"},
		{key: "large"},
		{key: "large", options: []kvstore.ReadOption{kvstore.Range(10, 1000)}},
		{key: "expiring"},
		{key: "missing", want: kvstore.ErrNotFound},
	} {
		// Each call is measured by itself, and not all need be free of allocations. The node runs in this process too,
		// and under the race detector a sync.Pool drops a quarter of what it is given. An allocation on the path of a
		// get would show in every call.
		const calls = 400
		var allocating int
		for range calls {
			if testing.AllocsPerRun(1, func() { _, _, err = c.GetInto(t.Context(), get.key, dst, get.options...) }) > 0 {
				allocating++
			}
			wantError(t, err, get.want)
		}
		if allocating > calls/2 {
			t.Errorf("%d of %d gets of %q with %d options allocated", allocating, calls, get.key, len(get.options))
		}
	}
}
