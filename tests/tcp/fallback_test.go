package tcp

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

func TestLargeValuesNeedNoBulkConnection(t *testing.T) {
	node := start(t, server.Config{Memory: 32 << 20})
	c, p := dialProxied(t, node, anonymous)
	p.divert(bulk, start(t, server.Config{Memory: 2 << 20}))
	// A reservation would not survive a reconnect.
	r, err := c.Reserve(t.Context(), "lasting", 100)
	must(t, err)
	for _, size := range []int{100_000, 1 << 20, 5 << 20} {
		put(t, c, "k", uint64(size), size)
		wantValue(t, c, "k", uint64(size))
	}
	_, err = r.Commit(t.Context())
	must(t, err)
	const refused = 2
	if answers := p.bytesOf(flow{bulk, false}); len(answers) == 0 || bytes.Count(answers, []byte{refused}) != len(answers) {
		t.Errorf("on bulk connections the node has sent %.20x", answers)
	}
	testutil.AwaitStatus(t, node, testutil.NothingHeld)
}

func TestASessionAtItsLimitOfHeldBytesStillPutsWhatFitsInAFrame(t *testing.T) {
	const limit = 1 << 20
	c := dial(t, start(t, server.Config{Memory: 8 << 20, MaxHeld: limit}), anonymous)
	r, err := c.Reserve(t.Context(), "held", limit)
	must(t, err)
	defer r.Abort()
	put(t, c, "k", 1, 100_000)
	wantValue(t, c, "k", 1)
	_, err = c.Put(t.Context(), "k", make([]byte, limit))
	wantError(t, err, kvstore.ErrFull)
}

// The address that a client is given may lead to another node each time, as a load balancer's does.
func TestASessionFindsItsNodeBehindALoadBalancer(t *testing.T) {
	// A limited token gets no shared memory, so auto has the choice of tcp and grpc, as on another host.
	s := testutil.NewSecrets(t)
	credentials := client.Credentials{Token: s.Add("own", auth.ReadWrite, "k").Token}
	p := startProxy(t, start(t, server.Config{Memory: 8 << 20, Security: tokensOnly(s)}))
	stranger := start(t, server.Config{Memory: 2 << 20})
	p.divert(frames, stranger)
	p.divert(bulk, stranger)
	c, err := client.Dial(t.Context(), p.address, client.WithCredentials(credentials))
	must(t, err)
	defer c.Close()
	if path := c.Path(); path.Name != "tcp" || len(p.bytesOf(flow{frames, true})) == 0 {
		t.Errorf("the client took %v, and skipped %q", path, path.Skipped)
	}
	put(t, c, "k", 1, 1<<20)
	wantValue(t, c, "k", 1)
}

// A bulk call waits neither for memory nor for the disk, so these calls must go on in frames. Each has a new session, which
// has not been refused before.
func TestLargeValuesPassThroughAFullNode(t *testing.T) {
	const size, keys = 1 << 20, 8
	t.Run("cache", func(t *testing.T) {
		node := start(t, server.Config{Memory: 4 << 20, Mode: "cache"})
		for i := range uint64(keys) {
			c := dial(t, node, anonymous)
			put(t, c, fmt.Sprint(i), i+1, size)
			wantValue(t, c, fmt.Sprint(i), i+1)
		}
		testutil.AwaitStatus(t, node, testutil.NothingHeld)
	})
	t.Run("spilling", func(t *testing.T) {
		node, buffer := start(t, server.Config{Memory: 4 << 20, DataDir: t.TempDir()}), make([]byte, size)
		for i := range uint64(keys) {
			put(t, dial(t, node, anonymous), fmt.Sprint(i), i+1, size)
		}
		for i := range uint64(keys) {
			must(t, getInto(t.Context(), dial(t, node, anonymous), fmt.Sprint(i), buffer))
			wantPattern(t, buffer, i+1)
		}
		if status := testutil.AwaitStatus(t, node, testutil.NothingHeld); status.GetDisk().GetLoadedBytes() == 0 {
			t.Error("nothing came back from the disk")
		}
	})
	t.Run("store", func(t *testing.T) {
		node := start(t, server.Config{Memory: 2 << 20})
		c := dial(t, node, anonymous)
		put(t, c, "k", 1, size)
		_, err := c.Put(t.Context(), "other", make([]byte, size))
		wantError(t, err, kvstore.ErrFull)
		// The connection is still in step after the refused payload.
		wantValue(t, c, "k", 1)
		testutil.AwaitStatus(t, node, testutil.NothingHeld)
	})
}
