package client_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

func TestAnObserverHearsOfEveryKey(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		ctx, node := t.Context(), path.Start(t, server.Config{Memory: 8 << 20, Lease: time.Hour, SessionTimeout: time.Hour})
		var heard []string
		c, err := client.Dial(ctx, node.Addr(), client.WithTransport(path.Transport), client.WithDevices(path.Devices), client.WithObserver(func(e client.Event) {
			heard = append(heard, fmt.Sprint(e.Op, " ", e.Key, " ", e.Bytes, e.OneSided, e.Err, e.Duration > 0))
		}))
		must(t, err)
		defer c.Close()
		must(t, c.PutBatch(ctx, []kvstore.Write{{Key: "a", Value: make([]byte, 5)}, {Key: "b", Value: make([]byte, 100_000)}}))
		_ = c.GetBatch(ctx, []kvstore.Read{{Key: "b"}, {Key: "none"}})
		_, _ = c.Stat(ctx, "a")
		_, _ = c.Put(ctx, "a", []byte("x"), kvstore.IfAbsent())
		r, _, err := c.NewReader(ctx, "a")
		must(t, err)
		must(t, r.Close())
		reservation, err := c.Reserve(ctx, "c", 7)
		must(t, err)
		_, _ = reservation.Commit(ctx)
		_, _ = c.List(ctx, kvstore.Query{Prefix: "p"})
		must(t, c.Delete(ctx, "a"))
		direct := fmt.Sprint(path.OneSided)
		want := []string{
			"put a 5 false <nil> true", "put b 100000 false <nil> true", "get b 100000 " + direct + " <nil> true", "get none 0 " + direct + " key not found true",
			"stat a 0 " + direct + " <nil> true", "put a 0 false condition failed true", "get a 5 false <nil> true", "put c 7 false <nil> true",
			"list p 0 false <nil> true", "delete a 0 false <nil> true",
		}
		if !slices.Equal(heard, want) {
			t.Errorf("it heard %q", heard)
		}
	})
}
