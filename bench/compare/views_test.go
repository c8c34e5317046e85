package compare

import (
	"context"
	"fmt"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// viewer's get is a view that is checked and released. It takes one key at a time, and makes no puts.
type viewer struct {
	load.Store
	client *client.Client
	last   *client.View
}

func (v *viewer) Get(ctx context.Context, call *load.Call) (err error) {
	if v.last != nil {
		v.last.Release()
	}
	v.last, _, err = v.client.View(ctx, call.Keys[0])
	if err == nil {
		call.Values[0] = v.last.Bytes()
	}
	return err
}

// Every size has as many keys, so that the caches hold as much of each.
func BenchmarkViews(b *testing.B) {
	node := serve(b)
	var contestants []contestant
	for _, size := range []int{100, 64 << 10, 1 << 20, 64 << 20} {
		set, v := load.NewSet(fmt.Sprint(size, "/"), 8, size), &viewer{client: testutil.Shm.Dial(b, node.address)}
		fill(b, node, set, size)
		defer func() { v.last.Release() }()
		e := entrant{name: fmt.Sprint(size), connect: func(*testing.B, server) func() load.Store {
			return func() load.Store { return v }
		}}
		contestants = append(contestants, e.contest(b, node, set, single(load.Get, size)))
	}
	race(b, single("view", 0), roundTime, contestants...)
}
