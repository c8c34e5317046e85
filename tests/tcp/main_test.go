// Package tcp tests the tcp path from end to end, mostly through a proxy that watches and stalls its connections. The
// nodes run in the test's process, and nothing here needs cgo.
package tcp

import (
	"context"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/server"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must, wantError = testutil.Must, testutil.WantError

// start runs a node whose sessions never time out, so that no test can pass by waiting for that.
func start(t *testing.T, config server.Config) (address string) {
	t.Helper()
	config.SessionTimeout, config.Partitions = time.Hour, 8
	return testutil.TCP.Start(t, config).Addr()
}

// dialProxied returns a client of a node, and the proxy through which it makes all its connections.
func dialProxied(t *testing.T, node string, credentials client.Credentials) (*client.Client, *proxy) {
	t.Helper()
	p := startProxy(t, node)
	return dial(t, p.address, credentials), p
}

func dial(t *testing.T, address string, credentials client.Credentials) *client.Client {
	t.Helper()
	c, err := client.Dial(t.Context(), address, client.WithTransport("tcp"), client.WithCredentials(credentials))
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

// anonymous is for a node without secrets.
var anonymous client.Credentials

func put(t *testing.T, c *client.Client, key string, id uint64, size int) {
	t.Helper()
	_, err := c.Put(t.Context(), key, pattern.New(id, size))
	must(t, err)
}

// wantValue reads a value in both ways: through a pin of the client's, and straight into a buffer.
func wantValue(t *testing.T, c *client.Client, key string, id uint64) {
	t.Helper()
	value, _, err := c.Get(t.Context(), key)
	must(t, err)
	wantPattern(t, value, id)
	clear(value)
	must(t, getInto(t.Context(), c, key, value))
	wantPattern(t, value, id)
}

func getInto(ctx context.Context, c *client.Client, key string, buffer []byte) error {
	_, _, err := c.GetInto(ctx, key, buffer)
	return err
}

func wantPattern(t *testing.T, value []byte, id uint64) {
	t.Helper()
	if got := pattern.Identify(value); got != id {
		t.Fatalf("%d bytes are of write %d, want %d", len(value), got, id)
	}
}

// begin starts a call, and returns the channel of its result.
func begin(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}
